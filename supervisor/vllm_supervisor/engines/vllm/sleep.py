"""What vLLM needs in order to sleep, and what that exposes.

vLLM has /sleep only in its development mode. That mode adds other routes too, one of which calls
any method of the workers, and the API key guards none of them.
"""

from collections.abc import Mapping
from dataclasses import replace

from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.command import VllmCommand

DEV_MODE = "VLLM_SERVER_DEV_MODE"
DEV_ROUTES = (
    *("/sleep", "/wake_up", "/is_sleeping", "/release_kv_cache_memory"),
    *("/pause", "/resume", "/is_paused", "/abort_requests"),
    *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
    *("/collective_rpc", "/server_info", "/get_world_size"),
    *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"),
    *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
    *("/update_weights", "/update_weight_version", "/weight_checker", "/weight_info"),
)
"""`make check-versions` compares these with each release."""
_CHECKPOINT_ROUTES = "/checkpoint/"
"""Sleep mode itself adds these."""


def is_dev_route(path: str) -> bool:
    """The start of the path decides, because vLLM's router also accepts a line break at its end."""
    return path.startswith((*DEV_ROUTES, _CHECKPOINT_ROUTES))


def has_dev_mode(environ: Mapping[str, str]) -> bool:
    return environ.get(DEV_MODE, "").strip().strip("0") != ""


def obstacle(command: VllmCommand) -> str | None:
    if command.arguments.text(flags.LOAD_FORMAT) == "ipc_cache":
        return f"{flags.LOAD_FORMAT.name} ipc_cache does not allow sleep mode"
    if command.arguments.switch(flags.SLEEP_MODE) is False:
        return "your command turns sleep mode off"
    return None


def able_to_sleep(command: VllmCommand) -> VllmCommand:
    """The build for CPUs refuses the flag, and sleeps without it, though it frees no memory."""
    if not command.is_for_cpu:
        command = replace(command, arguments=command.arguments.with_switch(flags.SLEEP_MODE, True))
    return command.edited(command.arguments, {DEV_MODE: "1"})
