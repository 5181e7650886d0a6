"""The I/O around the real dispatcher. It stands in for `proxy/context.py` and `exchange.py`."""

import asyncio

from tests.simulation.clock import now
from tests.simulation.scenario import Request
from vllm_supervisor.core.machine.events import CureConfirmed
from vllm_supervisor.core.routing import Routing, route
from vllm_supervisor.proxy.core import actions
from vllm_supervisor.proxy.core.dispatcher import Dispatcher
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.requests import PendingRequest, RequestInfo
from vllm_supervisor.util.waiting import until, within

CONTROL = "the control request"
_CONFIRMATION_TIMEOUT = 5
_PROBE_TAKES = 0.05


class Proxy:
    def __init__(self, world, supervisor):
        self._world = world
        self._supervisor = supervisor
        self._routing = Routing.first(supervisor.service)
        self.dispatcher = Dispatcher(world.scenario.settings, self._routing, self._perform)
        self._loop = asyncio.get_running_loop()
        self._closed = asyncio.Event()
        self._opened_at = self._closed_at = now()
        self._wakeups = {}
        self.errors = 0
        self._timer = self._control = None
        self._replicas = world.replicas

    def follow(self, service, transition):
        before, self._routing = self._routing, route(self._routing, service, transition)
        if self._routing.model != before.model:
            self._replicas.report_to(self.dispatcher)
        self.dispatcher.follow(self._routing, transition)
        if self._routing.endpoint is before.endpoint:
            return
        if before.endpoint:
            self._closed_at = now()
            self._closed.set()
            if self._control:
                self._control.cancel()
        if self._routing.endpoint:
            self._opened_at, self._closed = now(), asyncio.Event()

    async def drain(self, slot, timeout):
        await until(lambda: self.dispatcher.engines[slot].is_idle, timeout)
        self._supervisor.slots[slot].engine.cut_requests()

    async def exchange(self, request, answer):
        """Add the tokens to `answer`, through any number of restarts, or raise a RefusalError."""
        name = request.prompt
        info = RequestInfo(name, name, not request.has_effects, request.needs_state)
        pending = PendingRequest(info, has_key=True)
        try:
            while not await self._take_a_turn(request, pending, answer):
                pending.tokens = len(answer.tokens)
                self.dispatcher.retry(pending, now())
            self.dispatcher.note_carried_over(pending)
        except RefusalError:
            self.errors += 1
            self.dispatcher.note_refusal(pending)
            raise
        finally:
            self.dispatcher.forget(pending)

    async def _take_a_turn(self, request, pending, answer):
        is_answered = False
        try:
            if not self.dispatcher.enter(pending, now()):
                await self._wait(pending)
            is_answered = await self._send(request, pending, answer)
            return is_answered
        finally:
            self._wakeups.pop(pending, None)
            self.dispatcher.leave(pending, is_answered, now())

    async def _wait(self, pending):
        invariants, began = self._world.invariants, now()
        if pending.is_new:
            invariants.request_held(sum(r.is_new for r in self.dispatcher.queue.held))
        self._wakeups[pending] = asyncio.Event()
        await self._wakeups[pending].wait()
        outage_ended = now() if self._closed.is_set() else self._opened_at
        invariants.hold_ended(outage_ended - max(began, self._closed_at))
        if pending.refusal:
            raise pending.refusal

    async def _send(self, request, pending, answer):
        dispatcher = self.dispatcher
        can_resume = request.is_resumable and not request.has_effects

        held_from, held = request.tokens if request.held_from is None else request.held_from, []

        def relay(tokens):
            if request.is_stream:
                answer.tokens.extend(token for token in tokens if token < held_from)
                held.extend(token for token in tokens if token >= held_from)
                answer.models |= {engine.model for token in tokens if token < held_from}
                pending.has_shown = bool(answer.tokens)
                pending.why_not_resumable = None if can_resume else "it is not resumable"
                dispatcher.note_tokens(pending, len(answer.tokens) + len(held), now())
                pending.waiting_since = now()

        if dispatcher.queue.has_lost(pending):
            return False
        if pending.replica:
            self._world.invariants.request_forwarded(self._routing, self._opened_at)
        closed, engine = self._closed, self._engine_of(pending)
        if pending.replica and (engine.ready_at is None or engine.exited.is_set()):
            dispatcher.mover.note_replica_failure(pending, was_taken=False)
            return False
        answer.times_sent += 1
        first_token = len(answer.tokens) if can_resume else 0
        if await engine.complete(request, first_token, relay, pending):
            answer.tokens.extend(held)
            answer.models |= {engine.model for _ in held}
            if not request.is_stream:
                answer.tokens.extend(range(request.tokens))
                dispatcher.note_delivery(pending, now())
            return True
        if pending.replica:
            dispatcher.mover.note_replica_failure(pending, was_taken=True)
            return False
        dispatcher.note_error(pending, now())
        if not dispatcher.queue.has_lost(pending):
            await within(_CONFIRMATION_TIMEOUT, closed.wait())
        if not dispatcher.queue.has_lost(pending):
            raise RefusalError("The engine dropped the connection.", "connection_dropped", 502)
        return False

    def _engine_of(self, pending):
        if pending.replica:
            return self._replicas.engines[pending.replica.name]
        return self._supervisor.slots[pending.endpoint.slot].engine

    def _perform(self, action):
        match action:
            case actions.Wake(request):
                self._wakeups[request].set()
            case actions.SetTimer(at):
                if self._timer:
                    self._timer.cancel()
                self._timer = self._loop.call_at(at, lambda: self.dispatcher.advance(now()))
            case actions.CutRequests(requests):
                self._world.note(f"proxy: takes {len(requests)} requests off their engine")
                own = (slot.engine for slot in self._supervisor.slots if slot.engine)
                for engine in (*own, *self._replicas.engines.values()):
                    engine.cut_requests(requests)
            case actions.CheckReplicas() if self._replicas.engines:
                self._loop.call_later(_PROBE_TAKES, self._replicas.report_to, self.dispatcher)
            case actions.Probe():
                self._loop.call_later(_PROBE_TAKES, self._end_probe, self._supervisor.engine)
            case actions.SendControl():
                self._control = self._world.start(self._send_control(action))
            case actions.ConfirmCure(launch):
                self._loop.call_soon(self._supervisor.post, CureConfirmed(launch))

    def _end_probe(self, engine):
        if engine.works:
            self.dispatcher.note_work()

    async def _send_control(self, control):
        self._world.note(f"proxy: sends a control request of {control.tokens} tokens")
        request = Request(CONTROL, control.tokens)
        has_completed = await self._supervisor.engine.complete(request, 0, lambda _: None)
        self.dispatcher.note_control(control.generation, has_completed, now())
