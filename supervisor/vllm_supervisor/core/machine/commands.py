"""The transitions that the operator asks for, with an admin command or a signal."""

from dataclasses import replace

from vllm_supervisor.core.machine import recovery
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    DrillAsked,
    DrillMissed,
    Exit,
    Inject,
    LiftRefusalsAsked,
    PauseAsked,
    PinAsked,
    RelaunchOrdered,
    ResetAsked,
    RestartAsked,
    ResumeAsked,
    StopAsked,
    Terminate,
    Terminated,
    UnpinAsked,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState, Update
from vllm_supervisor.core.remedy import pins
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.names import Reason, State
from vllm_supervisor.model.text import duration


def rejection_reason(instance: InstanceState, command: AdminCommand) -> str | None:
    """Return why the command cannot be carried out now, or None if it can."""
    substate, observe_only = instance.substate, instance.settings.observe_only
    if substate.is_stopping or (substate is SubState.FAILED and not instance.stays):
        return "the supervisor is stopping"
    if isinstance(command, ResetAsked | PinAsked | UnpinAsked) and observe_only:
        return "observe-only is on, so the stored steps are neither used nor changed"
    is_alone = instance.command.needs_orchestrator(instance.settings)
    if isinstance(command, PinAsked):
        if is_alone:
            return "one node of a multi-node launch cannot change its flags alone"
        return pins.why_not_pin(command.step, instance.history, instance.command, instance.settings)
    if isinstance(command, UnpinAsked):
        return pins.why_not_unpin(command.step, instance.history)
    if isinstance(command, RestartAsked):
        if observe_only:
            return "observe-only is on, so the supervisor restarts nothing"
        if is_alone:
            return "one node of a multi-node launch cannot restart alone; restart the group"
        if substate.state is State.STOPPING:
            return "the engine is being stopped already; ask again in a moment"
    if isinstance(command, DrillAsked):
        if instance.paused:
            return "a drill needs automatic restarts, and they are paused; run `resume` first"
        if observe_only:
            return "a drill needs automatic restarts, and observe-only turns them off"
        if is_alone:
            return "a drill needs a restart, and one node of several cannot restart alone"
        if not instance.is_serving or instance.drill:
            return "a drill needs a serving engine, and no other drill"
    return None


def restart(instance: InstanceState, event: RestartAsked, now: float) -> Update:
    instance = recovery.count_stable_time(instance, now)
    history = replace(instance.history, failures=0, last_exception=None)
    instance = replace(instance, history=history, backoffs=0)
    return planned_restart(instance, Reason.RESTART_ASKED, "restarting, as the operator asked")


def planned_restart(instance: InstanceState, reason: Reason, detail: str) -> Update:
    history = instance.history.for_planned_start(instance.settings)
    return _end_launch(replace(instance, history=history), reason, detail)


def relaunch(instance: InstanceState, event: RelaunchOrdered, now: float) -> Update:
    """No trial begins here, because its failure would be blamed on the new arguments."""
    if instance.substate.state is State.STOPPING:
        return Update(instance, None, event.reason, event.detail)
    return _end_launch(instance, event.reason, event.detail)


def _end_launch(instance: InstanceState, reason: Reason, detail: str) -> Update:
    is_alive = instance.substate in {SubState.STARTING, SubState.ASLEEP, SubState.SERVING}
    effect = Terminate(drain=instance.is_serving, graceful=is_alive)
    instance = replace(instance, substate=SubState.RESTARTING, drill=None)
    return Update(instance, effect, reason, detail)


def pause(instance: InstanceState, event: PauseAsked, now: float) -> Update:
    limit = f", and for at most {duration(event.seconds)}" if event.seconds else ""
    detail = f"paused: no restart and no hang detection until `resume`{limit}"
    return Update(replace(instance, paused=True), None, Reason.PAUSED, detail)


def resume(instance: InstanceState, event: ResumeAsked, now: float) -> Update:
    return Update(replace(instance, paused=False), None, Reason.RESUMED, "resumed")


def resume_recovery(instance: InstanceState, event: ResumeAsked, now: float) -> Update:
    if instance.substate is SubState.OBSERVING and instance.settings.observe_only:
        return resume(instance, event, now)
    update = recovery.terminate(replace(instance, paused=False))
    return update._replace(reason=Reason.RESUMED, detail="resumed; recovering")


def reset(instance: InstanceState, event: ResetAsked, now: float) -> Update:
    history = instance.history.after_reset()
    instance = replace(instance, history=history, history_at_fault=history, backoffs=0)
    detail = "forgot the steps; the next launch has the original command"
    return Update(instance, None, Reason.RESET, detail)


def pin(instance: InstanceState, event: PinAsked, now: float) -> Update:
    history, at_fault = (
        pins.pin(event.step, each, instance.command, instance.settings)
        for each in (instance.history, instance.history_at_fault)
    )
    instance = replace(instance, history=history, history_at_fault=at_fault)
    detail = f"pinned {event.step}: every launch from now on has it, and no trial leaves it out"
    return Update(instance, None, Reason.PINNED, detail)


def unpin(instance: InstanceState, event: UnpinAsked, now: float) -> Update:
    history, at_fault = (
        pins.unpin(event.step, each) for each in (instance.history, instance.history_at_fault)
    )
    instance = replace(instance, history=history, history_at_fault=at_fault)
    detail = f"gave up {event.step}: the next launch does not have it"
    return Update(instance, None, Reason.UNPINNED, detail)


def lift_refusals(instance: InstanceState, event: LiftRefusalsAsked, now: float) -> Update:
    detail = "no request is refused any more; the engine's flags do not change"
    return Update(instance, None, Reason.REFUSALS_LIFTED, detail)


def begin_drill(instance: InstanceState, event: DrillAsked, now: float) -> Update:
    instance, detail = (
        replace(instance, drill=event.drill),
        f"injecting a {event.drill} for a drill",
    )
    return Update(instance, Inject(event.drill), Reason.DRILL_BEGUN, detail)


def miss_drill(instance: InstanceState, event: DrillMissed, now: float) -> Update:
    detail = f"the drill's {instance.drill} was not detected, and the drill is over"
    return Update(replace(instance, drill=None), None, Reason.DRILL_MISSED, detail)


def drain(instance: InstanceState, event: StopAsked, now: float) -> Update:
    instance = recovery.count_stable_time(instance, now)
    may_have_requests = instance.ready_at is not None and instance.remedy is None
    effect = Terminate(drain=may_have_requests, graceful=True, is_final=True)
    detail = f"{event.signal}: letting requests finish, then stopping the engine"
    return Update(replace(instance, substate=SubState.DRAINING), effect, Reason.STOP_ASKED, detail)


def kill(instance: InstanceState, event: StopAsked, now: float) -> Update:
    reason = Reason.HURRIED if instance.substate is SubState.DRAINING else Reason.STOP_ASKED
    detail = f"{event.signal}: killing what is left of the engine"
    instance = replace(instance, substate=SubState.KILLING)
    return Update(instance, Terminate(is_final=True), reason, detail)


def stop(instance: InstanceState, event: Terminated | StopAsked, now: float) -> Update:
    detail = "stopped"
    if isinstance(event, Terminated) and event.survivors:
        detail = f"stopped, but {recovery.describe_survivors(event)}"
    instance = replace(instance, substate=SubState.STOPPED)
    return Update(instance, Exit(ExitCode.OK), Reason.STOPPED, detail)
