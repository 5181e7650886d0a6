"""What the dispatcher asks its caller to do. The caller must not call back while doing it."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm_supervisor.proxy.core.requests import PendingRequest


@dataclass(frozen=True)
class Wake:
    """The wait of a held request is over. It has a refusal, or else it may go to the engine."""

    request: PendingRequest


@dataclass(frozen=True)
class SetTimer:
    """Call `advance` at this time, in place of any time that was set before."""

    at: float


@dataclass(frozen=True)
class CutRequests:
    """Break off these requests, which are in flight."""

    requests: frozenset[PendingRequest]


@dataclass(frozen=True)
class CheckReplicas:
    """Check the replicas now. `note_replicas` reports which are ready."""


@dataclass(frozen=True)
class Probe:
    """Probe the engine now. `note_work` reports that it works."""


@dataclass(frozen=True)
class SendControl:
    """Send the engine an ordinary request of our own. `note_control` reports the result."""

    generation: int
    tokens: int


@dataclass(frozen=True)
class ConfirmCure:
    """Tell the state machine that the requests which crashed earlier launches have completed."""

    launch: int


Action = Wake | SetTimer | CutRequests | CheckReplicas | Probe | SendControl | ConfirmCure
Emit = Callable[[Action], None]
