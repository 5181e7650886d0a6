"""Says what each engine may do, given the state of the other, and when their roles change."""

import math
from dataclasses import replace

from vllm_supervisor.core.machine.events import Event, Terminated
from vllm_supervisor.core.machine.state import InstanceState, Role, SubState
from vllm_supervisor.core.service.state import ServiceState, can_take_over
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Action


def role_of(service: ServiceState, slot: int, event: Event) -> Role:
    role, reload = _beside_the_other(service, slot, event), service.reload
    is_reloading = reload is not None and not reload.has_failed
    wanted = reload.new if reload and is_reloading else service.setup
    return role._replace(
        setup=None if wanted.revision == service.engines[slot].revision else wanted,
        is_reloading=is_reloading and not role.is_secondary,
    )


def _beside_the_other(service: ServiceState, slot: int, event: Event) -> Role:
    if not service.has_standby:
        return Role(waits_for_nodes=service.group is not None)
    shares_memory = service.settings.standby == "asleep"
    if slot != service.primary_slot:
        return Role(is_secondary=True, may_launch=False, may_give_up=False, sleeps=shares_memory)
    fault, other = service.primary.fault, service.secondary
    # A sleeper needs the primary's devices, so it is no help if they are broken or still held.
    are_devices_lost = (fault is not None and fault.kind is FaultKind.HARDWARE_FAULT) or (
        isinstance(event, Terminated) and bool(event.survivors)
    )
    can_wake = other.substate is SubState.ASLEEP and not are_devices_lost
    return Role(
        may_launch=may_primary_launch(service),
        may_give_up=not (can_wake or service.active_slot == service.secondary_slot),
        sleeps=service.needs_sleeper,
    )


def may_primary_launch(service: ServiceState) -> bool:
    """On a full device, a launch fits only beside a sleeper. After a fault, waking it is faster."""
    other = service.secondary.substate
    if service.settings.standby != "asleep" or other is SubState.DOWN:
        return True
    return other is SubState.ASLEEP and service.primary.remedy is None


def is_outdated(service: ServiceState) -> bool:
    """True if the secondary lacks the latest setup or steps, or the fresh start of the primary."""
    if service.is_restarting_both or has_old_setup(service, service.secondary_slot):
        return True
    return service.secondary.next_launch_differs and not service.primary.next_launch_differs


def has_old_setup(service: ServiceState, slot: int) -> bool:
    """Such an engine may have another model than the operator wants, so it never takes over."""
    return service.engines[slot].revision != service.setup.revision


def has_given_up(engine: InstanceState) -> bool:
    return engine.remedy is not None and engine.remedy.action is Action.STOP


def should_swap(service: ServiceState, is_urgent: bool = False) -> bool:
    """True if the secondary, having stood in, should now become the primary.

    A request that was interrupted may still crash it. That would be the same fault again, and must
    not add a step, so the swap waits until those requests have ended.
    """
    primary = service.primary
    if service.active_slot != service.secondary_slot:
        return primary.substate is SubState.ASLEEP
    is_down = primary.substate is SubState.DOWN
    if is_down and (has_given_up(primary) or service.renew_at == math.inf):
        return True
    is_clear = is_urgent or not service.traffic.has_interrupted
    return is_clear and (is_down or can_take_over(primary))


def swapped(service: ServiceState, now: float) -> ServiceState:
    old, new = service.primary, service.secondary
    new = new if new.revision == old.revision else new.with_setup(old.setup)
    history = service.history
    if has_given_up(old):  # Its failures and its steps say nothing of an engine that serves.
        history = replace(history.with_rungs(new.running), failures=0, last_exception=None)
        retry_at = max(service.renew_at, now + service.settings.stay_retry_interval)
        service = replace(service, renew_at=retry_at)
    new = replace(new, history=history, rungs_by_launch=old.rungs_by_launch, remedy=None)
    if new.is_serving:  # Only the time under load shows how rare a fault is.
        since = service.active_since
        new = replace(new, launched_at=since, ready_at=since, counted_until=now)
    service = service.with_engine(service.primary_slot, replace(old, drill=None))
    service = replace(service, primary_slot=service.secondary_slot, is_restarting_both=False)
    return service.with_engine(service.primary_slot, new)
