"""The other replicas: bare engines that an orchestrator restarts with the same flags."""

import asyncio

from tests.simulation.clock import now
from tests.simulation.engine import Engine
from tests.simulation.scenario import COMMAND
from vllm_supervisor.proxy.core.requests import Replica

_CHECK_EVERY = 10
_TIME_TO_NOTICE_A_HANG = 300


class Replicas:
    def __init__(self, world):
        self._world = world
        self.engines = {}
        for name in world.scenario.settings.failover:
            world.start(self._keep_running(name))

    def report_to(self, dispatcher):
        """Like vLLM, a hung one still passes its health check."""
        ready = (n for n, e in self.engines.items() if e.ready_at and not e.exited.is_set())
        has_our_model = self._world.supervisor.service.setup.command.argv[2] == COMMAND[2]
        dispatcher.note_replicas(tuple(map(Replica, ready)) * has_our_model, now())

    async def watch(self, dispatcher):
        while True:
            await asyncio.sleep(_CHECK_EVERY)
            self.report_to(dispatcher)

    async def _keep_running(self, name):
        while True:
            self.engines[name] = engine = Engine(self._world, COMMAND, from_spare=False)
            await engine.ignores_probes.wait()
            if not engine.exited.is_set():
                await asyncio.sleep(_TIME_TO_NOTICE_A_HANG)
                engine.end()
