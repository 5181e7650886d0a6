"""Defines all that the supervisor needs to know about one engine family.

An adapter has no state. Its methods take a command that its own `recognise` has returned. The
methods with a default are optional: without them, the supervisor goes without that feature.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import MappingProxyType
from typing import Generic, NamedTuple, TypeVar

from vllm_supervisor.core.command import Command
from vllm_supervisor.engines.common.program import PythonCommand
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.logs.dialect import LogDialect
from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.model.group import Membership
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Target
from vllm_supervisor.process.activity import Footprint
from vllm_supervisor.proxy.api import Api
from vllm_supervisor.proxy.tls import TlsOptions
from vllm_supervisor.util.client import Client

C = TypeVar("C", bound=Command)
Environ = Mapping[str, str]
ARGUMENTS_REFUSED = "The arguments are refused: "


class CheckpointSource(NamedTuple):
    model: str
    revision: str | None
    cache: str | None
    is_config_overridden: bool
    """True if flags replace parts of config.json, so that a mismatch with it proves nothing."""


class ModelIdentity(NamedTuple):
    arguments: str
    """A text that changes with every argument that bears on what the answers are."""
    paths: tuple[str, ...]
    """The values of those arguments. Each may name a file or a folder."""


class ProxySupport(ABC, Generic[C]):
    """What the proxy needs in order to stand in front of this engine."""

    has_socket_file: bool
    """True if the engine can listen on a Unix socket. Otherwise it gets a loopback port."""

    @abstractmethod
    def obstacle(self, command: C) -> str | None:
        """Return why this command cannot serve at a private address, if it cannot."""

    @abstractmethod
    def at_target(self, command: C, target: Target) -> C:
        """Return the command that serves plain HTTP at this private address."""

    @abstractmethod
    def with_variables(self, command: C, variables: Environ) -> C:
        """Return the command with these variables too. Those that a step has set stay."""

    @abstractmethod
    def standby_obstacle(self, command: C, is_asleep: bool) -> str | None:
        """Return why this command cannot have such a standby, if it cannot."""

    def able_to_sleep(self, command: C) -> C:
        """Return the command with what `Prober.sleep` needs. `api` blocks the routes that adds."""
        return command

    @abstractmethod
    def tls(self, command: C) -> TlsOptions | None:
        """Return the TLS that the engine would have offered, and that the proxy now offers."""

    @abstractmethod
    def trusted_proxies(self, command: C, environ: Environ) -> str:
        """Return the addresses whose X-Forwarded-For header the operator wants believed."""

    @abstractmethod
    def api(self, command: C, environ: Environ, settings: Settings, facts: Facts) -> Api:
        """Return the API of this command. The facts are those of its launch's log."""


class Adapter(ABC, Generic[C]):
    name: str
    """The engine's name, as people write it."""
    logs: LogDialect
    footprint: Footprint
    step_names: Collection[str] = ()
    proxy: ProxySupport[C] | None = None
    has_spare = True
    default_variables: Environ = MappingProxyType({})
    """The engine gets these unless the operator sets them, or only observes."""
    scratch_variables: tuple[str, ...] = ()
    """Each names a folder in which a killed engine leaves files. A launch gets an empty one."""
    listens_only_when_ready = False
    """True if the engine never answers 503 because it is still loading."""
    stops_its_children = False
    """True if SIGTERM to the first process is enough. Otherwise its whole group gets it."""

    @abstractmethod
    def recognise(self, argv: Sequence[str], environ: Environ) -> C | None:
        """Return the command if it starts this engine. This may read the engine's config file."""

    @abstractmethod
    def target(self, command: C, environ: Environ) -> Target:
        """Return where the command will serve, and what a probe needs to get in."""

    @abstractmethod
    def secrets(self, command: C, environ: Environ) -> frozenset[str]:
        """Return the keys and tokens that the engine is given."""

    @abstractmethod
    def secrets_in_flags(self, words: Sequence[str]) -> Collection[str]:
        """Return the keys and tokens among the flags of a site rule."""

    @abstractmethod
    def identity(self, command: C) -> str:
        """Return a text without secrets that changes when the stored steps no longer apply."""

    @abstractmethod
    def caveats(self, command: C, target: Target) -> list[str]:
        """Return the warnings that the operator should see at the start."""

    @abstractmethod
    def shutdown_timeout(self, command: C) -> float:
        """Return how long the engine itself lets requests run after SIGTERM."""

    @abstractmethod
    def prober(self, client: Client, target: Target, timeout: float) -> Prober: ...

    def why_no_proxy(self, command: C) -> str | None:
        return self.proxy.obstacle(command) if self.proxy else "this engine has no proxy"

    def membership(self, command: C) -> Membership:
        """Return this node's place in a launch that spans nodes, or raise ValueError."""
        raise ValueError(f"the command is not recognisably {self.name}")

    def check_rule(self, words: Sequence[str], variables: Collection[str]) -> None:
        """Raise ValueError if a site rule may not set these flags or variables."""
        return

    def engine_identity(self, command: C) -> str | None:
        """Return a text like `identity`, without the arguments that bear on no fault."""
        return None

    def model(self, command: C) -> str | None:
        return None

    def model_identity(self, command: C) -> ModelIdentity | None:
        return None

    def config_files(self, command: C) -> tuple[str, ...]:
        return ()

    def parser_command(self, command: C, environ: Environ) -> list[str] | None:
        """Return a program that has the engine's own parser read the arguments, and does no more.

        If the parser refuses them, the program prints `ARGUMENTS_REFUSED` and the reason, on one
        line. This call may block.
        """
        return None

    def installed_version(self, command: C) -> str | None:
        """Return a first guess at the engine's version. The engine's log corrects it."""
        return None

    def checkpoint(self, command: C) -> CheckpointSource | None:
        """Return the safetensors checkpoint that the command loads, if it loads one."""
        return None

    def devices(self, command: C, visible: list[str]) -> list[str]:
        """Return those of the visible devices that the command uses on this node."""
        return visible

    def python(self, command: C, environ: Environ) -> PythonCommand | None:
        """Return how Python runs the command, which a spare needs. This call may block."""
        return None

    def has_current_files(self, command: C) -> bool:
        """False if a file that the command names no longer matches it. This call may block."""
        return True

    def with_copied_files(self, command: C) -> AbstractContextManager[list[str]]:
        """Return the command's words, with paths to temporary copies that do match it."""
        return nullcontext(list(command.argv))
