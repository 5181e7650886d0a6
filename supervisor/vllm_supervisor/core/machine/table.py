"""Every transition of one engine process, in one table.

`step` takes an event and the time. It returns the next state, at most one effect and at most one
record. These rules always hold:

- A launch follows only a Terminated with no survivors, so two launches of an engine never overlap.
- Each effect but Inject and Wake cancels the one before it, so only one is in progress at a time.
- Once a stop is asked for, nothing is launched and the exit code is 0.
"""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine import cold_retry, commands, group, recovery, serving, standby
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    Answer,
    BackoffOver,
    CleanUpOrdered,
    CureConfirmed,
    Diagnosed,
    DrillAsked,
    DrillMissed,
    Effect,
    EndOrdered,
    Event,
    Faulted,
    FellAsleep,
    GiveUpOrdered,
    JoinOrdered,
    LaunchEvent,
    LaunchOrdered,
    LiftRefusalsAsked,
    Observation,
    ObserveOrdered,
    OutputChecked,
    PauseAsked,
    PinAsked,
    Progressed,
    Ready,
    RelaunchOrdered,
    ResetAsked,
    RestartAsked,
    ResumeAsked,
    SpeedMeasured,
    Stalled,
    StopAsked,
    Terminated,
    Tick,
    UnpinAsked,
    WakeOrdered,
)
from vllm_supervisor.core.machine.state import InstanceState, Role, Update
from vllm_supervisor.core.machine.state import SubState as S
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Transition
from vllm_supervisor.model.settings import Settings


class Row(NamedTuple):
    handler: Callable[[InstanceState, Any, float], Update]
    targets: tuple[S, ...] = ()
    """The other states that the handler can lead to. It may also stay in the same state."""


_UNTIL_STOPPED: dict[type[Event], Row] = {
    PauseAsked: Row(commands.pause),
    ResumeAsked: Row(commands.resume),
    ResetAsked: Row(commands.reset),
    PinAsked: Row(commands.pin),
    UnpinAsked: Row(commands.unpin),
    LiftRefusalsAsked: Row(commands.lift_refusals),
}
_RESTARTS: dict[type[Event], Row] = {
    RestartAsked: Row(commands.restart, (S.RESTARTING,)),
    RelaunchOrdered: Row(commands.relaunch, (S.RESTARTING,)),
}
_END = Row(standby.end, (S.RESTARTING,))
_CLEAN_UP = Row(group.clean_up, (S.RESTARTING,))
_DRAIN = Row(commands.drain, (S.DRAINING,))
_KILL = Row(commands.kill, (S.KILLING,))
_STOP = Row(commands.stop, (S.STOPPED,))

TABLE: dict[S, dict[type[Event], Row]] = {
    S.STARTING: {
        **_UNTIL_STOPPED,
        Ready: Row(recovery.serve, (S.SERVING,)),
        Faulted: Row(cold_retry.fail_start, (S.DIAGNOSING, S.CHECKING_SPARE)),
        FellAsleep: Row(standby.sleep, (S.ASLEEP,)),
        CleanUpOrdered: _CLEAN_UP,
        EndOrdered: _END,
        **_RESTARTS,
        StopAsked: _DRAIN,
    },
    S.ASLEEP: {
        **_UNTIL_STOPPED,
        WakeOrdered: Row(standby.wake, (S.STARTING,)),
        Faulted: Row(recovery.diagnose, (S.DIAGNOSING,)),
        EndOrdered: _END,
        **_RESTARTS,
        StopAsked: _KILL,
    },
    S.CHECKING_SPARE: {
        **_UNTIL_STOPPED,
        Diagnosed: Row(cold_retry.check_spare, (S.DISCARDING_SPARE, S.DIAGNOSING)),
        EndOrdered: _END,
        **_RESTARTS,
        StopAsked: _KILL,
    },
    S.DISCARDING_SPARE: {
        **_UNTIL_STOPPED,
        Terminated: Row(cold_retry.launch_cold, (S.STARTING, S.DIAGNOSING, S.DOWN)),
        EndOrdered: _END,
        **_RESTARTS,
        StopAsked: _KILL,
    },
    S.SERVING: {
        **_UNTIL_STOPPED,
        Faulted: Row(recovery.diagnose, (S.DIAGNOSING,)),
        Tick: Row(serving.pass_time, (S.RESTARTING,)),
        OutputChecked: Row(serving.judge_output, (S.DIAGNOSING,)),
        CureConfirmed: Row(serving.confirm_cure),
        SpeedMeasured: Row(serving.record_speed),
        Stalled: Row(serving.begin_stall),
        Progressed: Row(serving.note_progress),
        EndOrdered: _END,
        CleanUpOrdered: _CLEAN_UP,
        DrillAsked: Row(commands.begin_drill),
        DrillMissed: Row(commands.miss_drill),
        **_RESTARTS,
        StopAsked: _DRAIN,
    },
    S.DIAGNOSING: {
        **_UNTIL_STOPPED,
        Diagnosed: Row(recovery.apply_remedy, (S.TERMINATING, S.OBSERVING)),
        ObserveOrdered: Row(group.observe, (S.OBSERVING,)),
        CleanUpOrdered: _CLEAN_UP,
        StopAsked: _KILL,
    },
    S.OBSERVING: {
        **_UNTIL_STOPPED,
        Ready: Row(recovery.serve, (S.SERVING,)),
        Faulted: Row(recovery.end_observation, (S.TERMINATING,)),
        CleanUpOrdered: _CLEAN_UP,
        ResumeAsked: Row(commands.resume_recovery, (S.TERMINATING,)),
        **_RESTARTS,
        StopAsked: _DRAIN,
    },
    S.TERMINATING: {
        **_UNTIL_STOPPED,
        Terminated: Row(recovery.recover, (S.STARTING, S.BACKOFF, S.PAUSED, S.DOWN, S.FAILED)),
        RelaunchOrdered: Row(commands.relaunch),
        StopAsked: _KILL,
    },
    S.BACKOFF: {
        **_UNTIL_STOPPED,
        BackoffOver: Row(recovery.end_backoff, (S.STARTING, S.PAUSED, S.DOWN)),
        **_RESTARTS,
        StopAsked: _STOP,
    },
    S.PAUSED: {
        **_UNTIL_STOPPED,
        ResumeAsked: Row(commands.resume_recovery, (S.TERMINATING,)),
        **_RESTARTS,
        StopAsked: _STOP,
    },
    S.DOWN: {
        **_UNTIL_STOPPED,
        LaunchOrdered: Row(recovery.launch_next, (S.STARTING,)),
        JoinOrdered: Row(group.join, (S.STARTING,)),
        GiveUpOrdered: Row(group.give_up, (S.TERMINATING,)),
        **_RESTARTS,
        StopAsked: _STOP,
    },
    S.RESTARTING: {
        **_UNTIL_STOPPED,
        Terminated: Row(recovery.relaunch, (S.STARTING, S.DOWN, S.FAILED)),
        RelaunchOrdered: Row(commands.relaunch),
        StopAsked: _DRAIN,
    },
    S.FAILED: {
        **_UNTIL_STOPPED,
        BackoffOver: Row(recovery.try_again, (S.RESTARTING,)),
        **_RESTARTS,
        StopAsked: _STOP,
    },
    S.DRAINING: {Terminated: _STOP, StopAsked: _KILL},
    S.KILLING: {Terminated: _STOP},
    S.STOPPED: {},
}
# A command or an order can lead here while the answer to an effect is already in the queue.
_ENTERED_BY_COMMAND = {S.RESTARTING, S.DRAINING, S.KILLING, S.STOPPED}


class Decision(NamedTuple):
    instance: InstanceState
    effect: Effect | None
    transition: Transition | None


class Drop(Enum):
    """Why an event changed nothing."""

    IGNORED = auto()
    """A tick, or a repeated signal, that means nothing in this state."""
    REJECTED = auto()
    """An admin command that cannot be carried out now."""
    LATE = auto()
    """News of a launch or of an effect that the machine has left behind."""
    ILLEGAL = auto()
    """An event that only a bug can cause in this state."""


class Dropped(NamedTuple):
    why: Drop
    detail: str = ""


def begin(
    settings: Settings, command: Command, history: History, now: float, in_group: bool = False
) -> Decision:
    role = Role(sleeps=settings.standby == "asleep")
    if command.needs_orchestrator(settings):  # A group has stored these, and this node is alone.
        history = replace(history.with_rungs(()), on_trial=None)
    history = history.within(settings).for_planned_start(settings)
    command = command.at_version(history.vllm_version)
    instance = InstanceState(settings, command, history, role=role)
    if in_group:
        instance = replace(instance, substate=S.DOWN, launch=0, launches=0)
        detail = "waiting for the other nodes of the group"
        return _decision(Update(instance, None, Reason.WAITING_FOR_NODES, detail), now)
    detail = "launching the engine as remembered" if history.rungs else "launching the engine"
    return _decision(recovery.launch(instance, Reason.LAUNCHED, detail, now), now)


def step(instance: InstanceState, event: Event, now: float) -> Decision | Dropped:
    if isinstance(event, LaunchEvent) and event.launch < instance.launch:
        return Dropped(Drop.LATE)
    if isinstance(event, LaunchEvent) and event.launch > instance.launch:
        return Dropped(Drop.ILLEGAL, f"{type(event).__name__} names a launch that has not begun")
    if isinstance(event, AdminCommand) and (why := commands.rejection_reason(instance, event)):
        return Dropped(Drop.REJECTED, why)
    if row := TABLE[instance.substate].get(type(event)):
        return _decision(row.handler(instance, event, now), now)
    if isinstance(event, Tick | StopAsked):
        return Dropped(Drop.IGNORED)
    was_overtaken = isinstance(event, Answer) and instance.substate in _ENTERED_BY_COMMAND
    if was_overtaken or isinstance(event, Observation):
        return Dropped(Drop.LATE)
    detail = f"{type(event).__name__} is illegal in the state {instance.substate.name.lower()}"
    return Dropped(Drop.ILLEGAL, detail)


def _decision(update: Update, now: float) -> Decision:
    instance = update.instance
    if update.reason is None:
        return Decision(instance, update.effect, None)
    transition = Transition(
        now,
        instance.launch,
        instance.substate.state,
        update.reason,
        update.detail,
        instance.steps,
        update.symptom,
        update.diagnosis,
        instance.drill,
        update.poison_request,
    )
    return Decision(instance, update.effect, transition)
