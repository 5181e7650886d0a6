"""Takes one event for the service, and returns all that follows from it.

The event goes to the state machine of the engine that it concerns. Then the rules for a reload, a
standby and a group run until none applies, and each may give an engine an order. The supervisor
does not give up while an engine serves, and it exits only when both are gone.
"""

from dataclasses import replace

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.group.state import Follower, Group, Leader
from vllm_supervisor.core.machine import table
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    DrillAsked,
    Event,
    LaunchEvent,
    PauseAsked,
    RestartAsked,
    ResumeAsked,
    StopAsked,
    Terminated,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import (
    following,
    leading,
    reload_rules,
    reloading,
    renewal,
    standby_rules,
)
from vllm_supervisor.core.service.events import (
    CancelReloadAsked,
    CordonAsked,
    GroupEvent,
    PauseOver,
    ReloadAsked,
    RoomChecked,
    ServiceEvent,
    TrafficSeen,
)
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.core.service.turn import Decision, Turn
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.settings import Settings

_LOCAL_COMMANDS = (CordonAsked, ReloadAsked, CancelReloadAsked)


def begin(
    settings: Settings, command: Command, history: History, now: float, group: Group | None = None
) -> Decision:
    if isinstance(group, Follower):  # The leader remembers the steps.
        history = history.after_reset()
    first, effect, transition = table.begin(settings, command, history, now, group is not None)
    second = replace(first, substate=SubState.DOWN, launch=0)
    engines = (first,) if settings.standby == "off" else (first, second)
    service = ServiceState(engines, needs_sleeper=first.role.sleeps, group=group)
    return Decision(replace(service, may_exit=not isinstance(group, Leader)), 0, effect, transition)


def step(service: ServiceState, event: ServiceEvent, now: float) -> list[Decision] | Dropped:
    """The last decision has the next state."""
    turn = Turn(service, now)
    if dropped := _take_in_group(turn, event):
        return dropped
    while _follow_a_rule(turn):
        pass
    return turn.finish()


def _take_in_group(turn: Turn, event: ServiceEvent) -> Dropped | None:
    passed: ServiceEvent | None = event
    match turn.service.group:
        case Leader() as leader:
            passed = leading.take(turn, leader, event)
        case Follower() as follower:
            if isinstance(event, AdminCommand) and not isinstance(event, _LOCAL_COMMANDS):
                detail = f"this acts on the whole group, so run it on {follower.leader_name}"
                return Dropped(Drop.REJECTED, detail)
            passed = following.take(turn, follower, event)
    return None if passed is None else _take(turn, passed)


def _take(turn: Turn, event: ServiceEvent) -> Dropped | None:
    service = turn.service
    if service.reload and isinstance(event, reloading.MUST_WAIT_FOR_A_RELOAD):
        return Dropped(Drop.REJECTED, reloading.IN_PROGRESS)
    match event:
        case GroupEvent():
            return None
        case TrafficSeen():
            turn.service = renewal.with_traffic(service, event, turn.now)
            return None
        case RoomChecked(shortage):
            return standby_rules.renew(turn, shortage)
        case LaunchEvent(launch):
            return _take_news(turn, event, launch)
        case ReloadAsked():
            return reload_rules.begin(turn, event)
        case CancelReloadAsked():
            return reload_rules.cancel(turn)
        case CordonAsked(is_cordoned):
            return _cordon(turn, is_cordoned)
        case PauseOver(deadline):
            is_due = deadline == service.paused_until and not service.is_stopping
            return _take(turn, ResumeAsked()) if is_due else Dropped(Drop.IGNORED)
        case PauseAsked() | ResumeAsked():
            seconds = event.seconds if isinstance(event, PauseAsked) else None
            turn.service = replace(service, paused_until=seconds and turn.now + seconds)
            return _tell_each(turn, event)
        case StopAsked():
            return _tell_each(turn, event)
        case RestartAsked() | DrillAsked() if service.has_standby:
            return standby_rules.disturb(turn, event)
    return turn.send(service.primary_slot, event)


def _follow_a_rule(turn: Turn) -> bool:
    """Follow the first rule that applies, and return False if none does."""
    match turn.service.group:
        case Leader() as leader:
            return leading.follow_one(turn, leader)
        case Follower() as follower:
            return following.follow_one(turn, follower)
    if turn.service.is_stopping:
        return False
    if reload_rules.end_if_over(turn):
        return True
    return turn.service.has_standby and standby_rules.follow_one(turn)


def _take_news(turn: Turn, event: Event, launch: int) -> Dropped | None:
    launches = [engine.launch for engine in turn.service.engines]
    if launch not in launches:
        is_old = launch <= turn.service.primary.launches
        return Dropped(Drop.LATE) if is_old else turn.send(turn.service.primary_slot, event)
    if isinstance(event, Terminated) and event.survivors:
        turn.service = renewal.never(turn.service)
        turn.has_survivors_in = launches.index(launch)
    return turn.send(launches.index(launch), event)


def _cordon(turn: Turn, is_cordoned: bool) -> Dropped | None:
    turn.service = service = replace(turn.service, is_cordoned=is_cordoned)
    if is_cordoned:
        detail = "cordoned: load balancers are told to send no requests, until `uncordon`"
        turn.record(service.current_slot, Reason.CORDONED, detail)
    else:
        turn.record(service.current_slot, Reason.UNCORDONED, "no longer cordoned")
    return None


def _tell_each(turn: Turn, event: StopAsked | PauseAsked | ResumeAsked) -> Dropped | None:
    if not turn.service.has_standby:
        return turn.send(0, event)
    first, other = turn.service.current_slot, 1 - turn.service.current_slot
    dropped = turn.send(first, event)
    if dropped and not isinstance(event, StopAsked):
        return dropped
    return turn.send(other, event, is_echo=True) and dropped
