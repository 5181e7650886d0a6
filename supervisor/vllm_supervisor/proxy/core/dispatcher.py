"""Decides whether each request goes to the engine or to a replica, is held, or is refused.

The dispatcher does no I/O and reads no clock. Its caller reports what happens, with the time, and
carries out the actions that it emits.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field

from vllm_supervisor.core.routing import Routing
from vllm_supervisor.core.service.events import TrafficSeen
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Reason, RequestOutcome
from vllm_supervisor.model.records import PoisonRequest, Transition
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.proxy.core.actions import Emit, SetTimer
from vllm_supervisor.proxy.core.admission import AdmissionQueue
from vllm_supervisor.proxy.core.engine_traffic import EngineTraffic
from vllm_supervisor.proxy.core.errors import RefusalError, cannot_continue, lost_state, other_model
from vllm_supervisor.proxy.core.mover import Mover
from vllm_supervisor.proxy.core.poison import PoisonDetector
from vllm_supervisor.proxy.core.refusals import Refusal
from vllm_supervisor.proxy.core.requests import PendingRequest, Replica
from vllm_supervisor.proxy.core.suspects import Suspects

MOST_INTERRUPTIONS = 8


@dataclass(frozen=True)
class Traffic:
    """A snapshot of what the proxy has seen, for the reports. It is empty without a proxy."""

    outcomes: Counter[RequestOutcome] = field(default_factory=Counter)
    carried_over: Counter[RequestOutcome] = field(default_factory=Counter)
    """The requests that will count as replayed or resumed once a new engine has taken them up."""
    held: int = 0
    refusals: tuple[Refusal, ...] = ()


class Dispatcher:
    def __init__(self, settings: Settings, routing: Routing, emit: Emit) -> None:
        self.queue = queue = AdmissionQueue(settings.max_held, emit)
        self.outcomes: Counter[RequestOutcome] = Counter()
        self.has_restarted = False
        self.engines = (EngineTraffic(0, queue), EngineTraffic(1, queue))
        """One for each slot."""
        self._suspect: PoisonRequest | None = None
        self.mover = Mover(queue, routing, settings.hang_timeout, emit)
        suspects = Suspects(hang_precision=min(settings.probe_interval, settings.hang_timeout))
        self._detector = PoisonDetector(queue, suspects, settings.hold_timeout, emit)
        self._hold_timeout = settings.hold_timeout
        self._routing = routing
        self._emit = emit
        self._version: str | None = None
        self._carried_over: Counter[RequestOutcome] = Counter()
        self._arrivals = itertools.count()
        self._timer_at = math.inf

    def configure(self, settings: Settings) -> None:
        """Take the settings of a reload. A request that is held keeps its deadline."""
        self.queue.most_held = settings.max_held
        self.mover.hang_timeout = settings.hang_timeout
        self._hold_timeout = self._detector.longest_isolation = settings.hold_timeout

    @property
    def is_open(self) -> bool:
        """True while there is an endpoint."""
        return self.queue.is_open

    @property
    def is_cordoned(self) -> bool:
        return self._routing.is_cordoned

    @property
    def holds_requests(self) -> bool:
        """True unless a request that has no engine would be rejected."""
        return self._routing.rejection is None

    @property
    def takes_forwarded_requests(self) -> bool:
        return self.is_open and not (self._routing.is_stalled or self.queue.is_reserved)

    @property
    def has_forwarded_requests(self) -> bool:
        return any(request.replica for request in self.queue.in_flight)

    @property
    def is_taking_up_requests(self) -> bool:
        """True while an interrupted request waits for its first token from another engine."""
        return any(request.carried_over for request in self.queue.in_flight)

    def seen(self) -> TrafficSeen:
        busy = frozenset(slot for slot, engine in enumerate(self.engines) if not engine.is_idle)
        return TrafficSeen(any(r.was_interrupted for r in self.queue.open_requests()), busy)

    def suspect_of(self, launch: int) -> PoisonRequest | None:
        """Return the request that ran alone when this launch failed, if one did."""
        return self._suspect if self._suspect and self._suspect.launches[-1] == launch else None

    def traffic(self, now: float) -> Traffic:
        refusals = tuple(self._detector.refusals.in_force(now))
        outcomes = self.outcomes + Counter({RequestOutcome.FORWARDED: self.mover.forwarded})
        return Traffic(outcomes, +self._carried_over, len(self.queue.held), refusals)

    def follow(self, routing: Routing, transition: Transition) -> None:
        """Take the routing that a transition has led to."""
        model_before = self._routing.model
        self._routing, endpoint, now = routing, routing.endpoint, transition.at
        if routing.model != model_before:
            self._change_model(is_first=not model_before)
        self.mover.follow(routing, transition)
        try:
            self._tell_detector(transition)
        finally:  # Requests must move even if the search for a poison request has a bug.
            if self.queue.endpoint is not endpoint:
                self._close(now)
            if endpoint and not self.is_open:
                self.queue.open(endpoint, {}, now)
            if routing.rejection:
                self.mover.move(now)
                self.queue.refuse(self.queue.held, self.unavailable())
            self._set_timer(now)

    def enter(self, request: PendingRequest, now: float) -> bool:
        """Return True if the request may go at once. If not, it is held until a Wake."""
        queue = self.queue
        self._check(request, now)
        if request.number is None:
            request.number = next(self._arrivals)
        if self.mover.forward(request, now):
            return True
        self._detector.note_arrival(request)
        self._note_change(now)
        if queue.may_go_at_once(request, now):
            queue.admit(request, now)
            return True
        if request.is_new:
            if not queue.has_room_for(request):
                why = "The engine is restarting, and too many requests are waiting."
                raise self.unavailable(why)
            self.outcomes[RequestOutcome.HELD] += 1
        request.held_until = now + self._hold_timeout
        queue.hold(request, now)
        self._set_timer(now if self.is_open else request.held_until)
        return False

    def leave(self, request: PendingRequest, is_answered: bool, now: float) -> None:
        """Call this once after each `enter`, however the request's turn has ended."""
        try:
            if is_answered:
                self.mover.note_answer(request)
            self._detector.note_end(request, is_answered, now)
        finally:
            self.queue.remove(request)
            self._note_change(now)

    def retry(self, request: PendingRequest, now: float) -> None:
        """Let a request that lost its engine enter again, or raise the error for its client."""
        self.note_carried_over(request)  # Its last interruption ended on reaching an engine.
        self._check(request, now)
        if request.info.needs_state:
            raise lost_state()
        if request.has_shown and not request.can_move:
            raise cannot_continue(request.why_not_resumable)
        if not request.can_move:
            why = "The engine was restarted, and this request may have had effects."
            raise self.unavailable(why)
        request.interruptions += not request.is_recalled
        if request.interruptions > MOST_INTERRUPTIONS:
            raise self.unavailable("The engine has failed too often during this request.")
        outcome = RequestOutcome.RESUMED if request.has_shown else RequestOutcome.REPLAYED
        request.carried_over = outcome
        self._carried_over[outcome] += 1

    def note_carried_over(self, request: PendingRequest) -> None:
        """If the request was being replayed or resumed, that has worked."""
        if request.carried_over:
            self.outcomes[request.carried_over] += 1
        self.forget(request)

    def note_refusal(self, request: PendingRequest | None = None) -> None:
        """A client gets an error. A request that the proxy has not read is given as None."""
        if request and request.is_from_replica:  # The sender goes on with it, and counts it.
            return
        was_admitted = request is not None and not request.is_new
        if request:
            self.forget(request)
        self.outcomes[RequestOutcome.FAILED if was_admitted else RequestOutcome.REFUSED] += 1

    def forget(self, request: PendingRequest) -> None:
        """The request no longer waits to be counted, as when its client has left."""
        if request.carried_over:
            self._carried_over[request.carried_over] -= 1
        request.carried_over = None

    def note_tokens(self, request: PendingRequest, tokens: int, now: float) -> None:
        """The answer to this request now has this many tokens."""
        request.tokens = tokens
        if request.endpoint:
            self.engines[request.endpoint.slot].note_tokens(request, now)
        self._detector.note_tokens(request, now)
        self._note_change(now)

    def note_delivery(self, request: PendingRequest, now: float) -> None:
        """A client has received an answer that is not a stream."""
        if request.endpoint:
            self.engines[request.endpoint.slot].delivered_at = now

    def note_error(self, request: PendingRequest, now: float) -> None:
        """The request has met an error that may mean that the engine is dead."""
        if request.endpoint:
            self.engines[request.endpoint.slot].error_at = now
        if request.run:
            request.run.broke_at = now

    def note_replicas(self, ready: tuple[Replica, ...], now: float) -> None:
        self.mover.note_replicas(ready, now)
        self._set_timer(now)

    def note_passing(self, slot: int, change: int, reaches_model: bool, now: float) -> None:
        """A request that is passed through unread has begun (+1) or ended (-1)."""
        self.queue.passing[slot] += change
        self.queue.passing_to_model[slot] += change * reaches_model
        self._note_change(now)

    def note_work(self) -> None:
        """The engine has answered a probe or has made progress."""
        self._detector.signs_of_work += 1

    def note_control(self, generation: int, has_completed: bool, now: float) -> None:
        if self.queue.endpoint and generation == self.queue.endpoint.generation:
            self._detector.control_completed = has_completed
            self._note_change(now)

    def advance(self, now: float) -> None:
        """Do what is due. Call this at the time of the latest SetTimer."""
        self._timer_at = math.inf
        try:
            self.mover.move(now)
            self._set_timer(self._detector.advance(now))
        finally:
            self._set_timer(self.queue.release(now) if self.is_open else self._expire(now))

    def unavailable(self, why: str | None = None) -> RefusalError:
        kind = self._routing.last_kind
        why = why or self._routing.rejection or "The engine is restarting."
        if kind is FaultKind.NONE:
            return RefusalError(why, "engine_unavailable")
        return RefusalError(f"{why} Its last fault was {kind}.", str(kind))

    def _check(self, request: PendingRequest, now: float) -> None:
        if request.has_shown and request.model != self._routing.model:
            raise other_model()
        request.model = self._routing.model
        self._detector.check(request, now)
        if request.is_from_replica and not self.takes_forwarded_requests:
            raise self.unavailable()
        if self._routing.rejection and not self.mover.can_forward(request):
            raise self.unavailable()

    def _change_model(self, is_first: bool) -> None:
        """Before our first engine serves, a request can only be on a replica with its model."""
        queue = self.queue
        if not is_first:
            queue.refuse([request for request in queue.held if request.has_shown], other_model())
        for request in queue.open_requests() if is_first else queue.held:
            request.model = self._routing.model

    def _close(self, now: float) -> None:
        if not self.is_open:
            return
        self.queue.close()
        self.has_restarted = True
        for request in self.queue.held:
            request.held_until = now + self._hold_timeout
        if forwarded := [request for request in self.queue.held if request.is_from_replica]:
            self.queue.refuse(forwarded, self.unavailable())

    def _tell_detector(self, transition: Transition) -> None:
        detector, endpoint, now = self._detector, self._routing.endpoint, transition.at
        if transition.reason in {Reason.RESET, Reason.REFUSALS_LIFTED, Reason.RELOADED}:
            detector.refusals.lift()
        if transition.poison_request:
            detector.refuse(transition.poison_request, now)
        if self.is_open and self.queue.endpoint is not endpoint:
            suspect = detector.end_launch(None if transition.drill else transition, now)
            if suspect or self.suspect_of(transition.launch):
                self._suspect = suspect
            self._close(now)
        if endpoint and not self.is_open:
            if self._version not in {None, endpoint.version}:
                detector.refusals.lift()
            self._version = endpoint.version
            detector.begin_launch(endpoint, now)

    def _expire(self, now: float) -> float:
        """Refuse the requests that were held for too long. Return when the next one will be."""
        if overdue := [request for request in self.queue.held if request.held_until <= now]:
            self.queue.refuse(overdue, self.unavailable("The engine did not come back in time."))
        return min((request.held_until for request in self.queue.held), default=math.inf)

    def _note_change(self, now: float) -> None:
        """An isolation may be waiting for what has just changed."""
        if self._detector.is_isolating:
            self._set_timer(now)

    def _set_timer(self, at: float) -> None:
        if at < self._timer_at:
            self._timer_at = at
            self._emit(SetTimer(at))
