"""The adapters for SGLang: one for a command whose flags we can see, and one for any other."""

import re
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

from vllm_supervisor.engines.adapter import Adapter, CheckpointSource, Environ, ModelIdentity
from vllm_supervisor.engines.common import installation
from vllm_supervisor.engines.common.config_file import ConfigFormat, with_config_copy
from vllm_supervisor.engines.generic.adapter import GenericAdapter
from vllm_supervisor.engines.generic.command import GenericCommand
from vllm_supervisor.engines.sglang import flags, identity, nodes
from vllm_supervisor.engines.sglang.api import SglangProxySupport
from vllm_supervisor.engines.sglang.arguments import Arguments, entry_words, split
from vllm_supervisor.engines.sglang.command import HAS_RECIPE, LAUNCHER, SglangCommand, recognise
from vllm_supervisor.engines.sglang.logs import SGLANG_LOGS
from vllm_supervisor.engines.sglang.probes import SglangProber
from vllm_supervisor.engines.sglang.releases import KNOWN
from vllm_supervisor.engines.sglang.steps import CACHES, STEPS
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.target import Address, Target, WireProtocol
from vllm_supervisor.model.text import redact
from vllm_supervisor.process.activity import Footprint
from vllm_supervisor.util.client import Client

_ADDRESS = Address("127.0.0.1", 30000)
_CONFIG = ConfigFormat(KNOWN.engine, entry_words, may_be_empty=True)
_FOOTPRINT = Footprint("sglang::", tuple(CACHES), home_caches=(".cache/sglang",))
# After a crash, SGLang would wait 5 s for a dump of its stacks, and 60 s more for core dumps.
_NO_DELAYS = MappingProxyType(
    {"SGLANG_PYSPY_DUMP_BEFORE_CRASH": "0", "SGLANG_CUDA_COREDUMP_BEFORE_CRASH": "0"}
)
_STARTS_SGLANG = re.compile(r"\bsglang\s+serve\b|\bsglang\.launch_server")
_HIDDEN_FLAGS = (*flags.SECRETS, *flags.MAY_HOLD_SECRETS)
_SAFETENSORS_LOADERS = {None, "auto", "safetensors", "fastsafetensors", "runai_streamer"}
# If a site rule changed one of these, the probes would no longer reach the engine.
_FIXED_FLAGS = {flags.HOST, flags.PORT, flags.GRPC_MODE, *flags.SECRETS, *flags.TLS}


class SglangAdapter(Adapter[SglangCommand]):
    name = KNOWN.engine
    logs = SGLANG_LOGS
    footprint = _FOOTPRINT
    step_names = STEPS.keys()
    proxy = SglangProxySupport()
    has_spare = False
    default_variables = _NO_DELAYS
    scratch_variables = ("PROMETHEUS_MULTIPROC_DIR",)
    stops_its_children = True

    def recognise(self, argv: Sequence[str], environ: Environ) -> SglangCommand | None:
        if (command := recognise(argv)) is None:
            return None
        own = command.environ_over(environ)
        arguments = replace(command.arguments, config=_CONFIG.read(command.arguments.words))
        fresh_cache = installation.fresh_cache_in(own.get("SGLANG_CACHE_DIR") or "~/.cache/sglang")
        return replace(command, arguments=arguments, fresh_cache=fresh_cache, inherited=own)

    def target(self, command: SglangCommand, environ: Environ) -> Target:
        arguments = command.arguments
        protocol = WireProtocol.GRPC if arguments.has(flags.GRPC_MODE) else WireProtocol.HTTP
        if arguments.number(flags.NODE_RANK):  # Such a node's /health always answers 200.
            protocol = WireProtocol.HEADLESS
        port = arguments.number(flags.PORT)
        return Target(
            protocol,
            Address(
                arguments.text(flags.HOST) or _ADDRESS.host, _ADDRESS.port if port is None else port
            ),
            tls=arguments.has(flags.SSL_CERTFILE),
            api_key=arguments.text(flags.API_KEY),
            admin_key=arguments.text(flags.ADMIN_API_KEY),
            served_name=arguments.text(flags.SERVED_MODEL_NAME),
        )

    def secrets(self, command: SglangCommand, environ: Environ) -> frozenset[str]:
        in_variables = command.secrets_in_variables(environ)
        return frozenset(command.arguments.every_value(*_HIDDEN_FLAGS) + in_variables)

    def secrets_in_flags(self, words: Sequence[str]) -> Collection[str]:
        return Arguments(tuple(words)).every_value(*_HIDDEN_FLAGS)

    def identity(self, command: SglangCommand) -> str:
        public = command.arguments.without(*flags.SECRETS)
        return redact(repr([command.program[1:], public.words, public.config]))

    def engine_identity(self, command: SglangCommand) -> str:
        return redact(repr([command.program[1:], identity.engine_options(command.arguments)]))

    def caveats(self, command: SglangCommand, target: Target) -> list[str]:
        recipe = command.may_use_recipe and f"no step will be taken, because {HAS_RECIPE}"
        notice = KNOWN.notice_if_newer(self.installed_version(command))
        return [*filter(None, [recipe or None, notice]), *_CONFIG.caveats(command.arguments.words)]

    def shutdown_timeout(self, command: SglangCommand) -> float:
        """SGLang would drain without a deadline."""
        return 0

    def prober(self, client: Client, target: Target, timeout: float) -> SglangProber:
        return SglangProber(client, target, timeout)

    def membership(self, command: SglangCommand) -> Membership:
        return nodes.membership(command.arguments)

    def check_rule(self, words: Sequence[str], variables: Collection[str]) -> None:
        for option in split(words):
            if option.flag in _FIXED_FLAGS:
                raise ValueError(f"a rule cannot set {option.flag}")

    def model(self, command: SglangCommand) -> str | None:
        return command.arguments.model

    def model_identity(self, command: SglangCommand) -> ModelIdentity:
        return identity.model_identity(command.arguments)

    def config_files(self, command: SglangCommand) -> tuple[str, ...]:
        return _CONFIG.paths(command.arguments.words)

    def parser_command(self, command: SglangCommand, environ: Environ) -> list[str] | None:
        """A model of another type has a parser of its own."""
        python, arguments = installation.python_of(command, environ), command.arguments
        if python is None or arguments.has(flags.MODEL_TYPE):
            return None
        own_parser = Path(__file__).with_name("own_parser.py")
        return installation.parser_command(python, own_parser, arguments.words)

    def installed_version(self, command: SglangCommand) -> str | None:
        return installation.installed_version(command.program, LAUNCHER.name)

    def checkpoint(self, command: SglangCommand) -> CheckpointSource | None:
        arguments = command.arguments
        if not arguments.model or arguments.text(flags.LOAD_FORMAT) not in _SAFETENSORS_LOADERS:
            return None
        return CheckpointSource(
            arguments.model,
            arguments.text(flags.REVISION),
            arguments.text(flags.DOWNLOAD_DIR),
            is_config_overridden=bool(
                arguments.every_value(flags.CONFIG_OVERRIDES, flags.QUANTIZATION)
            ),
        )

    def devices(self, command: SglangCommand, visible: list[str]) -> list[str]:
        return nodes.devices_of(command.arguments, visible)

    def has_current_files(self, command: SglangCommand) -> bool:
        return _CONFIG.still_has(command.arguments.words, command.arguments.config)

    def with_copied_files(self, command: SglangCommand) -> AbstractContextManager[list[str]]:
        return with_config_copy(command.program, command.arguments.words, command.arguments.config)


class WrappedSglangAdapter(GenericAdapter):
    """Supervises a script or a shell that names SGLang. It is probed and read, not rewritten."""

    name = KNOWN.engine
    logs = SGLANG_LOGS
    footprint = _FOOTPRINT
    default_variables = _NO_DELAYS
    default_address = _ADDRESS

    def recognise(self, argv: Sequence[str], environ: Environ) -> GenericCommand | None:
        start = " ".join(argv[:3])
        is_sglang = _STARTS_SGLANG.search(start) or ("sglang" in start and "vllm" not in start)
        return GenericCommand(tuple(argv)) if is_sglang else None

    def secrets(self, command: GenericCommand, environ: Environ) -> frozenset[str]:
        given = Arguments(command.hints.words).every_value(*flags.SECRETS)
        return super().secrets(command, environ).union(given)

    def prober(self, client: Client, target: Target, timeout: float) -> SglangProber:
        return SglangProber(client, target, timeout)
