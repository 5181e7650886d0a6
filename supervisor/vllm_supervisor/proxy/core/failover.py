"""Chooses the replica for a request that cannot be served here.

A request that was in flight at a fault may have caused it, and could bring down one replica after
another. So such a suspect leaves only once, and only if another ready replica would remain. All the
suspects of one outage go to the same replica. They are known by fingerprint, so that this also
holds for a client's retries.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

from vllm_supervisor.proxy.core.requests import PendingRequest, Replica
from vllm_supervisor.proxy.core.suspects import MOST_SUSPECTS

MOST_FORWARDINGS = 3
"""A request is offered to this many replicas at most, if none of them takes it."""
_HAS_NOT_LEFT, _MAY_NOT_LEAVE = 0, -1


class Model(NamedTuple):
    """What a server says of one of its models. None stands for what it does not say."""

    source: str | None = None
    context: int | None = None


class Failover:
    def __init__(self) -> None:
        self.ready: tuple[Replica, ...] = ()
        self.avoided_until: dict[str, float] = {}
        self._outage = 1
        self._suspects: dict[str, int] = {}
        """The outage in which each suspect has left, by fingerprint, or one of the two marks."""
        self._newest_suspects: list[str] = []
        self._replica_of_suspects: Replica | None = None

    def note_ready(
        self,
        ready: Iterable[Replica],
        silent: Iterable[PendingRequest],
        now: float,
        avoid_for: float,
    ) -> None:
        """A replica that has left a request without an answer is avoided, though it seems ready."""
        avoided = {name: until for name, until in self.avoided_until.items() if until > now}
        avoided |= {request.replica.name: now + avoid_for for request in silent if request.replica}
        self.avoided_until = avoided
        self.ready = tuple(replica for replica in ready if replica.name not in avoided)

    def begin_outage(self, suspects: Iterable[PendingRequest]) -> None:
        self._outage += 1
        self._replica_of_suspects, self._newest_suspects = None, []
        for request in suspects:
            fingerprint = request.info.fingerprint
            if request.is_from_replica:
                self._mark(fingerprint, _MAY_NOT_LEAVE)
            elif fingerprint and fingerprint not in self._suspects:
                self._mark(fingerprint, _HAS_NOT_LEFT)
                self._newest_suspects.append(fingerprint)

    def clear_newest_suspects(self) -> None:
        """No request can have caused the latest fault."""
        for fingerprint in self._newest_suspects:
            self._suspects.pop(fingerprint, None)

    def note_answer(self, request: PendingRequest) -> None:
        self._suspects.pop(request.info.fingerprint or "", None)

    def note_failure(self, request: PendingRequest, was_taken: bool) -> None:
        """Its replica has failed this request, and counts as not ready until the next check."""
        self.ready = tuple(replica for replica in self.ready if replica != request.replica)
        if was_taken:
            request.must_stay = True
            self._mark(request.info.fingerprint, _MAY_NOT_LEAVE)

    def can_leave(self, request: PendingRequest) -> bool:
        return bool(self._choices(request))

    def choose(self, request: PendingRequest) -> Replica | None:
        """Return the replica to which the request now goes, if there is one."""
        if not (choices := self._choices(request)):
            return None
        # Copies of one request go to the same replica, because even a new one may be poison.
        fingerprint = request.info.fingerprint or ""
        chosen = choices[crc32(fingerprint.encode()) % len(choices)]
        if fingerprint in self._suspects:
            self._mark(fingerprint, self._outage)
            self._replica_of_suspects = chosen
        return chosen

    def _choices(self, request: PendingRequest) -> list[Replica]:
        has_tried_enough = request.must_stay or request.forwardings >= MOST_FORWARDINGS
        if not self.ready or has_tried_enough or request.is_from_replica or not request.can_move:
            return []
        able = [replica for replica in self.ready if replica.can_resume or not request.has_shown]
        if (mark := self._suspects.get(request.info.fingerprint or "")) is None:
            return able
        if mark not in {_HAS_NOT_LEFT, self._outage} or len(self.ready) < 2:
            return []
        return [replica for replica in able if self._replica_of_suspects in {None, replica}]

    def _mark(self, fingerprint: str | None, mark: int) -> None:
        if fingerprint:
            self._suspects.pop(fingerprint, None)
            self._suspects[fingerprint] = mark
        if len(self._suspects) > MOST_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]


def difference(ours: Mapping[str, Model], theirs: Mapping[str, Model]) -> str | None:
    """Return how a replica's models differ from ours, or None if it can stand in for us.

    A replica may lack our LoRA adapters. It answers 404 for those, and the request then waits here.
    """
    main = next(iter(ours.values()), Model())
    for name, model in ours.items():
        if (other := theirs.get(name)) is None:
            if model.source == main.source and (main.source or model is main):
                return f"it does not serve {name}"
        elif model.source and other.source and model.source != other.source:
            return f"its {name} is {other.source}, and ours is {model.source}"
        elif model.context and other.context and model.context != other.context:
            return f"its context length is {other.context}, and ours is {model.context}"
    return None if ours else "the name of our own model is not known yet"
