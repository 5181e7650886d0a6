"""The launches of one engine. This stands in for `daemon/launch.py` and `health/monitor.py`."""

import asyncio
from dataclasses import replace

from tests.simulation.clock import now
from tests.simulation.scenario import Condition, Fault, When
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.events import StartMode
from vllm_supervisor.health.core.hang import HangDetector
from vllm_supervisor.health.core.speed import generation_between
from vllm_supervisor.health.core.stall import StallDetector
from vllm_supervisor.health.core.startup import StartupClock
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Drill, Phase, Reason, StartupPhase
from vllm_supervisor.model.records import Symptom, plain_diagnosis
from vllm_supervisor.util.waiting import within

_MEASURE_FOR = 1
_LOOK_AT_A_START_EVERY = 60
_TIME_TO_PREPARE_A_SPARE = 5
_TIME_TO_WAKE = 2
_TIME_FOR_A_PERSON_TO_ACT = 600
_EXITED = Symptom(Reason.EXITED, "the engine exited")
_DRILL_KINDS = {Drill.CRASH: FaultKind.ENGINE_CRASH, Drill.HANG: FaultKind.ENGINE_HANG}


class Slot:
    def __init__(self, world, supervisor, number):
        self.engine = None
        self._world = world
        self._supervisor = supervisor
        self._number = number
        self._settings = world.scenario.settings
        self._effect = None

    @property
    def instance(self):
        return self._supervisor.service.engines[self._number]

    def post(self, event):
        self._supervisor.post(event)

    def begin(self, effect, launch):
        async def answer(carry_out):
            event = await carry_out(effect, launch)
            # As in the daemon's queue, another event can overtake the answer.
            asyncio.get_running_loop().call_later(0.01, self.post, event)

        if isinstance(effect, events.Inject):
            self.engine.fail(Fault(_DRILL_KINDS[effect.drill], When.TIME, 0))
        elif isinstance(effect, events.Wake):
            self._world.start(self._wake(self.engine, launch))
        else:
            if self._effect:
                self._effect.cancel()
            carry_out = getattr(self, f"_{type(effect).__name__.lower()}")
            self._effect = self._world.start(answer(carry_out))

    def end(self):
        if self._effect:
            self._effect.cancel()
        if self.engine:
            self._world.end_engine(self.engine)

    async def _wake(self, engine, launch):
        self._world.invariants.engine_woken(engine, self._world.engines)
        await asyncio.sleep(_TIME_TO_WAKE)
        if engine.is_healthy:
            engine.is_standing_by = False
            self._note_ready(launch, StartMode.COLD)

    def _note_ready(self, launch, start):
        self.post(events.Ready(launch, "1.0", start, self.engine.model))
        self._world.first_start_ended.set()

    async def _launch(self, effect, launch):
        supervisor = self._supervisor
        has_spare = supervisor.spare_ready_at is not None and supervisor.spare_ready_at <= now()
        from_spare, supervisor.spare_ready_at = has_spare and effect.may_use_spare, None
        engine = self._world.launch_engine(effect.command.argv, from_spare, self._number)
        self.engine = engine
        if symptom := await self._watch_start(engine):
            return events.Faulted(launch, symptom, from_spare)
        if self._settings.spare:
            supervisor.spare_ready_at = now() + _TIME_TO_PREPARE_A_SPARE
        cold = StartMode.COLD_AGAIN if effect.spare_failure else StartMode.COLD
        start, engine.is_standing_by = StartMode.FROM_SPARE if from_spare else cold, effect.sleeps
        if effect.sleeps:
            self.post(events.FellAsleep(launch, "1.0", start))
        else:
            self._note_ready(launch, start)
        meter = self._world.start(self._measure_speed(engine, launch))
        try:
            return events.Faulted(launch, await self._watch_serving(engine, launch))
        finally:
            meter.cancel()

    async def _measure_speed(self, engine, launch):
        """The period is short, because the model's requests are."""
        after = engine.speed_sample()
        while await engine.has_generated.wait():
            await asyncio.sleep(_MEASURE_FOR)
            engine.has_generated.clear()
            before, after = after, engine.speed_sample()
            if generation := generation_between(before, after, _MEASURE_FOR):
                self.post(events.SpeedMeasured(launch, generation))

    async def _watch_start(self, engine):
        clock = StartupClock(self._settings.startup_timeout, self._settings.startup_stall_timeout)
        while not await within(_LOOK_AT_A_START_EVERY, engine.start_ended.wait()):
            lines, usage = engine.start_progress()
            clock.advance(0 if self.instance.paused else _LOOK_AT_A_START_EVERY)
            clock.see_output(lines)
            clock.see_usage(usage)
            if symptom := clock.verdict():
                return symptom
        return _EXITED if engine.exited.is_set() else None

    async def _watch_serving(self, engine, launch):
        """Probes that pass decide nothing, so the model waits for one that does not."""
        settings, rng = self._settings, self._world.rng
        look_every = settings.hang_timeout / 8
        stalls = StallDetector(precision=look_every)
        while not engine.exited.is_set():
            await engine.ignores_probes.wait()
            await within(rng.uniform(0, settings.probe_interval), engine.exited.wait())
            detector = HangDetector(settings.hang_timeout, settings.max_hang_timeout)
            while engine.ignores_probes.is_set() and not engine.exited.is_set():
                detector.see_metrics(engine.sample())
                if engine.condition is Condition.COMPILING:
                    detector.note_compiler()
                if symptom := detector.verdict():
                    return symptom
                self._judge_stall(stalls, detector, launch)
                await within(look_every, engine.exited.wait())
                detector.advance(0 if self.instance.paused else look_every)
            if not engine.exited.is_set():
                self._judge_stall(stalls, None, launch)
        await asyncio.sleep(rng.uniform(0, 0.4))
        return _EXITED

    def _judge_stall(self, stalls, detector, launch):
        if not self.instance.is_serving or (timeout := self.instance.stall_timeout) is None:
            return
        was_stalled, gap = stalls.is_stalled, stalls.see(detector, timeout, 0)
        if stalls.is_stalled and not was_stalled:
            self.post(events.Stalled(launch, stalls.without_progress))
        elif not stalls.is_stalled and (was_stalled or gap > self.instance.longest_gap):
            self.post(events.Progressed(launch, gap))

    async def _diagnose(self, effect, launch):
        await asyncio.sleep(self._world.rng.uniform(0, 0.5))
        engine = self.engine
        fault = engine.failure.fault if engine.failure else None
        kind = fault.kind if fault else FaultKind.ENGINE_HANG
        phase = Phase.STARTUP if engine.ready_at is None else Phase.SERVING
        diagnosis = plain_diagnosis(kind, phase, str(fault))
        if kind is FaultKind.GPU_OOM:
            diagnosis = replace(diagnosis, facts={"max_num_batched_tokens": 8192})
        proxy = self._supervisor.proxy
        suspect = proxy.dispatcher.suspect_of(launch) if proxy else None
        reached = StartupPhase.CAPTURING_GRAPHS
        return events.Diagnosed(launch, diagnosis, "1.0", reached, engine.exited.is_set(), suspect)

    async def _observe(self, effect, launch):
        # Under observe-only, only a person ends a hung engine.
        await within(_TIME_FOR_A_PERSON_TO_ACT, self.engine.exited.wait())
        self._world.end_engine(self.engine)
        return events.Faulted(launch, _EXITED)

    async def _terminate(self, effect, launch):
        if effect.drain and (proxy := self._supervisor.proxy):
            await proxy.drain(self._number, self._settings.drain_timeout)
        await asyncio.sleep(self._world.rng.uniform(0, 2 if effect.graceful else 0.2))
        if self.engine:
            self._world.end_engine(self.engine)
        await asyncio.sleep(self._world.rng.uniform(0, 1))
        return events.Terminated(launch)

    async def _wait(self, effect, launch):
        await asyncio.sleep(effect.seconds)
        return events.BackoffOver(launch)
