"""One launch of the engine, from its start to the removal of its last file."""

import asyncio
import signal
import socket
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from vllm_supervisor.client import Client
from vllm_supervisor.command.access import behind_proxy
from vllm_supervisor.command.recognise import Command
from vllm_supervisor.command.target import Protocol, Target
from vllm_supervisor.core.events import Clear, Diagnosed, DrillMissed, OutputJudged, Ready, Start
from vllm_supervisor.core.spare import stall_timeout
from vllm_supervisor.core.startup import StartupClock, Usage
from vllm_supervisor.daemon import drain, unprobed
from vllm_supervisor.daemon.inquest import hold_inquest
from vllm_supervisor.daemon.pulse import Pulse
from vllm_supervisor.daemon.services import Services
from vllm_supervisor.daemon.ticker import Ticker
from vllm_supervisor.daemon.watch import Watch
from vllm_supervisor.host import roster, tree, vitals
from vllm_supervisor.host.engine import Engine
from vllm_supervisor.host.engine_config import launchable
from vllm_supervisor.host.output import Tap
from vllm_supervisor.host.probes import Prober
from vllm_supervisor.host.spare import Spare
from vllm_supervisor.report.board import EngineView
from vllm_supervisor.report.incident import Evidence
from vllm_supervisor.report.log import log
from vllm_supervisor.text import redact
from vllm_supervisor.vocabulary import Diagnosis, Drill, Kind, Reason, Symptom
from vllm_supervisor.waiting import first_of, in_thread, within

T = TypeVar("T")

# A driver can take minutes to release the memory of a killed process.
_PATIENCE_BEFORE_RELAUNCH = 300.0
_PATIENCE_BEFORE_EXIT = 10.0
_ROLL_CALL_EVERY = 60.0
_ROLL_CALL_EVERY_WHILE_STARTING = 2.0


class Attempt:
    def __init__(
        self, services: Services, number: int, command: Command, start: Start = Start.COLD
    ) -> None:
        self._services = services
        self._job = services.job
        self._number = number
        self._way = start
        self._command = (
            behind_proxy(command, self._job.target.uds or "") if services.proxy else command
        )
        self._environ = {**self._job.environ, **command.environ}
        self._engine = Engine()
        self._spare: Spare | None = None
        self._pulse = Pulse(self._job, self._become_ready)
        self._prober: Prober | None = None
        self._resources = ExitStack()
        self._evidence: Evidence | None = None
        self._roll_call = asyncio.Event()
        self._drill: asyncio.Task[None] | None = None
        self._is_cleared = False

    @property
    def evidence(self) -> Evidence:
        return self._evidence or Evidence(log=self._pulse.excerpt(None))

    @property
    def view(self) -> EngineView:
        prober = self._prober
        return EngineView(
            pid=self._engine.pid,
            version=self._pulse.version or self._job.vllm_version,
            startup_phase=self._pulse.log.startup_phase,
            architecture=str(self._pulse.log.facts.get("architecture", "")) or None,
            phase_seconds=self._pulse.phase_seconds,
            probe_route=prober.route.path if prober and prober.route else None,
            probe_problem=prober.problem or None if prober and not prober.route else None,
        )

    @property
    def is_starting_from_spare(self) -> bool:
        return self._spare is not None and not self._pulse.serving

    async def run(self, may_use_spare: bool = False, usual_start: float = 0) -> Symptom:
        """Start the engine and watch it. Returns only with the proof of a fault."""
        if problem := await self._open_the_front():
            return Symptom(Reason.STARTUP_FAILED, problem)
        port_was_taken = await _accepts_connections(self._job.target)
        try:
            await self._start(may_use_spare)
        except OSError as error:
            return Symptom(Reason.EXITED, f"cannot start the engine: {error.strerror}")
        return await first_of(
            self._await_exit(),
            _despite_errors(partial(self._time_the_start, usual_start)),
            _despite_errors(partial(self._watch, port_was_taken)),
        )

    async def diagnose(self, symptom: Symptom, finding: Diagnosis | None) -> Diagnosed:
        pulse, engine = self._pulse, self._engine
        found, self._evidence = await hold_inquest(self._services, pulse, engine, symptom, finding)
        if found.kind is Kind.HOST_MEMORY:
            self._services.standby.free_memory()
        has_exited = engine.exited.is_set() or not engine.was_started
        culprit = self._services.proxy.culprit if self._services.proxy else None
        return Diagnosed(
            self._number, found, pulse.version, pulse.log.startup_phase, has_exited, culprit
        )

    async def hold(self) -> Symptom:
        """Watch an engine that has failed. Returns when it exits, or recovers and fails again."""

        async def until_new_fault() -> Symptom:
            while True:
                symptom = await self._watch(port_was_taken=False)
                if self._pulse.is_ready:
                    return symptom
                await asyncio.sleep(self._job.settings.probe_interval)

        if self._job.target.protocol is not Protocol.HTTP:
            return await self._await_exit()
        self._pulse.is_ready = False
        return await first_of(self._await_exit(), _despite_errors(until_new_fault))

    def raise_alarm(self) -> None:
        self._pulse.alarm.set()

    def inject(self, drill: Drill) -> None:
        self._drill = asyncio.create_task(self._run_drill(drill))

    async def clear(self, order: Clear) -> tuple[str, ...]:
        if self._is_cleared:  # By now its PIDs may be someone else's.
            return ()
        self._end_drill()
        if order.gently:
            await self._drain()
            await self._engine.stop_gently(self._job.stop_grace, whole_group=not self._job.is_vllm)
        patience = _PATIENCE_BEFORE_EXIT if order.leaving else _PATIENCE_BEFORE_RELAUNCH
        survivors = await self._engine.clear(patience)
        self._resources.close()
        self._is_cleared = not survivors
        if self._is_cleared and self._engine.was_started:
            self._services.archive.keep_roster(None)
        return survivors

    async def _open_the_front(self) -> str | None:
        try:
            if self._services.proxy:
                await self._services.proxy.listen()
        except OSError as error:
            # As the engine would have said it, so that it is diagnosed and retried alike.
            self._pulse.hear("proxy", f"OSError: {error}\n".encode())
            return f"the proxy cannot listen: {error.strerror or error}"
        return None

    async def _run_drill(self, drill: Drill) -> None:
        settings = self._job.settings
        victims = await in_thread(partial(vitals.vital_organs, self._engine.keeper_pid))
        tree.send(signal.SIGKILL if drill is Drill.CRASH else signal.SIGSTOP, victims)
        try:
            await asyncio.sleep(
                max(settings.max_hang_timeout, settings.hang_timeout) + settings.hang_timeout
            )
            self._services.post(DrillMissed(self._number))
        finally:
            tree.send(signal.SIGCONT, victims)

    def _end_drill(self) -> None:
        if self._drill:
            self._drill.cancel()

    async def _drain(self) -> None:
        target, timeout = self._job.target, self._job.settings.drain_timeout
        if not (self._pulse.is_ready and timeout and target.protocol is Protocol.HTTP):
            return
        proxy, watch = (
            self._services.proxy,
            partial(drain.until_idle, target, self._engine.keeper_pid),
        )
        idle = proxy.until_idle() if proxy else _despite_errors(watch)
        ended: list[Coroutine[Any, Any, object]] = [idle, self._engine.exited.wait()]
        await within(timeout, first_of(*ended))

    async def _start(self, may_use_spare: bool) -> None:
        services, keep, command = self._services, self._resources.enter_context, self._command
        argv = keep(launchable(command))
        if may_use_spare:
            self._spare = await services.standby.take(command, argv[len(command.program) :])
        if spare := self._spare:
            self._way = Start.FROM_SPARE
            self._engine, stdout, stderr = keep(closing(spare)).engine, spare.stdout, spare.stderr
        else:
            stdout, stderr = keep(closing(Tap())), keep(closing(Tap()))
            outputs = (stdout.write_end, stderr.write_end)
            self._engine.start(
                services.children, argv, self._environ, outputs, self._job.target.uds
            )
        stdout.open(services.console.stdout.write, partial(self._pulse.hear, "stdout"))
        stderr.open(services.console.stderr.write, partial(self._pulse.hear, "stderr"))
        self._resources.callback(asyncio.create_task(_despite_errors(self._call_the_roll)).cancel)
        with suppress(OSError):
            keep(services.gpus.hearing_xids(self._pulse.hear_xid))

    def _become_ready(self) -> None:
        self._evidence = None
        self._engine.note_leftovers()
        self._roll_call.set()
        if self._spare:
            self._spare.dismiss_templates()
        self._services.standby.engine_serves(self._command, self._way)
        self._services.post(Ready(self._number, self._pulse.version, self._way))

    async def _call_the_roll(self) -> NoReturn:
        take = partial(roster.take, self._engine.keeper_pid, self._job.target.uds)
        while True:
            self._roll_call.clear()
            self._services.archive.keep_roster(await in_thread(take))
            every = _ROLL_CALL_EVERY if self._pulse.serving else _ROLL_CALL_EVERY_WHILE_STARTING
            await within(every, self._roll_call.wait())

    async def _await_exit(self) -> Symptom:
        await self._engine.exited.wait()
        return Symptom(Reason.EXITED, self._engine.ending)

    async def _time_the_start(self, usual_start: float) -> Symptom:
        limit, stall = self._job.settings.startup_timeout, self._job.settings.startup_stall_timeout
        if self._spare:
            stall = stall_timeout(stall, usual_start)
        clock = StartupClock(limit, stall)
        ticker = Ticker(min(2.0, stall / 8, limit / 8))
        look = None
        while True:
            elapsed = await ticker.tick()
            clock.advance(0 if self._services.is_paused() else elapsed)
            if (novelty := self._pulse.reader.novelty) is None:
                await _for_ever()
            else:
                clock.see_output(novelty.count)
            # Not awaited: the clock must run on even if /proc blocks.
            if look is None or look.done():
                finished, look = look, asyncio.create_task(self._usage())
                if finished:
                    clock.see_usage(finished.result())
            if symptom := clock.verdict():
                return symptom

    async def _usage(self) -> Usage:
        answers = self._prober is not None and self._prober.has_answered
        return await in_thread(partial(vitals.usage, self._engine.keeper_pid, disk_only=answers))

    async def _watch(self, port_was_taken: bool) -> Symptom:
        target = self._job.target
        if port_was_taken:
            log.warning("address_in_use", detail=f"something already listens on {target}")
        # Another server's answers must not count as ours, and it must not get our key.
        if port_was_taken or target.protocol is Protocol.GRPC:
            await self._until_listening()
        if target.protocol is not Protocol.HTTP:
            return await unprobed.until_fault(self._pulse, self._engine.keeper_pid)
        client = Client(target)
        try:
            self._prober = Prober(client, target, self._job.settings.hang_timeout)
            watch = Watch(
                self._services, self._pulse, self._prober, self._environ, self._tell_of_output
            )
            return await watch.until_fault(self._engine.keeper_pid)
        finally:
            await client.close()

    def _tell_of_output(self, nonsense: str | None) -> None:
        text = nonsense and redact(nonsense, self._job.secrets)
        self._services.post(OutputJudged(self._number, text))

    async def _until_listening(self) -> None:
        """Until our engine listens, or a stranger who held its address has left."""
        target = self._job.target
        while not await in_thread(partial(vitals.is_listening, self._engine.keeper_pid, target)):
            if target.protocol is Protocol.HTTP and not await _accepts_connections(target):
                return
            await asyncio.sleep(0.5)


async def _despite_errors(watcher: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Our own trouble, such as a lack of threads, is no reason to end a working engine."""
    while True:
        try:
            return await watcher()
        except Exception:
            log.error("internal_error", detail="a watcher failed; starting it again", exc_info=True)
            await asyncio.sleep(5)


async def _for_ever() -> None:
    await asyncio.Event().wait()


async def _accepts_connections(target: Target) -> bool:
    def connect() -> None:
        if target.uds:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(1)
                connection.connect(target.uds)
        else:
            socket.create_connection(target.address.dialable(), timeout=1).close()

    if target.protocol is Protocol.HEADLESS:
        return False
    try:
        await in_thread(connect)
    except (OSError, UnicodeError):
        return False
    return True
