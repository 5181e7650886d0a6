"""An engine that spans nodes. As in real vLLM, any parts that wait will meet, and only once."""

import asyncio
from dataclasses import dataclass, field

from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.util.waiting import first_of


@dataclass(eq=False)
class Part:
    """The processes of one launch on one node."""

    rank: int
    launch: object
    changes: tuple[str, ...]
    others: list = field(default_factory=list)
    is_ready: bool = False
    is_frozen: bool = False
    has_frozen: bool = False
    fault: FaultKind | None = None
    exited: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_alive(self):
        return not self.exited.is_set()

    @property
    def answers(self):
        return self.is_ready and all(p.is_alive and not p.is_frozen for p in self.others)

    def fail(self, kind):
        if self.is_alive:
            self.fault = kind
            self.exited.set()


class Engine:
    def __init__(self, world):
        self._world = world
        self.parts = {}
        self.meetings = 0

    def start(self, part):
        world = self._world
        left = [p.rank for p in self.parts.values() if p.is_alive and p.launch != part.launch]
        world.require(not left, f"node {part.rank} starts while nodes {left} are not clean")
        self.parts[part.rank] = part
        waiting = [p for p in self.parts.values() if p.is_alive and not p.others]
        if len(waiting) == world.scenario.size:
            self.meetings += 1
            steps = {p.changes for p in waiting}
            world.require(len(steps) == 1, f"the nodes have different steps: {steps}")
            for each in waiting:
                each.others = waiting
            world.start(self._run(waiting))

    async def _run(self, parts):
        scenario, rng = self._world.scenario, self._world.rng
        await asyncio.sleep(rng.uniform(1, 6))
        if all(part.is_alive and not part.is_frozen for part in parts):
            for part in parts:
                part.is_ready = True
            self._world.start(self._break(parts, scenario))
        await first_of(*(part.exited.wait() for part in parts))
        # Some of the others notice the closed connection and exit. The rest wait for ever.
        await asyncio.sleep(rng.uniform(0, 1))
        for part in parts:
            if rng.random() < 0.4 and not part.is_frozen:
                part.fail(FaultKind.COLLECTIVE_FAILURE)

    async def _break(self, parts, scenario):
        await asyncio.sleep(self._world.rng.uniform(0, 3))
        for part in parts:
            if part.rank == scenario.has_broken_gpu:
                part.fail(FaultKind.HARDWARE_FAULT)
            elif part.rank == scenario.needs_eager and "--enforce-eager" not in part.changes:
                part.fail(FaultKind.DEVICE_FAULT)
