"""The rules that move requests between two engines, and that order one to launch, wake or end.

- Two engines never start at the same time.
- A sleeping standby is woken only when the other engine's processes are gone.
"""

import math
from dataclasses import replace

from vllm_supervisor.core.machine import commands
from vllm_supervisor.core.machine.events import (
    DrillAsked,
    EndOrdered,
    LaunchOrdered,
    RestartAsked,
    WakeOrdered,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.service import renewal, roles
from vllm_supervisor.core.service.events import (
    CheckRoom,
)
from vllm_supervisor.core.service.roles import has_old_setup
from vllm_supervisor.core.service.state import can_take_over, is_waking
from vllm_supervisor.core.service.turn import Decision, Turn, with_interrupted
from vllm_supervisor.model.names import Reason, State

_RESTART_ASKED = "the operator has asked for a restart"


def follow_one(turn: Turn) -> bool:
    return _move_requests(turn) or _swap(turn) or _end_secondary(turn) or _bring_up(turn)


def disturb(turn: Turn, event: RestartAsked | DrillAsked) -> Dropped | None:
    """A restart or a drill is meant for the engine that takes requests."""
    if roles.should_swap(turn.service, is_urgent=True):
        turn.service = roles.swapped(turn.service, turn.now)
    service = turn.service
    if why := commands.rejection_reason(service.current, event):
        return Dropped(Drop.REJECTED, why)
    if isinstance(event, DrillAsked) and service.current_slot != service.primary_slot:
        return Dropped(Drop.REJECTED, "a drill must wait until the failed engine is back")
    if dropped := turn.send(service.primary_slot, event):
        return dropped
    if isinstance(event, RestartAsked):
        _plan_restart(turn, is_outage=service.active is None)
    return None


def renew(turn: Turn, shortage: str | None) -> Dropped | None:
    service = turn.service
    is_wanted = service.secondary.substate is SubState.DOWN and not service.is_stopping
    if service.renew_at == math.inf:
        return None
    if not (is_wanted and renewal.is_fault_over(service, turn.now)):
        turn.service = replace(service, renew_at=min(service.renew_at, turn.now))
    elif shortage is None:
        turn.service = replace(service, renew_at=turn.now)
        turn.send(service.secondary_slot, LaunchOrdered())
    elif shortage != service.standby_problem:
        turn.service = replace(service, standby_problem=shortage)
        detail = f"cannot be launched: {shortage}"
        turn.record(service.secondary_slot, Reason.STANDBY_MISSING, detail)
    return None


def _plan_restart(turn: Turn, is_outage: bool) -> None:
    service = turn.service = renewal.without_waits(turn.service)
    if service.settings.standby == "awake":
        turn.service = replace(service, is_restarting_both=service.secondary.is_serving)
    elif not is_outage:  # A full device has room for a new standby only now.
        turn.service = replace(service, needs_sleeper=True)
        if service.secondary.substate is SubState.ASLEEP:
            turn.send(service.secondary_slot, EndOrdered(_RESTART_ASKED))


def _move_requests(turn: Turn) -> bool:
    service, active = turn.service, turn.service.active
    slots = (service.primary_slot, service.secondary_slot)
    others = (s for s in slots if not (s == service.active_slot or has_old_setup(service, s)))
    usable = (s for s in others if can_take_over(service.engines[s]))
    if (slot := next(usable, None)) is None:
        is_last_resort = active is None and service.primary.is_serving
        return is_last_resort and _activate(turn, service.primary_slot)
    if active is None or active.is_stalled:
        return _activate(turn, slot)
    if slot == service.primary_slot and roles.is_outdated(service):
        detail = "new requests go to the restarted engine"
        return _activate(turn, slot, Reason.SWITCHED_BACK, detail)
    return False


def _activate(
    turn: Turn,
    slot: int,
    reason: Reason = Reason.FAILED_OVER,
    detail: str = "the standby takes the requests",
) -> bool:
    service = replace(turn.service, active_slot=slot, active_since=turn.now)
    if service.engines[1 - slot].is_stalled:
        service = with_interrupted(service)
    turn.service = service
    turn.record(slot, reason, detail)
    return True


def _swap(turn: Turn) -> bool:
    is_free = turn.service.secondary.substate is SubState.DOWN or turn.service.active
    if not (is_free and roles.should_swap(turn.service)):
        return False
    turn.service = roles.swapped(turn.service, turn.now)
    return True


def _end_secondary(turn: Turn) -> bool:
    service, secondary = turn.service, turn.service.secondary
    is_asleep = secondary.substate is SubState.ASLEEP
    is_starting = secondary.substate.state is State.STARTING and not is_asleep
    is_idle = secondary.is_serving and service.active_slot != service.secondary_slot
    if service.exit_code is not None and (is_starting or is_asleep or is_idle):
        why = "the supervisor is giving up"
    elif is_starting and not (service.primary.is_serving or is_waking(secondary)):
        why = "the other engine must start, and two cannot start at once"
    elif is_idle and has_old_setup(service, service.secondary_slot):
        why = "the other engine has been reloaded"
    elif is_idle and service.is_restarting_both and service.active:
        why = _RESTART_ASKED
    elif is_idle and service.primary.substate is SubState.DOWN and not service.active:
        why = "it cannot take over, and the other engine needs its memory"
    elif is_idle and roles.is_outdated(service) and _may_replace_secondary(turn):
        why = "the other engine has newer steps"
    else:
        return False
    turn.service = replace(service, is_restarting_both=False)
    return not turn.send(service.secondary_slot, EndOrdered(why))


def _may_replace_secondary(turn: Turn) -> bool:
    service = turn.service
    has_requests = service.secondary_slot in service.traffic.busy_slots
    return renewal.is_fault_over(service, turn.now) and not has_requests


def _bring_up(turn: Turn) -> bool:
    service = turn.service
    if service.primary.substate is SubState.DOWN:
        if roles.may_primary_launch(service):
            return not turn.send(service.primary_slot, LaunchOrdered())
        if service.secondary.substate is SubState.ASLEEP:
            return not turn.send(service.secondary_slot, WakeOrdered())
    if not renewal.is_due(service, turn.now):
        return False
    turn.service = replace(service, renew_at=turn.now + renewal.LOOK_FOR_ROOM_EVERY)
    turn.decisions.append(Decision(turn.service, service.secondary_slot, CheckRoom()))
    return True
