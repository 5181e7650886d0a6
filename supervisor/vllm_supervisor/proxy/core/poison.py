"""Follows the requests through faults, and isolates a suspect: it runs alone on the engine.

`suspects` decides which request is isolated, and for how long. The state machine decides whether a
fault during an isolation leads to a refusal, because only it knows whether a step is left to try.

An isolation takes several waits, so it is written as a generator. Each `yield` gives the latest
time at which it wants to go on, and `advance` resumes it then, or whenever something has changed.
"""

import math
from collections.abc import Callable, Generator
from typing import TypeVar

from vllm_supervisor.core.routing import Endpoint
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import PoisonRequest, Transition
from vllm_supervisor.proxy.core.actions import ConfirmCure, Emit, Probe, SendControl
from vllm_supervisor.proxy.core.admission import AdmissionQueue
from vllm_supervisor.proxy.core.errors import crashes_engine
from vllm_supervisor.proxy.core.refusals import Refusals
from vllm_supervisor.proxy.core.requests import PendingRequest
from vllm_supervisor.proxy.core.suspects import Isolation, Suspects

T = TypeVar("T")
Waits = Generator[float, None, T]

_WAIT_FOR_OTHERS = 20.0
_WAIT_FOR_A_RETRY = 10.0
_FEWEST_CONTROL_TOKENS, _MOST_CONTROL_TOKENS = 64, 512
_ASK_EVERY = 0.25


class PoisonDetector:
    def __init__(
        self, queue: AdmissionQueue, suspects: Suspects, longest_isolation: float, emit: Emit
    ) -> None:
        self.refusals = Refusals()
        self.signs_of_work = 0
        self.control_completed: bool | None = None
        """The result of the latest control request. It is None while that is in flight."""
        self._queue = queue
        self._suspects = suspects
        self.longest_isolation = longest_isolation
        self._emit = emit
        self._now = 0.0
        self._launch = 0
        self._planned: Isolation | None = None
        """A launch has at most one isolation, so that nobody waits behind a series of them."""
        self._isolating: Waits[None] | None = None
        self._alone: PendingRequest | None = None
        """The isolated request, if a fault now could lead to its refusal."""
        self._unfinished_control: str | None = None
        """The suspect whose control request the engine did not survive."""

    @property
    def is_isolating(self) -> bool:
        return self._isolating is not None

    def begin_launch(self, endpoint: Endpoint, now: float) -> None:
        """Open the queue for a new endpoint, with the suspects in their order."""
        plan = self._suspects.begin_launch(
            endpoint.changes, endpoint.is_safest, now, is_urgent=endpoint.has_taken_over
        )
        self._launch, self._planned = endpoint.launch, plan.isolation
        if not endpoint.is_safest:
            self._unfinished_control = None
        self._queue.open(endpoint, plan.delays, now)
        if plan.isolation and self._queue.held_with(plan.isolation.fingerprint):
            self._begin_isolation(plan.isolation)

    def end_launch(self, fault: Transition | None, now: float) -> PoisonRequest | None:
        """Call this before the queue closes. Return the request that ran alone at the fault."""
        runs, alone, self._planned = self._queue.runs, self._alone, None
        self._end_isolation(now)
        if not (fault and fault.symptom):
            self._unfinished_control = None
            return None
        failed_at = fault.at - fault.symptom.unnoticed_for
        is_hang = fault.symptom.reason is Reason.HUNG
        self._suspects.record_fault(runs, fault.launch, failed_at, is_hang)
        if alone is None or not (fingerprint := alone.info.fingerprint):
            return None
        launches = self._suspects.launches_of(fingerprint)
        if fault.launch not in launches or any(run.fingerprint != fingerprint for run in runs):
            return None
        is_one_of_many = self.refusals.one_more_is_a_pattern(now)
        return PoisonRequest(fingerprint, alone.info.shape, launches, is_one_of_many)

    def refuse(self, poison: PoisonRequest, now: float) -> None:
        self.refusals.add(poison, now)
        self._suspects.clear(poison.fingerprint)
        self._queue.refuse(self._queue.held_with(poison.fingerprint), crashes_engine())

    def check(self, request: PendingRequest, now: float) -> None:
        if self.refusals.refuses(request.info.fingerprint, now):
            raise crashes_engine()

    def note_arrival(self, request: PendingRequest) -> None:
        """The first suspect may come back only after the launch, when its client retries."""
        if (planned := self._planned) and planned.fingerprint == request.info.fingerprint:
            self._begin_isolation(planned)

    def note_tokens(self, request: PendingRequest, now: float) -> None:
        if request.run:
            self._suspects.record_token(request.run, request.tokens, now)

    def note_end(self, request: PendingRequest, is_answered: bool, now: float) -> None:
        """A request leaves an engine that still serves: answered, failed, or without its client."""
        if request.run is None or self._queue.has_lost(request):
            return
        record = self._suspects.record_answer if is_answered else self._suspects.record_departure
        record(request.run, now)
        others = (r.info.fingerprint for r in self._queue.open_requests() if r is not request)
        if self._suspects.confirm_cure(still_open=others):
            self._emit(ConfirmCure(self._launch))

    def advance(self, now: float) -> float:
        """Go on with the isolation, if there is one. Return when to do so again."""
        if self._isolating is None:
            return math.inf
        self._now, again = now, None
        try:
            again = next(self._isolating, None)
        finally:
            if again is None:  # Even after an error, the other requests must not stay held.
                self._end_isolation(now)
        return math.inf if again is None else again

    def _begin_isolation(self, isolation: Isolation) -> None:
        self._planned = None
        if isolation.may_interrupt or self._queue.is_engine_empty:
            self._queue.is_reserved = True
            self._isolating = self._isolate(isolation)

    def _end_isolation(self, now: float) -> None:
        if self._isolating is not None:
            self._isolating = self._alone = None
            self._queue.end_reservation(now)

    def _isolate(self, isolation: Isolation) -> Waits[None]:
        queue, fingerprint = self._queue, isolation.fingerprint
        if not (yield from self._empty_the_engine()):
            return
        may_refuse = isolation.is_decisive and (yield from self._others_complete(isolation))
        yield from self._until(lambda: queue.held_with(fingerprint), _WAIT_FOR_A_RETRY)
        deadline = self._now + min(isolation.seconds, self.longest_isolation)
        # If its client gives up before the fault can come, the client's retry takes its place.
        while self._now < deadline and not self._is_cleared(fingerprint):
            if not (copies := queue.held_with(fingerprint)):
                return
            self._alone = copies[0] if may_refuse else None
            yield from self._run_alone(copies[0], fingerprint, deadline)

    def _run_alone(self, suspect: PendingRequest, fingerprint: str, deadline: float) -> Waits[None]:
        self._queue.admit_early(suspect, self._now)
        yield from self._until(lambda: suspect not in self._queue.in_flight, deadline - self._now)
        yield from self._until_engine_works(unless=lambda: self._is_cleared(fingerprint))

    def _empty_the_engine(self) -> Waits[bool]:
        """Take the other requests off the engine, as soon as that loses none of their answers."""
        queue = self._queue

        def can_be_emptied() -> bool:
            return not queue.has_unread_requests and all(r.can_move for r in queue.on_endpoint)

        if queue.is_engine_empty:
            return True
        if not (yield from self._until(can_be_emptied, _WAIT_FOR_OTHERS)):
            return False
        queue.cut(queue.on_endpoint, is_recall=True)
        return True

    def _others_complete(self, isolation: Isolation) -> Waits[bool]:
        """Send control requests, unless a client's request has completed on these settings.

        They last as long as the isolation will. If the engine is near the uptime of its last fault,
        they are sent in any case, until that uptime has passed. So a fault that any request would
        meet, or that comes at a certain time after the launch, is not held against the suspect.
        """
        suspects, fingerprint = self._suspects, isolation.fingerprint
        seconds = min(isolation.seconds, self.longest_isolation)
        has_completed = suspects.others_complete(fingerprint)
        deadline = self._now + (0 if has_completed else min(1.5 * isolation.age, seconds))

        def is_enough() -> bool:
            is_risky = suspects.timed_fault_may_come(self._now, seconds + _WAIT_FOR_A_RETRY)
            return has_completed and self._now >= deadline and not is_risky

        if is_enough():
            return True
        if self._unfinished_control == fingerprint and not has_completed:
            return False
        self._unfinished_control = fingerprint
        tokens = max(_FEWEST_CONTROL_TOKENS, isolation.tokens + 16)
        while (yield from self._control_completes(min(tokens, _MOST_CONTROL_TOKENS))):
            tokens, has_completed = 2 * tokens, True
            if is_enough():
                break
            yield from self._until(lambda: False, _ASK_EVERY)
        else:
            yield from self._until_engine_works()
        self._unfinished_control = None
        return has_completed

    def _control_completes(self, tokens: int) -> Waits[bool]:
        assert self._queue.endpoint is not None
        self.control_completed = None
        self._emit(SendControl(self._queue.endpoint.generation, tokens))
        yield from self._until(lambda: self.control_completed is not None, math.inf)
        return bool(self.control_completed)

    def _until_engine_works(self, unless: Callable[[], bool] = lambda: False) -> Waits[None]:
        """A hang takes a hang-timeout to prove, and even a crash takes a moment to be known."""
        before = self.signs_of_work
        while not unless():
            self._emit(Probe())
            yield from self._until(unless, _ASK_EVERY)
            if self.signs_of_work != before:
                return

    def _until(self, condition: Callable[[], object], timeout: float) -> Waits[bool]:
        deadline = self._now + timeout
        while not condition():
            if self._now >= deadline:
                return False
            yield deadline
        return True

    def _is_cleared(self, fingerprint: str) -> bool:
        return not self._suspects.launches_of(fingerprint)
