"""The transitions from a launch, through a fault, to the next launch or to giving up.

`core.remedy` chooses the remedy. The handlers here only apply it.
"""

from dataclasses import replace

from vllm_supervisor.core.machine.events import (
    BackoffOver,
    Diagnose,
    Diagnosed,
    Event,
    Exit,
    Faulted,
    Launch,
    Observe,
    Ready,
    StartMode,
    Terminate,
    Terminated,
    Wait,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState, Update
from vllm_supervisor.core.remedy import cure
from vllm_supervisor.core.remedy.choose import choose_remedy, roll_back, without_remedy
from vllm_supervisor.core.remedy.plans import Failure
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.faults import Trigger
from vllm_supervisor.model.names import Action, Reason
from vllm_supervisor.model.text import duration

_RUNGS_KEPT_BY_LAUNCH = 9


def launch(instance: InstanceState, reason: Reason, detail: str, now: float) -> Update:
    history = instance.history
    instance = replace(
        instance, substate=SubState.STARTING, running=history.rungs, launched_at=now, ready_at=None
    )
    if changes := instance.changes:
        detail += f", changed: {'; '.join(changes)}"
    elif reason is Reason.RELAUNCHED and not instance.role.setup:
        detail += ", with the original command"
    if history.on_trial:
        detail += f"; trying without {history.on_trial}"
    command = instance.command_with(instance.running)
    effect = Launch(command, reason is Reason.RELAUNCHED, instance.cold_retry, instance.role.sleeps)
    return Update(replace(instance, cold_retry=None), effect, reason, detail)


def serve(instance: InstanceState, event: Ready, now: float) -> Update:
    detail = f"serving, {duration(now - instance.launched_at)} after the launch"
    if instance.substate is SubState.OBSERVING:
        detail = "serving again, by itself"
        instance = replace(instance, history=instance.history_at_fault)
    elif instance.ready_at is not None:
        detail = "serving, after its sleep"
    instance = replace(_at_version(instance, event.version), model=event.model)
    history = instance.history
    if not instance.next_launch_differs:
        history = cure.after_start(history.served())
    for rung in cure.newly_proven(instance.history, history):
        detail += f"; {rung} cured the {rung.cause} that had ended a start"
    # Alerts compare a start with this figure, and the next start may be a cold one.
    if instance.ready_at is None and event.start is StartMode.COLD:
        history = replace(history, usual_start=round(now - instance.launched_at, 1))
    instance = replace(instance, substate=SubState.SERVING, history=history, drill=None)
    instance = replace(instance, remedy=None, ready_at=now, counted_until=now, is_stalled=False)
    return Update(instance, None, Reason.READY, detail)


def diagnose(instance: InstanceState, event: Faulted, now: float) -> Update:
    symptom = event.symptom
    instance = replace(
        instance,
        substate=SubState.DIAGNOSING,
        failed_at=now - symptom.unnoticed_for,
        drill=instance.drill if instance.is_serving else None,
    )
    return Update(instance, Diagnose(symptom), symptom.reason, symptom.detail, symptom)


def apply_remedy(instance: InstanceState, event: Diagnosed, now: float) -> Update:
    ready_at = instance.failed_at if instance.ready_at is None else instance.ready_at
    served_for = max(0.0, instance.failed_at - ready_at)
    instance = reset_failure_count(_at_version(instance, event.version), served_for)
    # A real fault can come in the middle of a drill.
    drill = instance.drill if Trigger.DRILL in event.diagnosis.kind.traits.triggers else None
    failure = Failure(
        event.diagnosis,
        instance.command,
        instance.settings,
        instance.history,
        event.reached,
        since_launch=instance.failed_at - instance.launched_at,
        served_for=served_for,
        was_reset=instance.next_launch_differs,
    )
    rungs = instance.rungs_by_launch
    if instance.role.is_reloading:
        remedy = roll_back(failure)
    elif instance.role.is_secondary:
        remedy = without_remedy(failure)
    else:
        remedy = choose_remedy(failure, drill is not None, event.suspect, dict(rungs))
    if remedy.reason is Reason.DEGRADE:
        rungs = (*rungs, (instance.launch, remedy.history.rungs[-1]))[-_RUNGS_KEPT_BY_LAUNCH:]
    instance = replace(
        instance,
        history=remedy.history,
        history_at_fault=instance.history,
        remedy=remedy,
        drill=drill,
        rungs_by_launch=rungs,
    )
    update, detail = terminate(instance), remedy.detail
    if instance.is_passive and not (event.has_exited or instance.role.is_reloading):
        update = Update(replace(instance, substate=SubState.OBSERVING), Observe())
        if not instance.settings.observe_only:
            detail = f"paused, so leaving the engine alone; on resume: {detail}"
    return Update(
        update.instance,
        update.effect,
        remedy.reason,
        detail,
        diagnosis=remedy.fault,
        poison_request=remedy.poison_request,
    )


def end_observation(instance: InstanceState, event: Faulted, now: float) -> Update:
    """The failed engine that was left alive has exited."""
    return terminate(instance)._replace(reason=Reason.EXITED, detail=event.symptom.detail)


def terminate(instance: InstanceState) -> Update:
    assert instance.remedy is not None
    effect = Terminate(is_final=instance.remedy.action is Action.STOP and instance.role.may_give_up)
    return Update(replace(instance, substate=SubState.TERMINATING), effect)


def recover(instance: InstanceState, event: Terminated, now: float) -> Update:
    assert instance.remedy is not None
    settings, failures = instance.settings, instance.history.failures
    if event.survivors:
        return give_up(instance, Reason.SURVIVORS, f"gave up: {describe_survivors(event)}")
    if instance.role.setup:  # The operator has asked for this launch, and it is a different one.
        return relaunch(instance, event, now)
    if instance.paused:
        return _stay_down(instance)
    if instance.remedy.action is Action.STOP:
        return give_up(instance, Reason.GAVE_UP, "gave up; the engine's processes are gone")
    if instance.next_launch_differs or not instance.role.may_launch:
        return relaunch(replace(instance, backoffs=0), event, now)
    if instance.drill or (failures <= 1 and not instance.remedy.needs_time):
        return relaunch(instance, event, now)
    # The exponent is capped so that a huge max-restarts cannot overflow a float.
    delay = min(settings.backoff * 2 ** min(instance.backoffs, 32), settings.max_backoff)
    detail = f"waiting {duration(delay)} after failure {failures} in a row"
    instance = replace(instance, substate=SubState.BACKOFF, backoffs=instance.backoffs + 1)
    return Update(instance, Wait(delay), Reason.BACKING_OFF, detail)


def end_backoff(instance: InstanceState, event: BackoffOver, now: float) -> Update:
    return _stay_down(instance) if instance.paused else relaunch(instance, event, now)


def relaunch(instance: InstanceState, event: Event, now: float) -> Update:
    if isinstance(event, Terminated) and event.survivors:
        return give_up(instance, Reason.SURVIVORS, f"gave up: {describe_survivors(event)}")
    if instance.role.waits_for_nodes:
        detail = "this node is clean, and waits for the others"
        return Update(
            replace(instance, substate=SubState.DOWN), None, Reason.WAITING_FOR_NODES, detail
        )
    if not instance.role.may_launch:
        return Update(replace(instance, substate=SubState.DOWN))
    return launch_next(instance, event, now)


def launch_next(instance: InstanceState, event: Event, now: float) -> Update:
    role = instance.role
    instance = instance.with_setup(role.setup) if role.setup else instance
    failures, budget = instance.history.failures, instance.settings.max_restarts
    is_counted = 0 < failures <= budget and not (instance.drill or role.is_secondary)
    reason = Reason.RELAUNCHED
    detail = f"restart {failures} of {budget}" if is_counted else "restarting"
    if instance.launch == 0:
        what = "on all nodes" if role.waits_for_nodes else "the second engine"
        reason, detail = Reason.LAUNCHED, f"launching {what}"
    if instance.cold_retry:
        reason, detail = Reason.LAUNCHED, "launching again on all nodes, without a spare"
    if role.setup and not role.is_secondary:
        detail = f"launching with the {'new' if role.is_reloading else 'last good'} arguments"
    number = instance.launches + 1
    return launch(replace(instance, launch=number, launches=number), reason, detail, now)


def try_again(instance: InstanceState, event: BackoffOver, now: float) -> Update:
    if instance.paused:
        return Update(instance, Wait(instance.settings.stay_retry_interval))
    # A process that outlived SIGKILL may still be there, so the kill is repeated first.
    instance = replace(instance, substate=SubState.RESTARTING)
    detail = "trying again, since on-give-up is stay"
    return Update(instance, Terminate(), Reason.TRYING_AGAIN, detail)


def give_up(instance: InstanceState, reason: Reason, detail: str) -> Update:
    """The record repeats the diagnosis, so that it is the last thing on the screen."""
    if not instance.role.may_give_up:
        detail = f"{detail}; the other engine goes on alone"
        return Update(
            replace(instance, substate=SubState.DOWN), None, Reason.STANDBY_MISSING, detail
        )
    instance, interval = (
        replace(instance, substate=SubState.FAILED),
        instance.settings.stay_retry_interval,
    )
    if instance.stays:
        detail += f"; trying again in {duration(interval)}"
        return Update(instance, Wait(interval), reason, detail, diagnosis=instance.fault)
    effect = Exit(instance.remedy.exit_code if instance.remedy else ExitCode.GAVE_UP)
    return Update(instance, effect, reason, detail, diagnosis=instance.fault)


def reset_failure_count(instance: InstanceState, served_for: float) -> InstanceState:
    """Serving for long enough makes the next fault the first in a row, and later not a repeat."""
    if served_for >= instance.settings.stable_after:
        instance = replace(instance, history=replace(instance.history, failures=0), backoffs=0)
    if max(served_for, instance.history.stable_for) >= instance.settings.rare_fault_after:
        instance = replace(instance, history=replace(instance.history, last_kind=None))
    return instance


def count_stable_time(instance: InstanceState, now: float) -> InstanceState:
    """Add the time since the last count to the time that these steps have served."""
    history = instance.history
    # When nothing is left to expire, counting on would only keep the disk busy.
    is_counting = (
        history.on_trial
        or history.last_kind
        or history.until_trial(instance.settings)
        or (history.rungs and not history.stable_for)
    )
    is_stable = instance.is_serving and not (instance.next_launch_differs or instance.bad_output)
    if is_counting and is_stable:
        history = replace(history, stable_for=history.stable_for + now - instance.counted_until)
    return replace(instance, history=history, counted_until=now)


def describe_survivors(event: Terminated) -> str:
    return f"these processes outlived SIGKILL: {', '.join(event.survivors)}"


def _at_version(instance: InstanceState, version: str | None) -> InstanceState:
    command, history = instance.command.at_version(version), instance.history.at_version(version)
    return replace(instance, command=command, history=history)


def _stay_down(instance: InstanceState) -> Update:
    detail = "the engine is down, and stays so until `resume`"
    return Update(replace(instance, substate=SubState.PAUSED), None, Reason.HELD, detail)
