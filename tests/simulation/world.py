"""Plays one scenario: the clients, the operator and the service manager around the supervisor."""

import asyncio
import random
from dataclasses import dataclass, field
from functools import partial

from tests.simulation.clock import EndlessRunError, FakeClockLoop, now
from tests.simulation.engine import Engine
from tests.simulation.invariants import Invariants, ViolationError
from tests.simulation.replicas import Replicas
from tests.simulation.scenario import COMMAND, HOUR, RELOADS, Fault, When
from tests.simulation.supervisor import Supervisor
from vllm_supervisor.core.machine import events
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service.events import CancelReloadAsked
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Drill
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.util.waiting import within

_ADMIN_COMMANDS = {
    "restart": events.RestartAsked(),
    "pause": events.PauseAsked(),
    "resume": events.ResumeAsked(),
    "reset": events.ResetAsked(),
    "cancel reload": CancelReloadAsked(),
    "lift refusals": events.LiftRefusalsAsked(),
    "crash drill": events.DrillAsked(Drill.CRASH),
    "hang drill": events.DrillAsked(Drill.HANG),
}
_STEP_COMMANDS = {"pin": events.PinAsked, "unpin": events.UnpinAsked}
_VICTIMS = {"kill engine": [False], "kill standby": [True], "kill both": [False, True]}
_LONGEST_RUN = 48 * HOUR
_QUIET_FOR = 160
"""No fault of a scenario takes longer to come."""


@dataclass
class Answer:
    """What a client has received for one attempt."""

    tokens: list[int] = field(default_factory=list)
    models: set[str] = field(default_factory=set)
    error: RefusalError | None = None
    has_left: bool = False
    times_sent: int = 0


class World:
    def __init__(self, scenario):
        self.scenario = scenario
        self.rng = random.Random(scenario.seed)
        self.invariants = Invariants(scenario)
        self.timeline = []
        self.history, self.history_is_for = History(), COMMAND
        """What is stored on disk, and the command that it belongs to."""
        self.spent_faults = set()
        self.engines = []
        self.supervisor = self.replicas = None
        self.first_start_ended = asyncio.Event()
        self.error = None
        self._loop = FakeClockLoop()
        self._tasks = {}

    def run(self):
        """Play the scenario to its end or to the first error, which is then in `error`."""
        self._loop.set_exception_handler(lambda _, context: self._stop(context["exception"]))
        self._loop.call_at(_LONGEST_RUN, self._stop, EndlessRunError())
        self.start(self._play()).add_done_callback(lambda _: self._loop.stop())
        try:
            self._loop.run_forever()
        except EndlessRunError as error:
            self.error = error
        if isinstance(self.error, EndlessRunError):
            self.error = ViolationError("the run does not end")
        self._loop.discard_tasks()
        return self

    def start(self, work):
        task = self._loop.create_task(work)
        self._tasks[task] = None
        task.add_done_callback(self._end_task)
        return task

    def note(self, text):
        self.timeline.append((now(), text))

    def launch_engine(self, argv, from_spare, slot):
        self.invariants.engine_launched(argv, slot, self.engines)
        self.engines.append(Engine(self, argv, from_spare, slot))
        return self.engines[-1]

    def end_engine(self, engine):
        self.invariants.engine_ended(engine)
        engine.end()

    def _end_task(self, task):
        del self._tasks[task]
        if not task.cancelled() and task.exception():
            self._stop(task.exception())

    def _stop(self, error):
        self.error = self.error or error
        self._loop.stop()

    async def _play(self):
        self.replicas = Replicas(self)
        self._start_supervisor()
        await self.first_start_ended.wait()
        await asyncio.sleep(self.scenario.quiet_for)
        for period in self.scenario.slow_periods:
            self._loop.call_later(period.begins_at, self._slow_down, period)
        clients = [self.start(self._be_client(client)) for client in self.scenario.clients]
        await asyncio.wait([self.start(self._operate()), *clients])
        await self._until_settled()
        self.invariants.settled(self.supervisor)
        if self.invariants.is_cured:
            await self._restart_after_the_cure()
        await self._stop_supervisor("stop")

    async def _restart_after_the_cure(self):
        await asyncio.sleep(self.scenario.settings.stable_after)
        self.invariants.cure_has_lasted(self.supervisor.instance)
        self.note("operator: restart")
        engine = self.supervisor.engine
        self.invariants.operator_asked_to_end(self.engines)
        self.supervisor.post(events.RestartAsked())
        await engine.exited.wait()
        await self._until_settled()
        if self.supervisor.service.has_standby:
            await asyncio.sleep(self.scenario.settings.stable_after)
        self.invariants.restarted_after_the_cure(self.supervisor)

    async def _until_settled(self):
        """Wait until the supervisor has given up, or the engine has served for a while."""
        while self.supervisor.instance.substate is not SubState.FAILED:
            service, engine = self.supervisor.service, self.supervisor.engine
            is_steady = service.active is service.primary and engine.works
            if is_steady and now() - service.active_since > _QUIET_FOR:
                return
            await asyncio.sleep(_QUIET_FOR / 4)

    def _slow_down(self, period):
        engine = self.supervisor.engine or self.engines[-1]
        self.note(f"engine: {period.condition.name.lower()} for {period.seconds:.0f}s")
        engine.enter(period.condition)
        self._loop.call_later(period.seconds, engine.enter, None)

    def _start_supervisor(self):
        self.invariants.supervisor_started(self.history_is_for)
        self.supervisor = Supervisor(self)

    async def _stop_supervisor(self, how):
        supervisor = self.supervisor
        if supervisor.exited.is_set():
            return None
        self.invariants.operator_asked_to_end(self.engines)
        if how == "kill":
            return supervisor.end()
        supervisor.post(events.StopAsked("SIGTERM"))
        if how == "stop twice":
            await asyncio.sleep(self.rng.uniform(0, 2))
            supervisor.post(events.StopAsked("SIGTERM"))
        await within(self.scenario.settings.drain_timeout + 10, supervisor.exited.wait())
        return self.invariants.stop_is_over(supervisor)

    async def _operate(self):
        began = now()
        for act in self.scenario.acts:
            await asyncio.sleep(began + act.at - now())
            self.note(f"operator: {act.name} {act.step or ''}")
            if act.name in _STEP_COMMANDS:
                if self.supervisor.post(_STEP_COMMANDS[act.name](act.step)):
                    self.invariants.pin_changed(act.step, is_pinned=act.name == "pin")
            elif act.name in RELOADS:
                self.supervisor.reload(RELOADS[act.name])
            elif act.name in _VICTIMS:
                self._kill_engines(_VICTIMS[act.name])
            elif act.name not in _ADMIN_COMMANDS:
                await self._stop_supervisor(act.name)
                await asyncio.sleep(1)
                self._start_supervisor()
                await asyncio.sleep(0.1)
            elif self.supervisor.post(_ADMIN_COMMANDS[act.name]) and act.name == "restart":
                self.invariants.operator_asked_to_end(self.engines)

    def _kill_engines(self, victims):
        for is_standby in victims:
            if engine := self.supervisor.slots[
                self.supervisor.service.current_slot ^ is_standby
            ].engine:
                engine.fail(Fault(FaultKind.ENGINE_CRASH, When.TIME, now()))

    async def _be_client(self, client):
        await asyncio.sleep(client.arrives_at)
        for _ in range(1 + client.retries):
            answer = await self._attempt(client)
            self.invariants.attempt_ended(client.request, answer)
            if not (answer.error or answer.has_left):
                return self.note(f"{client.request.prompt}: has its whole answer")
            if answer.has_left:
                self.note(f"{client.request.prompt}: leaves")
            elif answer.error.status == 422 or answer.times_sent:
                self.note(f"{client.request.prompt}: {answer.error.status} {answer.error.message}")
            is_final = answer.error and answer.error.status == 422
            if is_final or (self.scenario.is_simple and self.supervisor.exited.is_set()):
                break
            await asyncio.sleep(client.retry_after)
        return None

    async def _attempt(self, client):
        answer, supervisor = Answer(), self.supervisor
        if supervisor.exited.is_set():
            return Answer(error=_broken_connection())
        exchange = supervisor.proxy.exchange if supervisor.proxy else self._exchange_directly
        sending = self.start(_noting_errors(partial(exchange, client.request), answer))
        ends = [sending, self.start(supervisor.exited.wait())]
        done, _ = await asyncio.wait(
            ends, timeout=client.timeout, return_when=asyncio.FIRST_COMPLETED
        )
        for task in ends:
            task.cancel()
        if done and sending not in done:
            answer.error = _broken_connection()
        answer.has_left = not done
        return answer

    async def _exchange_directly(self, request, answer):
        engine = self.engines[-1]
        answer.times_sent = int(engine.ready_at is not None and not engine.exited.is_set())
        if not await engine.complete(request, 0, answer.tokens.extend):
            raise _broken_connection()


async def _noting_errors(exchange, answer):
    try:
        await exchange(answer)
    except RefusalError as error:
        answer.error = error


def _broken_connection():
    return RefusalError("The connection broke.", "broken_connection", status=0)
