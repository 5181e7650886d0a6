"""The transitions while the engine serves: time passes, or a check has a result."""

from dataclasses import replace

from vllm_supervisor.core.machine import commands, recovery
from vllm_supervisor.core.machine.events import (
    CureConfirmed,
    Faulted,
    OutputChecked,
    Progressed,
    SpeedMeasured,
    Stalled,
    Tick,
)
from vllm_supervisor.core.machine.state import InstanceState, Update
from vllm_supervisor.core.remedy import cure
from vllm_supervisor.core.remedy.gap import GAP_HALVES_AFTER
from vllm_supervisor.core.remedy.history import changes_of
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase, Reason
from vllm_supervisor.model.records import Symptom, plain_diagnosis
from vllm_supervisor.model.text import duration


def pass_time(instance: InstanceState, event: Tick, now: float) -> Update:
    assert instance.ready_at is not None
    served_for = now - instance.ready_at
    instance = recovery.count_stable_time(recovery.reset_failure_count(instance, served_for), now)
    instance = _age_gap(instance, now)
    history, settings = instance.history, instance.settings

    if (lifted := history.on_trial) and history.stable_for >= settings.retry_faster_after:
        instance = replace(instance, history=replace(history, on_trial=None, failed_trials=0))
        return Update(instance, None, Reason.TRIAL_PASSED, f"stable without {lifted}")
    may_restart = event.in_retry_window and not (instance.is_passive or instance.drill)
    if may_restart and (left_out := history.for_planned_start(settings)) != history:
        detail = f"restarting in retry-faster-window, to try without {left_out.on_trial}"
        return commands.planned_restart(instance, Reason.RETRY_WINDOW, detail)
    return _credit_time(instance, served_for)


def _age_gap(instance: InstanceState, now: float) -> InstanceState:
    if now - max(instance.gap_aged_at, instance.launched_at) < GAP_HALVES_AFTER:
        return instance
    history = replace(instance.history, gap=instance.history.gap.halved())
    return replace(instance, history=history, gap_aged_at=now)


def _credit_time(instance: InstanceState, served_for: float) -> Update:
    if instance.next_launch_differs or instance.bad_output:
        return Update(instance)
    history = cure.after_serving(instance.history, served_for, instance.settings)
    if not (proven := cure.newly_proven(instance.history, history)):
        return Update(instance)
    cures = "; ".join(f"{rung} cured the {rung.cause}" for rung in proven)
    detail = f"{cures}: the engine has served for {duration(served_for)} without a fault"
    return Update(replace(instance, history=history), None, Reason.CURE_FOUND, detail)


def confirm_cure(instance: InstanceState, event: CureConfirmed, now: float) -> Update:
    if instance.next_launch_differs or not (found := cure.after_request(instance.history)):
        return Update(instance)
    history, rung = found
    detail = f"{rung} cured a reproducible {rung.cause}: the request that caused it has completed"
    return Update(replace(instance, history=history), None, Reason.CURE_CONFIRMED, detail)


def record_speed(instance: InstanceState, event: SpeedMeasured, now: float) -> Update:
    speeds = instance.history.speeds.adding(event.generation, changes_of(instance.running))
    return Update(replace(instance, history=replace(instance.history, speeds=speeds)))


def begin_stall(instance: InstanceState, event: Stalled, now: float) -> Update:
    if instance.is_stalled:
        return Update(instance)
    hang = duration(instance.settings.hang_timeout)
    detail = f"no progress for {duration(event.seconds)}; the engine counts as hung after {hang}"
    return Update(replace(instance, is_stalled=True), None, Reason.STALLED, detail)


def note_progress(instance: InstanceState, event: Progressed, now: float) -> Update:
    gap = instance.history.gap.after(event.gap, changes_of(instance.running), instance.settings)
    after = replace(instance, history=replace(instance.history, gap=gap), is_stalled=False)
    if not instance.is_stalled:
        return Update(after)
    detail = "the engine makes progress again"
    if after.stall_timeout != instance.stall_timeout:
        detail += f"; failover-after is now {duration(after.stall_timeout or 0)}"
    return Update(after, None, Reason.STALL_ENDED, detail)


def judge_output(instance: InstanceState, event: OutputChecked, now: float) -> Update:
    problem = event.problem
    if problem and instance.settings.on_bad_output == "restart" and not instance.is_passive:
        fault = Faulted(event.launch, Symptom(Reason.BAD_OUTPUT, problem))
        return recovery.diagnose(replace(instance, bad_output=True), fault, now)
    if instance.bad_output == (problem is not None):
        return Update(instance)
    instance = replace(instance, bad_output=problem is not None)
    if problem is None:
        detail = "the engine gives good output again"
        return Update(instance, None, Reason.GOOD_OUTPUT_SEEN, detail)
    found = instance.command.advise(plain_diagnosis(FaultKind.BAD_OUTPUT, Phase.SERVING, problem))
    detail = "the engine gives bad output, and is left running"
    return Update(instance, None, Reason.BAD_OUTPUT_SEEN, detail, diagnosis=found)
