"""Decides when the secondary is launched again.

A fault that repeats would crash each new standby, and each start would take processor time from
the launch that may be the cure. So a standby is renewed only once the latest fault is over.
"""

import math
from dataclasses import replace

from vllm_supervisor.core.machine.state import InstanceState, SubState
from vllm_supervisor.core.service.events import TrafficSeen
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import Phase, Reason
from vllm_supervisor.model.records import Symptom, Transition

LOOK_FOR_ROOM_EVERY = 60.0
_TIMES_AS_LONG = 1.5
_SHORTEST_WAIT = 5.0


def is_fault_over(service: ServiceState, now: float) -> bool:
    active = service.active
    if active is None or active is not service.primary or active.is_stalled or active.paused:
        return False
    has_lasted = now - service.active_since >= service.fault_may_return_for
    return has_lasted and not service.traffic.has_interrupted


def with_traffic(service: ServiceState, traffic: TrafficSeen, now: float) -> ServiceState:
    service = replace(service, traffic=traffic)
    return replace(service, fault_may_return_for=0.0) if is_fault_over(service, now) else service


def is_due(service: ServiceState, now: float) -> bool:
    is_down = service.secondary.substate is SubState.DOWN
    return is_down and now >= service.renew_at and is_fault_over(service, now)


def after(service: ServiceState, slot: int, transition: Transition) -> ServiceState:
    """Take note of a transition of the engine in this slot."""
    engine, is_primary = service.engines[slot], slot == service.primary_slot
    if transition.reason is Reason.CURE_CONFIRMED:
        return replace(service, fault_may_return_for=0.0)
    if transition.reason in {Reason.READY, Reason.STANDBY_READY} and not is_primary:
        return replace(service, standby_problem=None)
    if transition.reason is Reason.STANDBY_MISSING:
        cause = f"{engine.fault.kind}: {engine.fault.root_cause}" if engine.fault else None
        return replace(service, standby_problem=cause or transition.detail)
    if transition.symptom and engine.ready_at is not None and not engine.drill:
        # A younger engine's fault would have come to the primary first, if it came with time.
        is_older = engine.ready_at < (service.primary.ready_at or math.inf)
        return (
            _expect_return(service, engine, transition.symptom)
            if is_primary or is_older
            else service
        )
    if transition.reason is Reason.STANDBY_FAILED:
        return _after_secondary_fault(service, engine, transition.at)
    return service


def without_waits(service: ServiceState) -> ServiceState:
    """The operator's `restart` ends the waits for the standby, as it ends a backoff."""
    renew_at = math.inf if service.renew_at == math.inf else 0.0
    return replace(service, fault_may_return_for=0.0, standby_failures=0, renew_at=renew_at)


def never(service: ServiceState) -> ServiceState:
    """Processes that outlive SIGKILL still hold the devices of their slot."""
    return replace(service, renew_at=math.inf)


def _expect_return(service: ServiceState, engine: InstanceState, symptom: Symptom) -> ServiceState:
    """Wait for longer than this fault took to come and to be noticed, unless it is rare."""
    stable_after, served_for = service.settings.stable_after, _served_for(engine)
    wait = _SHORTEST_WAIT
    if served_for < stable_after:
        wait += _TIMES_AS_LONG * served_for + symptom.unnoticed_for
    wait = min(max(wait, service.fault_may_return_for), stable_after)
    return replace(service, fault_may_return_for=wait)


def _after_secondary_fault(
    service: ServiceState, engine: InstanceState, now: float
) -> ServiceState:
    settings, fault = service.settings, engine.fault
    assert fault is not None
    earlier = 0 if _served_for(engine) >= settings.stable_after else service.standby_failures
    # A start that cannot succeed takes much from the active engine, so its waits grow further.
    longest = settings.max_backoff if fault.phase is Phase.SERVING else settings.stay_retry_interval
    wait = min(settings.backoff * 2 ** min(earlier, 32), longest)
    problem = f"{fault.kind}: {fault.root_cause}"
    return replace(
        service, standby_failures=earlier + 1, renew_at=now + wait, standby_problem=problem
    )


def _served_for(engine: InstanceState) -> float:
    return 0.0 if engine.ready_at is None else max(0.0, engine.failed_at - engine.ready_at)
