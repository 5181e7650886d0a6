"""One launch of the engine, from its start to the removal of its last file."""

import asyncio
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from vllm_supervisor.client import Client
from vllm_supervisor.command.target import Protocol, Target
from vllm_supervisor.core.events import Clear, Launch
from vllm_supervisor.core.startup import StartupClock, Usage
from vllm_supervisor.daemon import unprobed
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.daemon.pulse import Pulse, Ticker
from vllm_supervisor.daemon.watch import Watch
from vllm_supervisor.diagnosis.checkpoint import sharpen
from vllm_supervisor.diagnosis.explain import without_secrets
from vllm_supervisor.host import evidence, vitals
from vllm_supervisor.host.children import Children
from vllm_supervisor.host.engine import Engine
from vllm_supervisor.host.engine_config import launchable
from vllm_supervisor.host.output import Console, Tap
from vllm_supervisor.host.probes import Prober
from vllm_supervisor.report.board import EngineView
from vllm_supervisor.report.log import log
from vllm_supervisor.vocabulary import Diagnosis, Outcome, Phase, Reason, StartupPhase, Symptom
from vllm_supervisor.waiting import first_of, in_thread, within

# A driver can take minutes to release the memory of a killed process.
_PATIENCE_BEFORE_RELAUNCH = 300.0
_PATIENCE_BEFORE_EXIT = 10.0


class Attempt:
    def __init__(
        self,
        job: Job,
        launch: Launch,
        on_ready: Callable[[], None],
        on_probe: Callable[[Outcome, float], None],
    ) -> None:
        self._job = job
        self._launch = launch
        self._on_ready = on_ready
        self._on_probe = on_probe
        self._engine = Engine()
        self._pulse = Pulse(job.secrets, self._become_ready)
        self._prober: Prober | None = None
        self._resources = ExitStack()
        self._launched_at = time.time() - 1  # File times are coarser than the clock.

    @property
    def view(self) -> EngineView:
        prober = self._prober
        return EngineView(
            pid=self._engine.pid,
            version=str(self._pulse.log.facts.get("version", "")) or self._job.vllm_version,
            startup_phase=self._pulse.log.startup_phase,
            changes=self._launch.changes,
            probe_route=prober.route.path if prober and prober.route else None,
            probe_problem=prober.problem or None if prober and not prober.route else None,
        )

    async def run(self, children: Children, console: Console) -> Symptom:
        """Start the engine and watch it. Returns only with the proof of a fault."""
        port_was_taken = await _accepts_connections(self._job.target)
        try:
            self._start(children, console)
        except OSError as error:
            return Symptom(Reason.EXITED, f"cannot start the engine: {error.strerror}")
        return await first_of(
            self._await_exit(),
            _despite_errors(self._time_the_start),
            _despite_errors(partial(self._watch, port_was_taken)),
        )

    async def diagnose(self, symptom: Symptom, finding: Diagnosis | None) -> Diagnosis:
        pulse = self._pulse
        await pulse.settle()
        if self._engine.exited.is_set() and symptom.reason is Reason.REFUSED:
            symptom = Symptom(Reason.EXITED, self._engine.ending)  # It says more.
        symptom = replace(symptom, oom_killed=evidence.oom_kills() > pulse.oom_kills)
        phase = Phase.SERVING if pulse.serving else Phase.STARTUP
        found = replace(pulse.reader.diagnose(symptom), phase=phase)
        found = sharpen(found, finding, pulse.log.startup_phase is StartupPhase.LOADING_WEIGHTS)
        # Only before any client could have named a file in the log.
        if (path := found.facts.get("compiler_log")) and not pulse.log.serving:
            read = partial(evidence.fresh_tail, str(path), self._launched_at)
            found = replace(found, attachment=await within(1, in_thread(read)))
        return without_secrets(found, self._job.secrets)

    async def clear(self, order: Clear) -> tuple[str, ...]:
        if order.gently:
            await self._engine.stop_gently(self._job.stop_grace, whole_group=not self._job.is_vllm)
        patience = _PATIENCE_BEFORE_EXIT if order.leaving else _PATIENCE_BEFORE_RELAUNCH
        survivors = await self._engine.clear(patience)
        self._resources.close()
        return survivors

    def _start(self, children: Children, console: Console) -> None:
        keep = self._resources.enter_context
        stdout = keep(closing(Tap(console.stdout, partial(self._pulse.hear, "stdout"))))
        stderr = keep(closing(Tap(console.stderr, partial(self._pulse.hear, "stderr"))))
        argv = keep(launchable(self._launch.command))
        outputs = (stdout.write_end, stderr.write_end)
        self._engine.start(children, argv, self._job.environ, outputs, self._job.target.uds)

    def _become_ready(self) -> None:
        self._engine.note_leftovers()
        self._on_ready()

    async def _await_exit(self) -> Symptom:
        await self._engine.exited.wait()
        return Symptom(Reason.EXITED, self._engine.ending)

    async def _time_the_start(self) -> Symptom:
        settings = self._job.settings
        clock = StartupClock(settings.startup_timeout, settings.startup_stall_timeout)
        every = min(2.0, settings.startup_stall_timeout / 8, settings.startup_timeout / 8)
        ticker = Ticker(every)
        look = None
        while True:
            clock.advance(await ticker.tick())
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
            watch = Watch(self._job, self._pulse, self._prober, self._on_probe)
            return await watch.until_fault(self._engine.keeper_pid)
        finally:
            await client.close()

    async def _until_listening(self) -> None:
        """Until our engine listens, or a stranger who held its address has left."""
        target = self._job.target
        while not await in_thread(partial(vitals.is_listening, self._engine.keeper_pid, target)):
            if target.protocol is Protocol.HTTP and not await _accepts_connections(target):
                return
            await asyncio.sleep(0.5)


async def _despite_errors(watcher: Callable[[], Coroutine[Any, Any, Symptom]]) -> Symptom:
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
