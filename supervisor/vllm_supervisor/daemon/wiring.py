"""Builds the parts of the daemon, and gives each one only what it needs."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.events import Event
from vllm_supervisor.core.machine.state import InstanceState
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.daemon.diagnostics import Diagnostics
from vllm_supervisor.daemon.launch import EngineLaunch, Services
from vllm_supervisor.daemon.proxy import Proxy
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.monitor import GpuMonitor
from vllm_supervisor.health.context import HealthContext
from vllm_supervisor.process.children import Children
from vllm_supervisor.process.output import Console
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.spare.pool import SparePool
from vllm_supervisor.storage.folder import runtime_root
from vllm_supervisor.storage.key import key_of
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util.log import log


async def open_state_store(spec: ServiceSpec) -> StateStore:
    adapter, command, folder = spec.adapter, spec.command, spec.folder
    usual = runtime_root(folder.path.parent) / folder.path.name
    if spec.has_proxy and (actual := folder.runtime_dir) != usual:
        detail = f"{usual} is not private to this user, so the engine's socket is in {actual}"
        log.warning("caveat", detail=detail)
    identity, model = adapter.identity(command), adapter.model(command)
    state_store = StateStore(folder, spec.settings, command.accepts)
    version, engine_identity = spec.installed_version, adapter.engine_identity(command)
    await state_store.open(partial(key_of, identity, model, version, spec.environ, engine_identity))
    return state_store


def build_services(
    spec: ServiceSpec,
    console: Console,
    state_store: StateStore,
    status: StatusStore,
    service: Callable[[], ServiceState],
    launch_in: Callable[[int], EngineLaunch],
    post: Callable[[Event], None],
) -> list[Services]:
    """Return the services of each slot."""
    children, device_use = Children(), list[Counter[int]]()
    proxy = Proxy(spec, service(), launch_in, post) if spec.has_proxy else None
    spares = SparePool(spec.has_spare, spec.adapter, spec.environ, children)
    status.spares = spares.stats
    if proxy:
        status.traffic = lambda: proxy.dispatcher.traffic(status.clock())
        status.replicas = lambda: proxy.replicas.statuses
        status.missing_loras = proxy.loras.problems

    def active_command() -> Command | None:
        slot = service().active_slot
        return None if slot is None else launch_in(slot).command

    def of_slot(slot: int) -> Services:
        own, settings = spec.in_slot(slot), spec.settings
        environ = spec.command.environ_over(spec.environ) | dict(settings.standby_env * slot)
        choose = partial(spec.adapter.devices, spec.command)
        gpus = GpuMonitor(choose, environ, settings.memory_timeout, children, device_use)
        health = _health_context(
            own, slot, proxy, status, lambda: service().engines[slot], partial(launch_in, slot)
        )
        return Services(
            slot=slot,
            console=console,
            children=children,
            state_store=state_store,
            gpus=gpus,
            spares=spares,
            diagnostics=Diagnostics(own, gpus, children),
            health=health,
            proxy=proxy,
            service=service,
            active_command=active_command,
            post=post,
        )

    return [of_slot(slot) for slot in range(len(service().engines))]


def _health_context(
    spec: ServiceSpec,
    slot: int,
    proxy: Proxy | None,
    status: StatusStore,
    instance: Callable[[], InstanceState],
    launch: Callable[[], EngineLaunch],
) -> HealthContext:
    return HealthContext(
        settings=spec.settings,
        target=spec.target,
        probe_target=replace(spec.target, uds=proxy.sockets[slot].path) if proxy else spec.target,
        footprint=spec.adapter.footprint,
        listens_only_when_ready=spec.adapter.listens_only_when_ready,
        new_prober=spec.adapter.prober,
        traffic=proxy.dispatcher.engines[slot] if proxy else None,
        is_serving=lambda: instance().is_serving,
        is_paused=lambda: instance().paused or launch().readiness.is_moving_weights,
        stall_timeout=lambda: instance().stall_timeout,
        longest_gap=lambda: instance().longest_gap,
        on_probe=status.record_probe,
        on_probe_skipped=status.record_skipped_probe,
    )
