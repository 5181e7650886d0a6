"""Gives the orders and makes the records of a reload. `reloading` says how the state changes."""

from dataclasses import replace

from vllm_supervisor.core.machine.events import (
    RelaunchOrdered,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.service import reloading, roles
from vllm_supervisor.core.service.events import (
    ReloadAsked,
)
from vllm_supervisor.core.service.turn import Turn
from vllm_supervisor.model.names import Reason


def begin(turn: Turn, event: ReloadAsked) -> Dropped | None:
    service = turn.service
    if why := reloading.rejection_reason(service):
        return Dropped(Drop.REJECTED, why)
    if reloading.must_wait(service):
        return Dropped(Drop.REJECTED, "a fault is being diagnosed; ask again in a moment")
    if not reloading.needs_launch(service, event):
        turn.service = reloading.with_settings(service, event.setup)
        names = ", ".join(event.changed_settings)
        news = f"applied the new {names}" if names else "found nothing that has changed"
        detail = f"the reload has {news}; the engine runs on"
        turn.record(service.current_slot, Reason.SETTINGS_RELOADED, detail)
        return None
    if service.group:
        return Dropped(Drop.REJECTED, reloading.NOT_IN_A_GROUP)
    if service.has_standby and roles.should_swap(service, is_urgent=True):
        service = roles.swapped(service, turn.now)
    turn.service = service = reloading.begun(service, event)
    order = RelaunchOrdered(Reason.RELOAD_ASKED, reloading.describe_beginning(service))
    if service.settings.standby == "asleep" and service.secondary.substate is not SubState.DOWN:
        turn.send(service.secondary_slot, order, is_echo=True)
    return turn.send(service.primary_slot, order)


def cancel(turn: Turn) -> Dropped | None:
    service = turn.service
    if service.reload is None or service.reload.has_failed or service.is_stopping:
        return Dropped(Drop.REJECTED, "no reload is in progress")
    if service.primary.substate is SubState.DIAGNOSING:
        return Dropped(Drop.REJECTED, "the new launch has failed already")
    turn.service = reloading.failed(service)
    detail = "the reload is cancelled, so the last good arguments and settings stay"
    return turn.send(service.primary_slot, RelaunchOrdered(Reason.RELOAD_CANCELLED, detail))


def end_if_over(turn: Turn) -> bool:
    service, slot = turn.service, turn.service.primary_slot
    if service.reload is None:
        return False
    if reloading.has_started(service):
        turn.service = reloading.succeeded(service)
        turn.record(slot, Reason.RELOADED, "reloaded: the new engine works")
    elif reloading.is_rolled_back(service):
        turn.service = replace(service, reload=None)
    elif turn.has_survivors_in == slot:
        turn.service = reloading.abandoned(service)
        detail = "the reload has failed, because processes of an engine cannot be ended"
        turn.record(slot, Reason.RELOAD_FAILED, detail)
    else:
        return False
    return True
