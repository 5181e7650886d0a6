"""Builds the parts of the daemon, and gives each one only what it needs."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.state import InstanceState
from vllm_supervisor.core.service.events import ServiceEvent
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.daemon import identity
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
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util.log import log


async def open_state_store(spec: ServiceSpec) -> StateStore:
    folder = spec.folder
    usual = runtime_root(folder.path.parent) / folder.path.name
    if spec.has_proxy and spec.target.uds and (actual := folder.runtime_dir) != usual:
        detail = f"{usual} is not private to this user, so the engine's socket is in {actual}"
        log.warning("caveat", detail=detail)
    state_store = StateStore(folder, spec.settings, spec.command.accepts, spec.secrets)
    await state_store.open(partial(identity.history_key, spec))
    return state_store


class Wiring:
    """Has the parts that both engines share, and builds those that depend on an engine's spec."""

    def __init__(
        self,
        spec: ServiceSpec,
        console: Console,
        state_store: StateStore,
        status: StatusStore,
        service: Callable[[], ServiceState],
        launch_in: Callable[[int], EngineLaunch],
        post: Callable[[ServiceEvent], None],
    ) -> None:
        self._console = console
        self._state_store = state_store
        self._status = status
        self._service = service
        self._launch_in = launch_in
        self._post = post
        self.children = Children()
        self.proxy = proxy = Proxy(spec, service(), launch_in, post) if spec.has_proxy else None
        self.spares = SparePool(spec.has_spare, spec.adapter, spec.environ, self.children)
        device_use = list[Counter[int]]()
        self.gpus = [
            GpuMonitor(lambda: service().settings.memory_timeout, self.children, device_use)
            for _ in service().engines
        ]
        status.spares = self.spares.stats
        if proxy:
            status.traffic = lambda: proxy.dispatcher.traffic(status.clock())
            status.holds_requests = lambda: proxy.dispatcher.holds_requests
            status.replicas = lambda: proxy.replicas.statuses
            status.missing_loras = proxy.loras.problems

    def services(self, spec: ServiceSpec, slot: int) -> Services:
        """Call this only while the slot's engine has no processes."""
        spec, gpus = spec.in_slot(slot), self.gpus[slot]
        environ = spec.command.environ_over(spec.environ) | dict(spec.settings.standby_env * slot)
        gpus.select(partial(spec.adapter.devices, spec.command), environ)
        self.spares.configure(spec.has_spare, spec.environ)
        return Services(
            spec=spec,
            slot=slot,
            console=self._console,
            children=self.children,
            state_store=self._state_store,
            gpus=gpus,
            spares=self.spares,
            identify_model=identity.ModelIdentifier(spec).identify,
            diagnostics=Diagnostics(spec, gpus, self.children),
            health=self._health_context(spec, slot),
            proxy=self.proxy,
            service=self._service,
            active_command=self.active_command,
            post=self._post,
        )

    def active_command(self) -> Command | None:
        slot = self._service().active_slot
        return None if slot is None else self._launch_in(slot).command

    def _health_context(self, spec: ServiceSpec, slot: int) -> HealthContext:
        proxy, target = self.proxy, spec.target

        def instance() -> InstanceState:
            return self._service().engines[slot]

        return HealthContext(
            current_settings=lambda: instance().settings,
            target=target,
            probe_target=proxy.reach(slot, target) if proxy else target,
            footprint=spec.adapter.footprint,
            listens_only_when_ready=spec.adapter.listens_only_when_ready,
            new_prober=spec.adapter.prober,
            traffic=proxy.dispatcher.engines[slot] if proxy else None,
            is_serving=lambda: instance().is_serving,
            is_paused=lambda: (
                instance().paused or self._launch_in(slot).readiness.is_moving_weights
            ),
            stall_timeout=lambda: instance().stall_timeout,
            longest_gap=lambda: instance().longest_gap,
            group=lambda: self._service().group,
            on_probe=self._status.record_probe,
            on_probe_skipped=self._status.record_skipped_probe,
        )
