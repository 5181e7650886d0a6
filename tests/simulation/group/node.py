"""One supervisor of a group. This stands in for `daemon` and `health`, around the real core."""

import asyncio

from tests.simulation.clock import now
from tests.simulation.group.engine import Part
from tests.simulation.group.link import FollowerLink, LeaderLink
from vllm_supervisor.core.group.messages import Sender
from vllm_supervisor.core.group.state import first_state
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.service import leading, step
from vllm_supervisor.core.service.events import GroupTick, SpareUsed
from vllm_supervisor.engines.registry import recognise
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Relevance
from vllm_supervisor.model.names import Phase, Reason, StartupPhase
from vllm_supervisor.model.records import Symptom, plain_diagnosis
from vllm_supervisor.util.waiting import within

_LOOK_EVERY = 1
_EXITED = Symptom(Reason.EXITED, "the engine exited")
_RELEVANCE = {
    FaultKind.HARDWARE_FAULT: Relevance.HARDWARE,
    FaultKind.DEVICE_FAULT: Relevance.CAUSE,
    FaultKind.ENGINE_CRASH: Relevance.FAILURE,
    FaultKind.COLLECTIVE_FAILURE: Relevance.CONSEQUENCE,
}


class Node:
    def __init__(self, world, rank, run, history):
        self._world, self.rank = world, rank
        size, self._settings = world.scenario.size, world.scenario.settings
        argv = ["vllm", "serve", "m", f"--nnodes={size}", f"--node-rank={rank}"]
        self._command = recognise(argv, {})[1]
        group = first_state(Sender(rank, run, f"host{rank}", {}), size)
        first = step.begin(self._settings, self._command, history, now(), group)
        self.service = first.service
        self.part = self.exit_code = self._effect = None
        self.is_gone = False
        self.link = (FollowerLink if rank else LeaderLink)(world, self)
        self._tasks = [world.start(self._tick()), world.start(self.link.run())]

    def post(self, event):
        if self.is_gone:
            return
        result = step.step(self.service, event, now())
        if isinstance(result, Dropped):
            self._world.require(result.why is not Drop.ILLEGAL, result.detail)
            return
        self.service = result[-1].service
        self.link.follow()
        for service, _, effect, transition in result:
            if transition:
                self._world.note_transition(self, transition)
            if isinstance(effect, events.Exit):
                self.exit_code = effect.code
                self.link.finish()
                self._world.note_exit(self)
            elif effect:
                self._begin(effect, service.primary.launch)

    def end(self):
        """The process is gone, and its shim ends the engine."""
        self.is_gone = True
        for task in filter(None, [*self._tasks, self._effect]):
            task.cancel()
        if self.part:
            self.part.exited.set()

    def _begin(self, effect, launch):
        async def answer():
            event = await getattr(self, f"_{type(effect).__name__.lower()}")(effect, launch)
            # As in the daemon's queue, another event can overtake the answer.
            asyncio.get_running_loop().call_later(0.01, self.post, event)

        if self._effect:
            self._effect.cancel()
        self._effect = self._world.start(answer())

    async def _tick(self):
        while True:
            await asyncio.sleep(_LOOK_EVERY)
            self.post(GroupTick())

    async def _launch(self, effect, launch):
        group = self.service.group
        order = group.order if self.rank else leading.common_order(self.service, group)
        changes = effect.command.changes_from(self._command)
        self.part = part = Part(self.rank, order.launch, changes)
        self._world.engine.start(part)
        from_spare = (
            effect.may_use_spare and self._settings.spare and self._world.rng.random() < 0.7
        )
        if from_spare:
            self.post(SpareUsed(launch))
        symptom = await self._watch(launch, self._settings.startup_stall_timeout)
        return events.Faulted(launch, symptom, from_spare and not part.is_ready)

    async def _watch(self, launch, timeout):
        part, waited, has_served = self.part, 0, False
        while not await within(_LOOK_EVERY, part.exited.wait()):
            group, engine = self.service.group, self.service.primary
            if group.group_serves if self.rank else part.answers:
                waited, timeout, has_served = 0, self._settings.hang_timeout, True
                if not engine.is_serving:
                    self.post(events.Ready(launch, "1.0"))
            elif not (engine.paused or (self.rank and (part.others or group.leader_times_start))):
                waited += _LOOK_EVERY
            if timeout and waited >= timeout:
                return Symptom(Reason.HUNG if has_served else Reason.STARTUP_STALLED, "no progress")
        return _EXITED

    async def _diagnose(self, effect, launch):
        await asyncio.sleep(self._world.rng.uniform(0, 0.5))
        part = self.part or Part(self.rank, None, ())
        kind = part.fault or FaultKind.ENGINE_HANG
        unexplained = Relevance.VAGUE if self.rank == 0 else Relevance.NONE
        relevance = Relevance.CAUSE if part.is_frozen else _RELEVANCE.get(kind, unexplained)
        found = plain_diagnosis(kind, Phase.SERVING if part.is_ready else Phase.STARTUP, str(kind))
        reached = StartupPhase.CAPTURING_GRAPHS
        return events.Diagnosed(launch, found, "1.0", reached, not part.is_alive, None, relevance)

    async def _observe(self, effect, launch):
        return events.Faulted(launch, await self._watch(launch, None))

    async def _terminate(self, effect, launch):
        await asyncio.sleep(self._world.rng.uniform(0, 3 if effect.graceful else 0.5))
        if self.part:
            self.part.exited.set()
        return events.Terminated(launch)

    async def _wait(self, effect, launch):
        await asyncio.sleep(effect.seconds)
        return events.BackoffOver(launch)
