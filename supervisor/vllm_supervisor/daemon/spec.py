"""Describes what the daemon was asked to supervise. Each reload makes a new description."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_supervisor.core.command import Command
from vllm_supervisor.daemon.invocation import Invocation
from vllm_supervisor.engines.adapter import Adapter
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.group import MOST_NODES, Membership
from vllm_supervisor.model.settings import DEFINITIONS, ENV_PREFIX, FLAG_PREFIX, Settings
from vllm_supervisor.model.target import Address, Target, WireProtocol
from vllm_supervisor.model.text import secrets_in
from vllm_supervisor.report import systemd
from vllm_supervisor.settings import show
from vllm_supervisor.settings.loader import load, stray_variables
from vllm_supervisor.storage.folder import Folder, folder_name, state_root
from vllm_supervisor.util.client import client_cert_problem
from vllm_supervisor.util.ports import reserved_port


@dataclass(frozen=True, repr=False)
class ServiceSpec:
    invocation: Invocation
    settings: Settings
    config_document: Mapping[str, object]
    """The settings with their sources, as the `config` command shows them."""
    adapter: Adapter[Any]
    command: Command
    public_target: Target
    """Where clients connect."""
    target: Target
    """Where the engine listens. It differs from the public target only behind the proxy."""
    environ: Mapping[str, str]
    """The variables that the engine gets."""
    secrets: set[str]
    """All specs of one daemon share this set, so a key stays hidden after it has been replaced."""
    installed_version: str | None
    warnings: tuple[str, ...]
    folder: Folder
    membership: Membership | None
    """It is None unless this is a node of a group."""

    @property
    def has_proxy(self) -> bool:
        return self.public_target != self.target

    @property
    def relaunches(self) -> bool:
        must_exit = self.settings.observe_only or self.command.needs_orchestrator(self.settings)
        return self.settings.max_restarts > 0 and not must_exit

    @property
    def has_spare(self) -> bool:
        """A sleeping standby can seldom be renewed, and the spare then takes its place."""
        is_wanted = self.settings.spare or self.settings.standby == "asleep"
        return self.relaunches and is_wanted and self.adapter.has_spare

    @property
    def model(self) -> str | None:
        return self.target.served_name or self.adapter.model(self.command)

    @property
    def admin_address(self) -> Address:
        return self.public_target.admin_address(self.settings.listen)

    @property
    def shutdown_timeout(self) -> float:
        return self.adapter.shutdown_timeout(self.command)

    @property
    def config_files(self) -> tuple[str, ...]:
        return (*filter(None, [self.settings.config]), *self.adapter.config_files(self.command))

    def in_slot(self, slot: int) -> "ServiceSpec":
        """The engine in the second slot has an address of its own."""
        if slot == 0:
            return self
        return replace(self, target=_private(self.public_target, self.adapter, self.folder, slot))


def prepare(invocation: Invocation) -> ServiceSpec:
    """This reads the config files, so it may block."""
    argv, environ = invocation.argv, invocation.environ
    loaded = load(invocation.flags, environ)
    _require_program(argv[0], environ)
    settings, (adapter, command) = loaded.settings, recognise(argv, environ)
    version = adapter.installed_version(command)
    public = target = _with_overrides(adapter.target(command, environ), settings)
    folder = Folder(state_root(settings.state_dir, environ) / folder_name(public, command.argv))
    _check_failover(settings, adapter, command)
    # A headless node ignores the proxy setting, so that all nodes can have the same settings.
    if settings.proxy and public.protocol is not WireProtocol.HEADLESS:
        _check_proxy(settings, adapter, command, public)
        target = _private(public, adapter, folder, slot=0)
    secrets = _secrets_in_settings(settings, adapter) | adapter.secrets(command, environ)
    spec = ServiceSpec(
        invocation=invocation,
        settings=settings,
        config_document=show.document(loaded, folder.path.parent, secrets),
        adapter=adapter,
        command=command.at_version(version),
        public_target=public,
        target=target,
        environ=_engine_environ(
            environ, {} if settings.observe_only else adapter.default_variables
        ),
        secrets=secrets,
        installed_version=version,
        warnings=(
            *stray_variables(environ),
            *_caveats(settings, adapter, command, public),
            *adapter.caveats(command, public),
        ),
        folder=folder,
        membership=_membership(settings, adapter, command, public),
    )
    if spec.admin_address.port == public.address.port and not public.uds:
        raise UsageError(f"listen is {spec.admin_address}, but the engine needs that port")
    return spec


def _private(public: Target, adapter: Adapter[Any], folder: Folder, slot: int) -> Target:
    plain = replace(public, tls=False, client_cert=None)
    if adapter.proxy and not adapter.proxy.has_socket_file:
        return replace(plain, address=Address(*reserved_port(slot).getsockname()))
    return replace(
        plain, uds=str(folder.runtime_dir / ("engine-2.sock" if slot else "engine.sock"))
    )


def _require_program(program: str, environ: Mapping[str, str]) -> None:
    if shutil.which(program, path=environ.get("PATH")) is None:
        problem = "it is not executable" if Path(program).is_file() else "no such program"
        raise UsageError(f"cannot run {program}: {problem}")


def _with_overrides(target: Target, settings: Settings) -> Target:
    if settings.engine_url:
        target = target.at_url(settings.engine_url)
    if target.problem:
        raise UsageError(f"cannot probe the engine: {target.problem}")
    if certificate := settings.probe_client_cert:
        target = replace(target, client_cert=(certificate, None))
        if problem := client_cert_problem(target):
            raise UsageError(f"probe-client-cert: cannot use {certificate}: {problem}")
    return target


def _check_proxy(
    settings: Settings, adapter: Adapter[Any], command: Command, public: Target
) -> None:
    obstacles = (
        adapter.why_no_proxy(command),
        public.protocol is WireProtocol.GRPC and "the engine serves gRPC, which is not HTTP",
        settings.observe_only and "observe-only changes no flag",
        settings.engine_url and "engine-url says that it is elsewhere",
    )
    if why := next(filter(None, obstacles), None):
        raise UsageError(f"the proxy cannot move the engine to a private address: {why}")


def _check_failover(settings: Settings, adapter: Adapter[Any], command: Command) -> None:
    has_standby = settings.standby != "off"
    if (has_standby or settings.failover) and not settings.proxy:
        name = "standby" if has_standby else "failover"
        raise UsageError(f"{name} needs the proxy, which is off; add {FLAG_PREFIX}proxy")
    if not has_standby:
        return
    try:
        adapter.check_rule((), dict(settings.standby_env))
    except ValueError:
        raise UsageError("standby-env cannot set the API key: both engines need the same") from None
    obstacles = (
        command.spans_nodes and "one node of several cannot run a second engine",
        settings.max_restarts == 0 and "max-restarts is 0, so the first fault ends the supervisor",
        adapter.proxy and adapter.proxy.standby_obstacle(command, settings.standby == "asleep"),
    )
    if why := next(filter(None, obstacles), None):
        raise UsageError(f"standby: {settings.standby} cannot work here, because {why}")


def _membership(
    settings: Settings, adapter: Adapter[Any], command: Command, public: Target
) -> Membership | None:
    if not (settings.group_secret and command.spans_nodes):
        return None
    try:
        node = adapter.membership(command)
    except ValueError as error:
        raise UsageError(f"group-secret cannot work here, because {error}") from None
    is_headless, address = (
        public.protocol is WireProtocol.HEADLESS,
        node.leader_address(settings.group_port),
    )
    ports = {node.rendezvous.port, public.address.port, public.admin_address(settings.listen).port}
    obstacles = (
        settings.observe_only and "observe-only restarts nothing",
        not 1 < node.size <= MOST_NODES
        and f"a group has 2 to {MOST_NODES} nodes, and the flags say {node.size}",
        not 0 <= node.rank < node.size and f"{node.size} nodes have no rank {node.rank}",
        node.is_leader and is_headless and "the first node is headless, so nothing can be probed",
        settings.proxy
        and not (node.is_leader or is_headless)
        and "only the first node can have the proxy, and this is another one that serves clients",
        (problem := Target(WireProtocol.HTTP, address).problem)
        and f"the first node cannot be reached: {problem}",
        node.is_leader
        and address.port in ports
        and f"port {address.port} is needed for something else; set another group-port",
    )
    if why := next(filter(None, obstacles), None):
        raise UsageError(f"group-secret cannot work here, because {why}")
    return node


def _secrets_in_settings(settings: Settings, adapter: Adapter[Any]) -> set[str]:
    values = (getattr(settings, name) for name, each in DEFINITIONS.items() if each.is_secret)
    found = {str(value) for value in values if value}
    found |= {*secrets_in(dict(settings.standby_env))}
    for rule in settings.rules:
        found |= {*secrets_in(rule.env), *adapter.secrets_in_flags(rule.flags)}
    return found


def _engine_environ(environ: Mapping[str, str], defaults: Mapping[str, str]) -> dict[str, str]:
    # vLLM warns about VLLM_ variables that it does not know, or refuses to start.
    ours = (ENV_PREFIX, *systemd.VARIABLES)
    theirs = {name: value for name, value in environ.items() if not name.startswith(ours)}
    # Python would buffer the output that it writes into our pipe, and lose it in a crash.
    return {"PYTHONUNBUFFERED": "1", **defaults, **theirs}


def _caveats(
    settings: Settings, adapter: Adapter[Any], command: Command, target: Target
) -> list[str]:
    caveats = []
    if settings.spare and not adapter.has_spare:
        caveats.append(f"spare has no effect, because there is none for {adapter.name}")
    if settings.standby_env and settings.standby == "off":
        caveats.append("standby-env has no effect, because standby is off")
    if isinstance(after := settings.failover_after, float) and after >= settings.hang_timeout:
        caveats.append("failover-after is not below hang-timeout, so requests move only at a fault")
    if command.needs_orchestrator(settings):
        caveats.append(
            "this is one node of several, so after a fault it exits and never relaunches; "
            "with group-secret, all nodes restart together"
        )
    elif settings.group_secret and not command.spans_nodes:
        caveats.append("group-secret has no effect, because no other launch takes part in this one")
    is_probed_by_leader = target.protocol is WireProtocol.HEADLESS and settings.group_secret
    if target.protocol is not WireProtocol.HTTP and not is_probed_by_leader:
        caveats.append("with no HTTP to probe, a crash will be noticed but a hang will not")
    return caveats
