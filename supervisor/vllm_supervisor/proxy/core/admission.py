"""The queue of held requests, and the set of requests in flight.

Held requests are released in the order of their arrival, at a pace that a new engine can take.
"""

import itertools
import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Mapping

from vllm_supervisor.core.routing import Endpoint
from vllm_supervisor.proxy.core.actions import CutRequests, Emit, Wake
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.requests import PendingRequest, Replica
from vllm_supervisor.proxy.core.suspects import Run

_RELEASE_EVERY = 0.005


class AdmissionQueue:
    def __init__(self, most_held: int, emit: Emit) -> None:
        self.endpoint: Endpoint | None = None
        self.held: list[PendingRequest] = []
        self.in_flight: dict[PendingRequest, None] = {}
        """The requests on the endpoint, on an earlier endpoint, or on a replica."""
        self.passing: Counter[int] = Counter()
        """The number of requests that are passed through unread, for each slot."""
        self.passing_to_model: Counter[int] = Counter()
        """Those of them that can reach the model, such as a WebSocket or the loading of a LoRA."""
        self.is_reserved = False
        """True while requests are held although the engine serves, so that one can run alone."""
        self.most_held = most_held
        self._emit = emit
        self._delays: Mapping[str, float] = {}
        self._delays_from = 0.0
        self._releasing_since: float | None = None
        self._turns = self._newcomers = 0

    @property
    def is_open(self) -> bool:
        return self.endpoint is not None

    @property
    def on_endpoint(self) -> list[PendingRequest]:
        return [r for r in self.in_flight if r.endpoint and not self.has_lost(r)]

    @property
    def runs(self) -> list[Run]:
        """The requests that are on the engine now."""
        return [request.run for request in self.on_endpoint if request.run]

    @property
    def has_unread_requests(self) -> bool:
        return self.endpoint is not None and self.passing_to_model[self.endpoint.slot] > 0

    @property
    def is_engine_empty(self) -> bool:
        return not (self.runs or self.has_unread_requests)

    def on_slot(self, slot: int) -> Iterator[PendingRequest]:
        return (r for r in self.in_flight if r.endpoint and r.endpoint.slot == slot)

    def open(self, endpoint: Endpoint, delays: Mapping[str, float], now: float) -> None:
        """Begin to release the held requests. `delays` makes some go later, by fingerprint."""
        self.endpoint, self._delays = endpoint, delays
        self.held.sort(key=self._place)
        self.end_reservation(now)

    def close(self) -> None:
        self.endpoint = None

    def end_reservation(self, now: float) -> None:
        self.is_reserved, self._newcomers, self._releasing_since = False, 0, None
        backlog = sum(not self._delay(request) for request in self.held)
        self._delays_from = now + backlog * _RELEASE_EVERY

    def may_go_at_once(self, request: PendingRequest, now: float) -> bool:
        has_backlog = bool(self.held) and self._is_due(self.held[0], now)
        is_its_turn = self._is_due(request, now) and not (has_backlog or self.is_reserved)
        return self.is_open and (is_its_turn or not request.info.fingerprint)

    def has_room_for(self, request: PendingRequest) -> bool:
        """Interrupted requests, and those without the key, take no place from a new one."""
        if len(self.held) < self.most_held:
            return True
        new = sum(r.has_key and r.is_new for r in self.held)
        return request.has_key and new < self.most_held

    def hold(self, request: PendingRequest, now: float) -> None:
        insort(self.held, request, key=self._place)
        self._newcomers += self.is_open and self._is_due(request, now)

    def admit(self, request: PendingRequest, now: float) -> None:
        request.endpoint, request.replica = self.endpoint, None
        request.is_recalled = request.is_stranded = False
        if fingerprint := request.info.fingerprint:
            request.run = Run(fingerprint, now, request.tokens)
        self.in_flight[request] = None

    def admit_early(self, request: PendingRequest, now: float) -> None:
        self.held.remove(request)
        self.admit(request, now)
        self._emit(Wake(request))

    def forward(self, request: PendingRequest, replica: Replica, now: float) -> None:
        request.endpoint, request.replica, request.waiting_since = None, replica, now
        request.is_recalled = request.is_stranded = False
        request.forwardings += 1
        self.in_flight[request] = None

    def cut(self, requests: list[PendingRequest], is_recall: bool) -> None:
        for request in requests:
            request.is_stranded = False
            request.is_recalled |= is_recall
        if requests:
            self._emit(CutRequests(frozenset(requests)))

    def remove(self, request: PendingRequest) -> None:
        request.run = None
        if request in self.in_flight:
            del self.in_flight[request]
        elif request in self.held:
            self.held.remove(request)

    def refuse(self, requests: list[PendingRequest], refusal: RefusalError) -> None:
        """End the wait of these held requests with an error."""
        for request in requests:
            request.refusal = refusal
            self._emit(Wake(request))
        self.held = [request for request in self.held if not request.refusal]

    def held_with(self, fingerprint: str) -> list[PendingRequest]:
        return [request for request in self.held if request.info.fingerprint == fingerprint]

    def open_requests(self) -> Iterator[PendingRequest]:
        return itertools.chain(self.in_flight, self.held)

    def has_lost(self, request: PendingRequest) -> bool:
        """True if the engine that took this request will not be asked for the rest of it."""
        is_elsewhere = request.replica is None and request.endpoint is not self.endpoint
        return is_elsewhere or request.is_recalled or request.is_new

    def release(self, now: float) -> float:
        """Admit the held requests whose turn has come. Return when to do so again."""
        if not self.is_open or self.is_reserved or not self.held:
            self._releasing_since = None
            return math.inf
        if self._releasing_since is None:
            self._releasing_since, self._turns = now, 0
        # The backlog goes at its own pace, on top of the requests that have come since, so that it
        # always shrinks. A late call must not slow that pace.
        before, self._turns = self._turns, 1 + int((now - self._releasing_since) / _RELEASE_EVERY)
        count, self._newcomers = self._turns - before + self._newcomers, 0
        due = list(itertools.takewhile(lambda r: self._is_due(r, now), self.held[:count]))
        del self.held[: len(due)]
        for request in due:
            self.admit(request, now)
            self._emit(Wake(request))
        if self.held and self._is_due(self.held[0], now):
            return now + _RELEASE_EVERY
        self._releasing_since = None
        return self._delays_from + self._delay(self.held[0]) if self.held else math.inf

    def _delay(self, request: PendingRequest) -> float:
        return self._delays.get(request.info.fingerprint or "", 0.0)

    def _place(self, request: PendingRequest) -> tuple[float, int]:
        return self._delay(request), request.number or 0

    def _is_due(self, request: PendingRequest, now: float) -> bool:
        delay = self._delay(request)
        return not delay or now >= self._delays_from + delay
