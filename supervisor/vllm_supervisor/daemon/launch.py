"""Carries out the effects for one launch, from its start to the removal of its last file."""

import asyncio
import errno
import math
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.events import (
    Diagnosed,
    DrillMissed,
    Faulted,
    FellAsleep,
    Launch,
    OutputChecked,
    Progressed,
    Ready,
    SpeedMeasured,
    Stalled,
    StartMode,
    Terminate,
)
from vllm_supervisor.core.service.events import AlarmsOutlived, ServiceEvent, SpareUsed
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.daemon.diagnostics import Diagnostics
from vllm_supervisor.daemon.proxy import Proxy
from vllm_supervisor.daemon.readiness import Readiness
from vllm_supervisor.daemon.room import RunningEngine
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.gpu.monitor import GpuMonitor
from vllm_supervisor.health import drain
from vllm_supervisor.health.context import HealthContext, Reports
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.health.watch import LaunchWatch, accepts_connections
from vllm_supervisor.logs.reader import LogReader
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Drill, Reason
from vllm_supervisor.model.records import Diagnosis, Symptom
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import WireProtocol
from vllm_supervisor.model.text import redact
from vllm_supervisor.process import activity, record, tree
from vllm_supervisor.process.children import Children
from vllm_supervisor.process.engine import EngineProcess
from vllm_supervisor.process.output import Console, OutputPipe
from vllm_supervisor.report.incident import Evidence
from vllm_supervisor.report.store import EngineView
from vllm_supervisor.spare.pool import SparePool, stall_timeout
from vllm_supervisor.spare.process import Spare
from vllm_supervisor.storage.logs import LaunchLogFile
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util import tasks
from vllm_supervisor.util.client import SHORTAGES
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import errors_logged, retry_on_error
from vllm_supervisor.util.waiting import first_of, in_thread, within

# A driver can take minutes to release the memory of a killed process.
_KILL_TIMEOUT = 300.0
_KILL_TIMEOUT_BEFORE_EXIT = 10.0
_FILE_TIMEOUT = 2.0
_PIN_EVERY = 0.05
_RECORD_EVERY = 60.0
_RECORD_EVERY_WHILE_STARTING = 2.0


@dataclass(frozen=True, kw_only=True)
class Services:
    """The parts of the daemon that outlast a launch, as the engine in one slot sees them."""

    spec: ServiceSpec
    slot: int
    console: Console
    children: Children
    state_store: StateStore
    gpus: GpuMonitor
    spares: SparePool
    identify_model: Callable[[], Awaitable[str]]
    diagnostics: Diagnostics
    health: HealthContext
    proxy: Proxy | None
    service: Callable[[], ServiceState]
    active_command: Callable[[], Command | None]
    post: Callable[[ServiceEvent], None]


class EngineLaunch:
    def __init__(
        self,
        services: Services,
        number: int,
        effect: Launch,
        familiar_errors: frozenset[str] = frozenset(),
    ) -> None:
        self._spec = spec = services.spec
        self._services = services
        self._number = number
        self._may_use_spare = effect.may_use_spare
        self._mode = StartMode.COLD_AGAIN if effect.spare_failure else StartMode.COLD
        proxy = services.proxy
        self.command = (
            proxy.in_slot(effect.command, services.slot, spec.settings) if proxy else effect.command
        )
        self._environ = {**spec.environ, **self.command.environ}
        self._process = EngineProcess()
        self._spare: Spare | None = None
        self._model = ""
        self._log_file: LaunchLogFile | None = None
        reader = LogReader(
            spec.adapter.logs,
            spec.secrets,
            one_launch=True,
            site_rules=spec.settings.rules,
            familiar=familiar_errors,
        )
        self._observations = Observations(reader, self._note_work)
        reports = Reports(
            output=self._report_output,
            speed=lambda generation: services.post(SpeedMeasured(number, generation)),
            stall=lambda seconds: services.post(Stalled(number, seconds)),
            progress=lambda gap: services.post(Progressed(number, gap)),
            alarms_outlived=lambda counts: services.post(AlarmsOutlived(number, counts)),
        )
        self.watch = LaunchWatch(services.health, self._observations, self._environ, reports)
        on_asleep = self._note_sleep if effect.sleeps else None
        self.readiness = Readiness(spec, self.watch, services.gpus, proxy, services.slot, on_asleep)
        self._resources = ExitStack()
        self._evidence: Evidence | None = None
        self._fault: Diagnosis | None = None
        self._record_now = asyncio.Event()
        self._drill: asyncio.Task[None] | None = None
        self._has_started = self._has_served = self._is_gone = False

    @property
    def _settings(self) -> Settings:
        """A reload can change them without a new launch."""
        return self._services.health.settings

    @property
    def evidence(self) -> Evidence:
        return self._evidence or Evidence(log=self._observations.excerpt(None))

    @property
    def takes_lora_changes(self) -> bool:
        return self.readiness.takes_lora_changes and self._fault is None

    @property
    def running(self) -> RunningEngine | None:
        is_running = self._process.pid is not None
        return RunningEngine(self._process.shim_pid, self._services.gpus) if is_running else None

    @property
    def view(self) -> EngineView:
        observations, prober = self._observations, self.watch.prober
        route = prober.route_path if prober else None
        return EngineView(
            pid=self._process.pid,
            version=observations.version or self._spec.installed_version,
            startup_phase=observations.log.startup_phase,
            phase_seconds=observations.phase_seconds,
            probe_route=route,
            probe_problem=prober.problem or None if prober and not route else None,
        )

    async def run(self, usual_start: float) -> Faulted:
        """Start the engine and watch it. This returns only with the proof of a fault."""
        port_was_taken = await accepts_connections(self._spec.target)
        spare_stall = stall_timeout(self._settings.startup_stall_timeout, usual_start)
        if symptom := await self._start_despite_shortage(spare_stall):
            return Faulted(self._number, symptom)
        stall = spare_stall if self._spare else math.inf
        watch = self.watch.until_fault(self._process.shim_pid, stall, port_was_taken)
        symptom = await first_of(self._until_exit(), watch)
        from_spare = self._spare is not None and not self._observations.has_served
        return Faulted(self._number, symptom, from_spare)

    async def observe(self) -> Faulted:
        """Watch an engine that has failed, until it exits, or recovers and fails again."""
        if self._process.exited.is_set():
            return Faulted(self._number, await self._until_exit())
        watch = self.watch.until_next_fault(self._process.shim_pid)
        return Faulted(self._number, await first_of(self._until_exit(), watch))

    async def diagnose(self, symptom: Symptom) -> Diagnosed:
        services, observations, process = self._services, self._observations, self._process
        collected = await services.diagnostics.collect(observations, process, symptom)
        found, relevance, self._evidence = collected
        self._fault = found
        if found.kind is FaultKind.HOST_MEMORY:
            services.spares.free_memory()
        return Diagnosed(
            self._number,
            found,
            observations.version,
            observations.log.startup_phase,
            has_exited=process.exited.is_set() or not process.was_started,
            suspect=services.proxy.dispatcher.suspect_of(self._number) if services.proxy else None,
            relevance=relevance,
        )

    def inject(self, drill: Drill) -> None:
        self._drill = tasks.start("the drill", partial(self._run_drill, drill))

    def wake(self) -> None:
        """To wait for longer than a cold start takes would gain nothing."""
        services = self._services
        timeout = max(services.service().history.usual_start, self._settings.hang_timeout)
        self.readiness.wake(timeout, lambda symptom: services.post(Faulted(self._number, symptom)))

    async def terminate(self, effect: Terminate) -> tuple[str, ...]:
        """End every process of the launch, and return those that survive."""
        spec, services = self._spec, self._services
        if self._is_gone:  # By now its process ids may belong to others.
            return ()
        self.readiness.cancel()
        if self._drill:
            self._drill.cancel()
        if effect.drain and spec.target.protocol is WireProtocol.HTTP:
            with errors_logged("the drain failed"):
                await self._drain()
        if effect.graceful:
            grace = self._settings.stop_timeout + spec.shutdown_timeout
            await self._process.stop_gently(grace, whole_group=not spec.adapter.stops_its_children)
        timeout = _KILL_TIMEOUT_BEFORE_EXIT if effect.is_final else _KILL_TIMEOUT
        survivors = await self._process.clear(timeout)
        self._resources.close()
        if self._log_file:  # The pipes have just given up their last output.
            self._log_file.close()
        if survivors:
            return survivors
        self._is_gone = True
        await self._empty_scratch_folder()
        services.gpus.taken.clear()
        if self._process.was_started:
            services.state_store.save_processes(services.slot, None)
        if command := services.active_command():
            services.spares.keep_ready(command)
        elif self._fault and not effect.is_final and self._is_primary:
            services.spares.engine_is_gone(self.command, self._fault)
        return ()

    @property
    def _is_primary(self) -> bool:
        return self._services.service().primary_slot == self._services.slot

    async def _start_despite_shortage(self, spare_timeout: float) -> Symptom | None:
        """Our own lack of descriptors, threads or memory is not the engine's fault, so we wait."""
        clock, has_warned = asyncio.get_running_loop().time, False
        deadline = clock() + self._settings.startup_timeout
        while True:
            try:
                if (symptom := await self._start_proxy()) is None:
                    await self._start(spare_timeout)
                return symptom
            except (OSError, RuntimeError) as error:
                why = getattr(error, "strerror", None) or error
                if not _is_shortage(error) or self._process.was_started or clock() > deadline:
                    return Symptom(Reason.EXITED, f"cannot start the engine: {why}")
            if not has_warned:
                has_warned = True
                log.warning("launch_delayed", detail=f"cannot launch yet: {why}; still trying")
            self._resources.close()
            await asyncio.sleep(0.5)

    async def _start_proxy(self) -> Symptom | None:
        try:
            if self._services.proxy:
                await self._services.proxy.listen(self._services.slot)
        except OSError as error:
            if _is_shortage(error):
                raise
            # The engine would have logged this, and it must be diagnosed and retried alike.
            self._observations.add_output("proxy", f"OSError: {error}\n".encode())
            detail = f"the proxy cannot listen: {error.strerror or error}"
            return Symptom(Reason.STARTUP_FAILED, detail)
        return None

    async def _start(self, spare_timeout: float) -> None:
        services, keep, command = self._services, self._resources.enter_context, self.command
        adapter, self._model = self._spec.adapter, await services.identify_model()
        check = in_thread(partial(adapter.has_current_files, command))
        is_current = await within(_FILE_TIMEOUT, check)
        argv = list(command.argv) if is_current else keep(adapter.with_copied_files(command))
        socket_file = self._spec.target.uds
        scratch = await self._empty_scratch_folder()
        if self._may_use_spare:
            arguments = argv[len(command.program) :]
            self._spare = await services.spares.take(command, arguments, socket_file, spare_timeout)
        else:
            await services.spares.close()
        if spare := self._spare:
            self._mode = StartMode.FROM_SPARE
            services.post(SpareUsed(self._number))
            self._process, stdout, stderr = keep(closing(spare)).engine, spare.stdout, spare.stderr
        else:
            stdout, stderr = keep(closing(OutputPipe())), keep(closing(OutputPipe()))
            outputs = (stdout.write_end, stderr.write_end)
            self._process.start(
                services.children, argv, scratch | self._environ, outputs, socket_file
            )
        self._read_output(stdout, stderr)
        self._resources.callback(tasks.start("the process record", self._record_processes).cancel)
        self._resources.callback(tasks.start("the socket's pinning", self._pin_socket).cancel)
        with errors_logged("cannot listen for Xids"), suppress(OSError):
            keep(services.gpus.listening_for_xids(self._observations.add_xid))

    async def _empty_scratch_folder(self) -> dict[str, str]:
        """Return the variables that name the folder. If it cannot be made, the launch goes on."""
        names, folder = self._spec.adapter.scratch_variables, self._spec.folder
        empty = partial(folder.empty_scratch, self._services.slot)
        path = await within(_FILE_TIMEOUT, in_thread(empty)) if names else None
        return dict.fromkeys(names, str(path)) if path else {}

    def _read_output(self, stdout: OutputPipe, stderr: OutputPipe) -> None:
        services, readers = self._services, [self._observations.add_output]
        if logs := services.state_store.logs:
            self._log_file = logs.open_launch(self._number, services.slot)
            readers.append(self._log_file.add)
        stdout.open(services.console.stdout.write, *(partial(read, "stdout") for read in readers))
        stderr.open(services.console.stderr.write, *(partial(read, "stderr") for read in readers))

    def _note_work(self) -> None:
        services = self._services
        if services.proxy and services.service().active_slot == services.slot:
            services.proxy.dispatcher.note_work()
        if services.health.is_serving() or not self.readiness.note_work():
            return
        self._evidence = self._fault = None
        services.post(Ready(self._number, self._observations.version, self._mode, self._model))
        services.diagnostics.check_cache_size(self._observations)
        self._note_start()
        if self._has_served:  # Two probes can pass before the machine has taken the first Ready.
            return
        self._has_served = True
        # The engine that takes the requests is the one that is likely to need the spare.
        services.spares.engine_serves(services.active_command() or self.command, self._mode)
        if services.service().has_standby:
            measuring = tasks.start("the measuring of the devices", services.gpus.measure)
            self._resources.callback(measuring.cancel)

    def _note_sleep(self) -> None:
        self._services.post(FellAsleep(self._number, self._observations.version, self._mode))
        self._note_start()
        if command := self._services.active_command():
            self._services.spares.engine_serves(command, self._mode)

    def _note_start(self) -> None:
        self._process.note_leftovers()
        self._record_now.set()
        if self._spare and not self._has_started:
            self._spare.end_fork_servers()
        self._has_started = True

    def _report_output(self, problem: str | None) -> None:
        text = problem and redact(problem, self._spec.secrets)
        self._services.post(OutputChecked(self._number, text))

    async def _until_exit(self) -> Symptom:
        await self._process.exited.wait()
        return Symptom(Reason.EXITED, self._process.ending)

    async def _pin_socket(self) -> None:
        """The engine makes its socket at some moment of its start, so we keep looking for it."""
        proxy, slot = self._services.proxy, self._services.slot
        while proxy and slot in proxy.sockets and not self._observations.has_served:
            proxy.sockets[slot].pin()
            await asyncio.sleep(_PIN_EVERY)

    async def _record_processes(self) -> NoReturn:
        take = partial(record.take, self._process.shim_pid, self._spec.target.uds)
        while True:
            self._record_now.clear()
            self._services.state_store.save_processes(self._services.slot, await in_thread(take))
            every = _RECORD_EVERY if self._observations.has_served else _RECORD_EVERY_WHILE_STARTING
            await within(every, self._record_now.wait())

    async def _run_drill(self, drill: Drill) -> None:
        settings, footprint = self._settings, self._spec.adapter.footprint
        targets = await in_thread(
            partial(activity.drill_targets, self._process.shim_pid, footprint)
        )
        tree.send(signal.SIGKILL if drill is Drill.CRASH else signal.SIGSTOP, targets)
        try:
            longest_hang = max(settings.max_hang_timeout, settings.hang_timeout)
            await asyncio.sleep(longest_hang + settings.hang_timeout)
            self._services.post(DrillMissed(self._number))
        finally:
            tree.send(signal.SIGCONT, targets)

    async def _drain(self) -> None:
        if proxy := self._services.proxy:
            # The engine's own shutdown timeout would have let requests run for longer.
            timeout = self._settings.drain_timeout + self._spec.shutdown_timeout
            await proxy.drain(self._services.slot, self._process.exited, timeout)
        elif timeout := self._settings.drain_timeout:
            idle = partial(drain.until_idle, self._services.health, self._process.shim_pid)
            ends: list[Coroutine[Any, Any, object]] = [
                retry_on_error("the drain", idle),
                self._process.exited.wait(),
            ]
            await within(timeout, first_of(*ends))


def _is_shortage(error: Exception) -> bool:
    """Python raises a RuntimeError when it cannot start a thread."""
    return not isinstance(error, OSError) or error.errno in {*SHORTAGES, errno.EAGAIN}
