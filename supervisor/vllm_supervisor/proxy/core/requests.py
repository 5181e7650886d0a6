"""What the proxy knows of one request, from its arrival to its last byte."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.core.routing import Endpoint
from vllm_supervisor.model.names import RequestOutcome
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.suspects import Run


@dataclass(frozen=True)
class RequestInfo:
    """What the adapter has read from a request."""

    fingerprint: str | None = None
    """It is the same for a client's retry, and None if the request cannot reach the model."""
    shape: str = ""
    """The sizes and the names of features, for the incident. It has none of the client's text."""
    may_replay: bool = True
    needs_state: bool = False
    """True if it names something that an engine has stored, and that no new engine has."""
    hides_aborts: bool = False
    """True if an answer that the engine aborts would look like a whole one."""


class Replica(NamedTuple):
    name: str
    can_resume: bool = True
    """False if it runs another release of the engine, which may join an answer in another way."""
    is_bare: bool = True
    """False if it has a supervisor, which notices its hangs and its aborted answers."""


@dataclass(eq=False)
class PendingRequest:
    info: RequestInfo
    has_key: bool
    is_from_replica: bool = False
    """True if another supervisor has forwarded it. It is that one's task to keep it alive."""
    number: int | None = None
    """Its place in the order of arrival."""
    endpoint: Endpoint | None = None
    replica: Replica | None = None
    """One of these two says where the request was last sent. Neither does if it is new."""
    forwardings: int = 0
    must_stay: bool = False
    """True once a replica has failed it or turned it down."""
    is_recalled: bool = False
    """True if it was taken off an engine that had not failed: it had stalled, or was emptied."""
    is_stranded: bool = False
    """True if its engine has failed or stalled, so that it moves as soon as it has a place."""
    stalled_launch: int | None = None
    """The first launch that has stalled under it, since the last fault that it met."""
    was_interrupted: bool = False
    waiting_since: float = 0.0
    """When the proxy began to wait for the next part of its answer. It is infinite in a write."""
    interruptions: int = 0
    held_until: float = 0.0
    run: Run | None = None
    """Its time on the current engine. It is None while held, or if it never reaches the model."""
    refusal: RefusalError | None = None
    carried_over: RequestOutcome | None = None
    """Whether it is being replayed or resumed, until a new engine has taken it up."""
    tokens: int = 0
    has_shown: bool = False
    """True once the client has received a part of the answer."""
    model: str = ""
    """The model that has made that part."""
    why_not_resumable: str | None = None
    is_committed: bool = False
    """True while an answer that is not a stream is being sent to the client."""

    @property
    def is_new(self) -> bool:
        return self.endpoint is None and self.replica is None

    @property
    def can_move(self) -> bool:
        """True if it could be replayed or resumed on another engine."""
        if self.is_committed or self.info.needs_state:
            return False
        return self.why_not_resumable is None if self.has_shown else self.info.may_replay
