"""The `serve` and `run` commands."""

import asyncio
import os

from vllm_supervisor.cli.flags import describe_settings
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.daemon.loop import supervise
from vllm_supervisor.daemon.spec import ServiceSpec, prepare
from vllm_supervisor.engines.vllm.installation import find_vllm
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.process.output import Console
from vllm_supervisor.report.log import configure
from vllm_supervisor.settings.loader import load
from vllm_supervisor.util.log import log

_FLUSH_TIMEOUT = 1.0


def serve(flags: dict[str, str], words: list[str]) -> int:
    if any(word in {"-h", "--help"} or word.startswith("--help=") for word in words):
        return _serve_help(words)
    load(flags)  # A mistake in our own settings is named even if vLLM is missing.
    argv = (find_vllm(), "serve", *words)
    return _supervise(prepare(Invocation(flags, argv, dict(os.environ), is_serve=True)))


def run(flags: dict[str, str], words: list[str]) -> int:
    if words[:1] in (["-h"], ["--help"]):
        print(
            f"usage: vllm-supervisor run [--supervisor-...] -- COMMAND...\n\n{describe_settings()}"
        )
        return ExitCode.OK
    command = words[1:] if words[:1] == ["--"] else words
    if not command or command[0].startswith("-"):
        raise UsageError(
            "run needs a command: vllm-supervisor run [--supervisor-...] -- COMMAND..."
        )
    return _supervise(prepare(Invocation(flags, tuple(command), dict(os.environ))))


def _serve_help(words: list[str]) -> int:
    usage = "usage: vllm-supervisor serve [MODEL] [vLLM's arguments] [--supervisor-...]"
    print(f"{usage}\n\n{describe_settings()}\n\nAll other arguments go to vLLM:\n", flush=True)
    try:
        vllm = find_vllm()
        os.execv(vllm, [vllm, "serve", *words])
    except (UsageError, OSError) as error:
        print(f"  vLLM's help is not available: {error}")
        return ExitCode.OK


def _supervise(spec: ServiceSpec) -> int:
    console = Console()
    log_format = spec.settings.log_format
    as_json = log_format == "json" or (log_format == "auto" and not os.isatty(2))
    configure(console.stderr.write_event, as_json, spec.secrets)

    try:
        code = asyncio.new_event_loop().run_until_complete(supervise(spec, console))
    except UsageError:
        raise
    except Exception:
        log.error("internal_error", detail="the supervisor failed", exc_info=True)
        code = ExitCode.GAVE_UP  # The shim notices that we have exited, and ends the engine.
    console.flush(_FLUSH_TIMEOUT)
    # A normal exit would restore the default action of SIGTERM, and wait for any stuck thread.
    os._exit(code)
