"""The adapter for vLLM. It only points to the modules of this package that do the work."""

import secrets
import time
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

from vllm_supervisor.engines.adapter import (
    Adapter,
    CheckpointSource,
    Environ,
    ModelIdentity,
    PythonCommand,
)
from vllm_supervisor.engines.vllm import config_file, flags, installation, nodes
from vllm_supervisor.engines.vllm.api import VllmProxySupport
from vllm_supervisor.engines.vllm.arguments import Arguments, config_index
from vllm_supervisor.engines.vllm.command import VllmCommand, recognise
from vllm_supervisor.engines.vllm.devices import devices_of
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.engines.vllm.model_identity import model_identity
from vllm_supervisor.engines.vllm.options import split
from vllm_supervisor.engines.vllm.probes import VllmProber
from vllm_supervisor.engines.vllm.steps import STEPS
from vllm_supervisor.engines.vllm.target import secrets_among, secrets_of, target_of, unprobed_ranks
from vllm_supervisor.engines.vllm.unrelated import engine_options
from vllm_supervisor.engines.vllm.version import NEWEST, newer_release_notice
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.target import DEFAULT_PORT, Address, Target
from vllm_supervisor.model.text import redact
from vllm_supervisor.util.client import Client
from vllm_supervisor.util.files import absolute

_SAFETENSORS_LOADERS = {None, "auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"}
_CONFIG_OVERRIDES = (flags.HF_OVERRIDES, flags.HF_CONFIG_PATH, flags.QUANTIZATION)
# If a site rule changed one of these, the probes would no longer reach the engine.
_FIXED_FLAGS = {flags.HOST, flags.PORT, flags.UDS, flags.API_KEY, flags.HEADLESS, flags.GRPC}
_FIXED_FLAGS |= {flags.SSL_CERTFILE, flags.SSL_KEYFILE, flags.SSL_CERT_REQS}


class VllmAdapter(Adapter[VllmCommand]):
    logs = VLLM_LOGS
    footprint = installation.FOOTPRINT
    step_names = STEPS.keys()
    proxy = VllmProxySupport()
    listens_only_when_ready = True
    stops_its_children = True

    def recognise(self, argv: Sequence[str], environ: Environ) -> VllmCommand | None:
        if (command := recognise(argv)) is None:
            return None
        own = command.environ_over(environ)
        command = config_file.with_config(command)
        return replace(command, fresh_cache=_fresh_cache(own), inherited=own)

    def target(self, command: VllmCommand, environ: Environ) -> Target:
        return target_of(command, command.arguments, environ, Address("0.0.0.0", DEFAULT_PORT))

    def secrets(self, command: VllmCommand, environ: Environ) -> frozenset[str]:
        return secrets_of(command, command.arguments, environ)

    def secrets_in_flags(self, words: Sequence[str]) -> Collection[str]:
        return secrets_among(Arguments(tuple(words)))

    def identity(self, command: VllmCommand) -> str:
        # A new token is no reason to forget the steps, and even its hash must not be stored.
        public = command.arguments.without(flags.API_KEY).without(flags.HF_TOKEN)
        return redact(repr([command.program[1:], public.words, public.config]))

    def engine_identity(self, command: VllmCommand) -> str:
        return redact(repr([command.program[1:], engine_options(command.arguments)]))

    def caveats(self, command: VllmCommand, target: Target) -> list[str]:
        caveats = unprobed_ranks(command.arguments, target)
        if any(word.startswith("--config=") for word in command.arguments.words):
            caveats.append("vLLM ignores --config=FILE; write --config FILE, with a space")
        if notice := newer_release_notice(self.installed_version(command)):
            caveats.append(notice)
        return caveats

    def shutdown_timeout(self, command: VllmCommand) -> float:
        return command.arguments.number(flags.SHUTDOWN_TIMEOUT) or 0

    def prober(self, client: Client, target: Target, timeout: float) -> VllmProber:
        return VllmProber(client, target, timeout)

    def membership(self, command: VllmCommand) -> Membership:
        return nodes.membership(command.arguments)

    def check_rule(self, words: Sequence[str], variables: Collection[str]) -> None:
        for option in split(words, NEWEST):
            if not option.spelling:
                raise ValueError(f"flags: {option.words[0][:40]!r} is no flag")
            if option.flag in _FIXED_FLAGS or option.spelling == "--config":
                raise ValueError(f"a rule cannot set {option.spelling}")
        if "VLLM_API_KEY" in variables:
            raise ValueError("a rule cannot set the variable 'VLLM_API_KEY'")

    def model(self, command: VllmCommand) -> str | None:
        return command.arguments.model

    def model_identity(self, command: VllmCommand) -> ModelIdentity:
        return model_identity(command.arguments)

    def config_files(self, command: VllmCommand) -> tuple[str, ...]:
        index = config_index(words := command.arguments.words)
        return () if index is None else (words[index],)

    def parser_command(self, command: VllmCommand, environ: Environ) -> list[str] | None:
        return installation.parser_command(command, environ)

    def installed_version(self, command: VllmCommand) -> str | None:
        return installation.installed_version(command)

    def checkpoint(self, command: VllmCommand) -> CheckpointSource | None:
        arguments = command.arguments
        if not arguments.model or arguments.text(flags.LOAD_FORMAT) not in _SAFETENSORS_LOADERS:
            return None
        return CheckpointSource(
            arguments.model,
            arguments.text(flags.REVISION),
            arguments.text(flags.DOWNLOAD_DIR),
            is_config_overridden=any(map(arguments.every_value, _CONFIG_OVERRIDES)),
        )

    def devices(self, command: VllmCommand, visible: list[str]) -> list[str]:
        return devices_of(command.arguments, visible)

    def python(self, command: VllmCommand, environ: Environ) -> PythonCommand | None:
        return installation.python_of(command, environ)

    def has_current_files(self, command: VllmCommand) -> bool:
        return config_file.is_unchanged(command)

    def with_copied_files(self, command: VllmCommand) -> AbstractContextManager[list[str]]:
        return config_file.with_config_copy(command)


def _fresh_cache(environ: Environ) -> str:
    """Return a new folder in vLLM's own cache, which has room and is likely to be a volume."""
    root = environ.get("VLLM_CACHE_ROOT") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/vllm"
    return str(absolute(root) / f"fresh-{time.strftime('%Y%m%d')}-{secrets.token_hex(3)}")
