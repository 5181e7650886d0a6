"""The adapter for vLLM. It only points to the modules of this package that do the work."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from vllm_supervisor.engines.adapter import (
    Adapter,
    CheckpointSource,
    Environ,
    ModelIdentity,
)
from vllm_supervisor.engines.common import installation
from vllm_supervisor.engines.common.config_file import ConfigFormat, with_config_copy
from vllm_supervisor.engines.common.program import PythonCommand
from vllm_supervisor.engines.vllm import flags, nodes
from vllm_supervisor.engines.vllm.api import VllmProxySupport
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.command import LAUNCHER, VllmCommand, recognise
from vllm_supervisor.engines.vllm.devices import devices_of
from vllm_supervisor.engines.vllm.installation import FOOTPRINT
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.engines.vllm.model_identity import model_identity
from vllm_supervisor.engines.vllm.options import entry_words, split
from vllm_supervisor.engines.vllm.probes import VllmProber
from vllm_supervisor.engines.vllm.steps import STEPS
from vllm_supervisor.engines.vllm.target import secrets_among, secrets_of, target_of, unprobed_ranks
from vllm_supervisor.engines.vllm.unrelated import engine_options
from vllm_supervisor.engines.vllm.version import KNOWN, NEWEST
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.target import DEFAULT_PORT, Address, Target
from vllm_supervisor.model.text import redact
from vllm_supervisor.util.client import Client

_CONFIG = ConfigFormat(KNOWN.engine, entry_words)
_SAFETENSORS_LOADERS = {None, "auto", "hf", "safetensors", "fastsafetensors", "runai_streamer"}
_CONFIG_OVERRIDES = (flags.HF_OVERRIDES, flags.HF_CONFIG_PATH, flags.QUANTIZATION)
# If a site rule changed one of these, the probes would no longer reach the engine.
_FIXED_FLAGS = {flags.HOST, flags.PORT, flags.UDS, flags.API_KEY, flags.HEADLESS, flags.GRPC}
_FIXED_FLAGS |= {flags.SSL_CERTFILE, flags.SSL_KEYFILE, flags.SSL_CERT_REQS}


class VllmAdapter(Adapter[VllmCommand]):
    name = KNOWN.engine
    logs = VLLM_LOGS
    footprint = FOOTPRINT
    step_names = STEPS.keys()
    proxy = VllmProxySupport()
    listens_only_when_ready = True
    stops_its_children = True

    def recognise(self, argv: Sequence[str], environ: Environ) -> VllmCommand | None:
        if (command := recognise(argv)) is None:
            return None
        own = command.environ_over(environ)
        arguments = replace(command.arguments, config=_CONFIG.read(command.arguments.words))
        root = own.get("VLLM_CACHE_ROOT") or f"{own.get('XDG_CACHE_HOME') or '~/.cache'}/vllm"
        fresh_cache = installation.fresh_cache_in(root)
        return replace(command, arguments=arguments, fresh_cache=fresh_cache, inherited=own)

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
        caveats += _CONFIG.caveats(command.arguments.words)
        if notice := KNOWN.notice_if_newer(self.installed_version(command)):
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
        return _CONFIG.paths(command.arguments.words)

    def parser_command(self, command: VllmCommand, environ: Environ) -> list[str] | None:
        """The other entry points, and vLLM-Omni, have parsers of their own."""
        python, words = self.python(command, environ), command.arguments.words
        if python is None or not python.subcommand or "--omni" in words:
            return None
        return installation.parser_command(python, Path(__file__).with_name("own_parser.py"), words)

    def installed_version(self, command: VllmCommand) -> str | None:
        return installation.installed_version(command.program, LAUNCHER.name)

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
        return _CONFIG.still_has(command.arguments.words, command.arguments.config)

    def with_copied_files(self, command: VllmCommand) -> AbstractContextManager[list[str]]:
        return with_config_copy(command.program, command.arguments.words, command.arguments.config)
