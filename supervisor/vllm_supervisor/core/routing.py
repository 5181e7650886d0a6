"""Tells the proxy which engine takes requests, and what to say to clients if none does."""

from dataclasses import dataclass, replace

from vllm_supervisor.core.command import Changes
from vllm_supervisor.core.remedy.history import changes_of
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase, Reason, State
from vllm_supervisor.model.records import Diagnosis, Transition


@dataclass(frozen=True)
class Endpoint:
    """An engine, for one unbroken period in which it takes requests."""

    generation: int
    """Each new endpoint has a higher one, so a request can tell that its engine is gone."""
    slot: int
    launch: int
    changes: Changes
    is_safest: bool
    """True if it has every allowed step against the last fault of a serving engine."""
    version: str | None
    has_taken_over: bool = False
    """True if it was a standby a moment ago, so that its clients have hardly waited yet."""


@dataclass(frozen=True)
class Routing:
    """Requests go to the endpoint.

    Without one, they go to a replica if they can. If not, they are rejected if there is a reason,
    or else held.
    """

    endpoint: Endpoint | None = None
    is_stalled: bool = False
    """True if the endpoint makes no progress, so that a replica is the better place."""
    rejection: str | None = "The engine is starting."
    is_stopping: bool = False
    last_kind: FaultKind = FaultKind.NONE
    """The kind of the last fault that was not a drill. Rejected clients are told it."""
    serving_fault: Diagnosis | None = None
    """The last fault of a primary engine that was serving."""
    generations: int = 0
    model: str = ""
    """The model of the latest endpoint. Only this one may continue an answer."""
    is_cordoned: bool = False

    @classmethod
    def first(cls, service: ServiceState) -> "Routing":
        return cls(last_kind=service.history.last_kind or FaultKind.NONE)


def route(routing: Routing, service: ServiceState, transition: Transition) -> Routing:
    """Return the routing that follows from one transition of the service."""
    routing = replace(routing, is_cordoned=service.is_cordoned)
    is_elsewhere = transition.reason in {Reason.STANDBY_FAILED, Reason.RELOAD_FAILED}
    if (fault := transition.new_fault) and not is_elsewhere:
        routing = replace(
            routing,
            last_kind=routing.last_kind if transition.drill else fault.kind,
            serving_fault=fault if fault.phase is Phase.SERVING else routing.serving_fault,
        )
    closed = replace(routing, endpoint=None, is_stalled=False)
    if service.is_stopping:
        return replace(closed, rejection="The server is stopping.", is_stopping=True)
    if service.state is State.FAILED:
        return replace(closed, rejection="The engine has failed, and is not being restarted.")
    if (active := service.active) is None:
        return closed
    if routing.endpoint and routing.endpoint.launch == active.launch:
        return replace(routing, is_stalled=active.is_stalled)
    fault = routing.serving_fault
    endpoint = Endpoint(
        routing.generations + 1,
        service.current_slot,
        active.launch,
        changes_of(active.running),
        fault is not None and active.is_safest_for(fault),
        active.history.vllm_version,
        has_taken_over=transition.reason is Reason.FAILED_OVER,
    )
    opened = replace(closed, endpoint=endpoint, rejection=None, model=active.model)
    return replace(opened, generations=endpoint.generation)
