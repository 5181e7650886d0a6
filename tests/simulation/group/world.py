"""Runs one group through its troubles, under an orchestrator, and checks what must hold."""

import asyncio
import random
from collections import Counter, defaultdict

from tests.simulation.clock import FakeClockLoop, now
from tests.simulation.group.engine import Engine
from tests.simulation.group.node import Node
from tests.simulation.group.scenario import TROUBLE_ENDS_AT
from tests.simulation.invariants import ViolationError
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Reason, State

_LONGEST_TROUBLE = 80
_TIME_TO_RECOVER = 400
_STABLE_FOR = 20
_COMMANDS = {
    "restart": events.RestartAsked(),
    "pin": events.PinAsked("sync_scheduling"),
    "reset": events.ResetAsked(),
    "stop": events.StopAsked("`stop`", is_command=True),
}


class GroupWorld:
    def __init__(self, scenario):
        self.scenario, self.rng = scenario, random.Random(scenario.seed)
        self.loss = scenario.loss
        self.engine = Engine(self)
        self.nodes, self.timeline, self.error = {}, [], None
        self.exit_codes = defaultdict(list)
        self._histories = defaultdict(History)
        self._partitions = Counter()
        self._runs = 0

    def run(self):
        loop = FakeClockLoop()
        self._ended = loop.create_future()
        loop.set_exception_handler(lambda _, context: self._end(context["exception"]))
        loop.call_soon(lambda: self.start(self._play()))
        try:
            self.error = loop.run_until_complete(self._ended)
        finally:
            loop.discard_tasks()
        return self

    def start(self, work):
        task = asyncio.create_task(work)
        task.add_done_callback(lambda done: done.cancelled() or done.result())
        return task

    def require(self, condition, violation):
        if not condition:
            self._end(ViolationError(violation))

    def is_cut_off(self, rank):
        return bool(self._partitions[rank] or self._partitions[0])

    def note_transition(self, node, transition):
        self._note(f"node {node.rank}: {transition.reason}: {transition.detail}")
        if node.rank == 0 and transition.new_fault and self.scenario.has_only_faults:
            self._check_blame(transition.new_fault)
        if self.scenario.has_only_network_trouble and transition.reason is not Reason.STOPPED:
            has_served = node.part and node.part.is_ready and node.service.primary.ready_at
            is_ended = has_served and transition.state is not State.SERVING
            self.require(not is_ended, "a lost link has ended an engine that answered")

    def note_exit(self, node):
        self._note(f"node {node.rank} exits with {node.exit_code}")
        self.exit_codes[node.rank].append(node.exit_code)
        self._replace(node, self.rng.uniform(0.1, 8))

    def _note(self, text):
        self.timeline.append((now(), text))

    def _end(self, error):
        if not self._ended.done():
            self._ended.set_result(error)

    def _check_blame(self, fault):
        parts = self.engine.parts.values()
        own = {
            p.rank
            for p in parts
            if p.has_frozen or p.fault not in {None, FaultKind.COLLECTIVE_FAILURE}
        }
        if own and fault.kind is not FaultKind.NODE_LOST and "node" in fault.facts:
            self.require(fault.facts["node"] in own, f"{fault.root_cause}, but {own} failed")

    def _start_node(self, rank):
        self._runs += 1
        self._note(f"node {rank} starts")
        self.nodes[rank] = Node(self, rank, f"run{self._runs}", self._histories[rank])

    def _replace(self, node, after):
        node.end()
        del self.nodes[node.rank]
        self._histories[node.rank] = node.service.setup.history
        asyncio.get_running_loop().call_later(after, self._start_node, node.rank)

    async def _play(self):
        scenario, later = self.scenario, asyncio.get_running_loop().call_later
        for rank in range(scenario.size):
            later(self.rng.uniform(0, 10), self._start_node, rank)
        for trouble in scenario.troubles:
            later(trouble.at, self._strike, trouble)
        await asyncio.sleep(max(t.at + t.lasts for t in scenario.troubles))
        self.loss, stable_for = 0, 0
        while now() < TROUBLE_ENDS_AT + _LONGEST_TROUBLE + _TIME_TO_RECOVER:
            await asyncio.sleep(1)
            stable_for = stable_for + 1 if self._all_serve() else 0
            if stable_for >= _STABLE_FOR or self._all_have_given_up():
                return self._end(None)
        return self.require(False, "the group waits for ever")

    def _all_serve(self):
        nodes = self.nodes.values()
        is_whole = len(nodes) == self.scenario.size and self.scenario.has_broken_gpu is None
        return is_whole and all(n.service.primary.is_serving and n.part.answers for n in nodes)

    def _all_have_given_up(self):
        """A broken GPU must stop every node with the leader's exit code."""
        if self.scenario.has_broken_gpu is None:
            return False
        if self.scenario.settings.on_give_up == "stay":
            is_clean = not any(part.is_alive for part in self.engine.parts.values())
            return is_clean and 0 in self.nodes and self.nodes[0].service.state is State.FAILED
        last = {tuple(self.exit_codes[rank][-1:]) for rank in range(self.scenario.size)}
        return len(last) == 1 and last not in ({()}, {(0,)})

    def _strike(self, trouble):
        self._note(f"TROUBLE: {trouble}")
        later, node = asyncio.get_running_loop().call_later, self.nodes.get(trouble.rank)
        if trouble.what == "partition":
            self._partitions[trouble.rank] += 1
            later(trouble.lasts, self._partitions.subtract, [trouble.rank])
        elif node is None:
            pass
        elif trouble.what == "crash" and node.part:
            node.part.fail(FaultKind.ENGINE_CRASH)
        elif trouble.what == "freeze" and node.part:
            node.part.is_frozen = node.part.has_frozen = True
            later(trouble.lasts, setattr, node.part, "is_frozen", False)
        elif trouble.what == "kill supervisor":
            self._replace(node, 0.1)
        elif trouble.what == "power off":
            self._replace(node, trouble.lasts)
        elif trouble.what == "stop supervisor":
            node.post(events.StopAsked("SIGTERM"))
        elif trouble.what == "pause":
            node.post(events.PauseAsked())
            later(trouble.lasts, node.post, events.ResumeAsked())
        elif trouble.what in _COMMANDS:
            node.post(_COMMANDS[trouble.what])
