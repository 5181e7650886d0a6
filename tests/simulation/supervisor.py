"""One supervisor process. The decisions are the product's own, and only the I/O is modelled.

This stands in for `daemon/loop.py`. The launches are in `slot.py`.
"""

import asyncio

from tests.simulation.clock import now
from tests.simulation.proxy import Proxy
from tests.simulation.scenario import COMMAND
from tests.simulation.slot import Slot
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.table import Dropped
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import step
from vllm_supervisor.core.service.events import CheckRoom, ReloadAsked, RoomChecked
from vllm_supervisor.core.setup import Setup
from vllm_supervisor.engines.registry import recognise

_COMMAND = recognise(COMMAND, {})[1]
_TICK_EVERY = 30
_REPORT_TRAFFIC_EVERY = 2


class Supervisor:
    def __init__(self, world):
        self._world = world
        settings = world.scenario.settings
        history = world.history if world.history_is_for == COMMAND else History()
        first = step.begin(settings, _COMMAND, history, now())
        self._revision = first.service.setup.revision
        self.service = first.service
        self.slots = [Slot(world, self, number) for number in range(len(self.service.engines))]
        self.spare_ready_at = None
        self.exit_code = None
        self.exited = asyncio.Event()
        self.proxy = Proxy(world, self) if settings.proxy else None
        self._tasks = [world.start(self._tick())]
        if self.service.has_standby:
            self._tasks.append(world.start(self._report_traffic()))
        if settings.failover:
            self._tasks.append(world.start(world.replicas.watch(self.proxy.dispatcher)))
        self._apply(first)

    @property
    def instance(self):
        return self.service.current

    @property
    def engine(self):
        return self.slots[self.service.current_slot].engine

    def post(self, event):
        """Return False if the event is dropped."""
        if self.exited.is_set():
            return False
        result = step.step(self.service, event, now())
        self._world.invariants.service_stepped(self.service, event, result, self._world.engines)
        if isinstance(result, Dropped):
            return False
        self.service = result[-1].service
        for decision in result:
            self._apply(decision)
        return True

    def reload(self, argv):
        """The same command again stands for a change to the settings alone."""
        self._revision += 1
        old, command = self.service.setup, recognise(argv, {})[1]
        is_same = old.command.argv == argv
        setup = Setup(old.settings, command, History(), self._revision)
        self.post(ReloadAsked(setup, is_same, not is_same, self._world.scenario.has_room))

    def end(self):
        """The process is gone, whether it exited or was killed. The shims then end the engines."""
        self.exited.set()
        for task in self._tasks:
            task.cancel()
        for slot in self.slots:
            slot.end()

    def _apply(self, decision):
        service, number, effect, transition = decision
        stored, slot = service.setup, self.slots[number]
        self._world.history, self._world.history_is_for = stored.history, stored.command.argv
        if transition:
            self._world.note(f"supervisor: {transition.reason}: {transition.detail}")
            self._world.invariants.transition_made(transition, slot.engine, service)
            if self.proxy:
                self.proxy.follow(service, transition)
        match effect:
            case events.Exit(code):
                self.exit_code = code
                self.end()
            case CheckRoom():
                shortage = None if self._world.scenario.has_room else "the device is full"
                asyncio.get_running_loop().call_later(0.1, self.post, RoomChecked(shortage))
            case _ if effect:
                slot.begin(effect, service.engines[number].launch)

    async def _tick(self):
        while True:
            await asyncio.sleep(_TICK_EVERY)
            self.post(events.Tick())

    async def _report_traffic(self):
        """It comes seldom while it can change nothing, so that a long scenario stays quick."""
        while True:
            is_quiet = (
                self.service.secondary.is_serving and self.service.active is self.service.primary
            )
            is_quiet |= self.service.active is None or not self._world.scenario.has_room
            await asyncio.sleep(_TICK_EVERY / 3 if is_quiet else _REPORT_TRAFFIC_EVERY)
            self.post(self.proxy.dispatcher.seen())
