"""Moves requests away from an engine that has failed or stalled, as soon as they have a place."""

from collections.abc import Collection

from vllm_supervisor.core.routing import Routing
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Transition
from vllm_supervisor.proxy.core.actions import CheckReplicas, Emit, Wake
from vllm_supervisor.proxy.core.admission import AdmissionQueue
from vllm_supervisor.proxy.core.failover import Failover
from vllm_supervisor.proxy.core.requests import PendingRequest, Replica

_SIGNS_OF_WORK = {Reason.STALL_ENDED, Reason.READY, Reason.STANDBY_READY}


class Mover:
    def __init__(
        self, queue: AdmissionQueue, routing: Routing, hang_timeout: float, emit: Emit
    ) -> None:
        self.forwarded = 0
        """The number of requests that have been sent to a replica."""
        self._queue = queue
        self._routing = routing
        self.hang_timeout = hang_timeout
        self._emit = emit
        self._failover = Failover()
        self._failed_launch = 0
        """The latest launch that has failed or stalled while it was the endpoint."""

    def follow(self, routing: Routing, transition: Transition) -> None:
        """Call this before the queue takes the new routing."""
        self._strand_newcomers()
        self._routing = routing
        if transition.symptom or transition.reason is Reason.STALLED:
            self._strand(transition)
        elif transition.reason in _SIGNS_OF_WORK:
            for request in self._requests_on(transition.launch):
                request.is_stranded = False
        is_hardware = transition.new_fault and transition.new_fault.kind is FaultKind.HARDWARE_FAULT
        if is_hardware and transition.launch == self._failed_launch:
            self._failover.clear_newest_suspects()

    @property
    def avoided_replicas(self) -> Collection[str]:
        return self._failover.avoided_until

    def can_forward(self, request: PendingRequest) -> bool:
        return self._needs_replicas and self._failover.can_leave(request)

    def forward(self, request: PendingRequest, now: float) -> bool:
        """Send the request to a replica if it should go to one, and say whether it has."""
        if not (self._needs_replicas and (replica := self._failover.choose(request))):
            return False
        self.forwarded += request.forwardings == 0
        self._queue.forward(request, replica, now)
        return True

    def move(self, now: float) -> None:
        """Move every request that has a better place now."""
        self._forward_held(now)
        self._strand_newcomers()
        self._cut_stranded()

    def note_answer(self, request: PendingRequest) -> None:
        self._failover.note_answer(request)

    def note_replicas(self, ready: tuple[Replica, ...], now: float) -> None:
        """This comes regularly. A bare engine that hangs stays ready, so its requests are timed."""
        silent = [
            request
            for request in self._queue.in_flight
            if request.replica and request.replica.is_bare and request.can_move
            if now - request.waiting_since > self.hang_timeout
            if request.has_shown or self._has_engine  # One that has not begun may only be slow.
        ]
        self._failover.note_ready(ready, silent, now, avoid_for=self.hang_timeout)
        self._queue.cut(silent, is_recall=False)

    def note_replica_failure(self, request: PendingRequest, was_taken: bool) -> None:
        """`was_taken` is False if the replica cannot have begun to work on the request."""
        self._failover.note_failure(request, was_taken)
        request.is_recalled = not was_taken
        self._emit(CheckReplicas())

    @property
    def _has_engine(self) -> bool:
        return self._routing.endpoint is not None and not self._routing.is_stalled

    @property
    def _needs_replicas(self) -> bool:
        return not (self._has_engine or self._routing.is_stopping)

    def _requests_on(self, launch: int) -> list[PendingRequest]:
        return [r for r in self._queue.in_flight if r.endpoint and r.endpoint.launch == launch]

    def _strand(self, failure: Transition) -> None:
        requests, endpoint = self._requests_on(failure.launch), self._queue.endpoint
        for request in requests:
            if failure.symptom:
                request.is_stranded, request.stalled_launch = True, None
            else:
                _strand_by_stall(request)
            request.was_interrupted = True
        if endpoint and endpoint.launch == failure.launch:
            self._failed_launch = failure.launch
            self._failover.begin_outage(() if failure.drill else requests)
            self._emit(CheckReplicas())

    def _strand_newcomers(self) -> None:
        """A request goes to a stalled engine if it has no better place, but one may come later."""
        for request in self._queue.on_endpoint if self._routing.is_stalled else ():
            _strand_by_stall(request)

    def _forward_held(self, now: float) -> None:
        if self._needs_replicas and self._failover.ready:
            queue = self._queue
            gone = {request: None for request in queue.held if self.forward(request, now)}
            queue.held = [request for request in queue.held if request not in gone]
            for request in gone:
                self._emit(Wake(request))

    def _cut_stranded(self) -> None:
        """A request stays on a failed engine until it has a better place. It might still finish."""
        queue = self._queue
        stranded = (r for r in queue.in_flight if r.is_stranded and r.can_move)
        moving = [request for request in stranded if self._has_engine or self.can_forward(request)]
        queue.cut([request for request in moving if queue.has_lost(request)], is_recall=False)
        queue.cut([request for request in moving if request.is_stranded], is_recall=True)


def _strand_by_stall(request: PendingRequest) -> None:
    """If a second engine stalls under it too, the cause may be its own long step, so it stays."""
    assert request.endpoint is not None
    request.stalled_launch = request.stalled_launch or request.endpoint.launch
    request.is_stranded = request.stalled_launch == request.endpoint.launch
