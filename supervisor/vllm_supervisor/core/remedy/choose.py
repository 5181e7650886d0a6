"""Chooses the remedy for a diagnosed fault. Nothing here applies a remedy.

Recovery cannot loop. Each remedy adds a change that is not in force, withdraws a change, ends a
trial that only a stable period can begin, or changes nothing. Each of these spends a restart.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm_supervisor.core.command import Changes, Command
from vllm_supervisor.core.remedy.cure import after_fault, rung_for
from vllm_supervisor.core.remedy.history import History, Rung, Withdrawal, changes_of, only
from vllm_supervisor.core.remedy.plans import (
    Failure,
    has_step_left,
    next_changes,
    plan_for,
    site_changes,
    targeted_changes,
)
from vllm_supervisor.core.remedy.withdrawal import changes_that_broke, without_mistaken_withdrawals
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.faults import FaultKind, Origin, Trigger
from vllm_supervisor.model.names import Action, Reason
from vllm_supervisor.model.records import Diagnosis, PoisonRequest
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.text import duration

_ADVICE_ON_A_REFUSAL = (
    "No setting cures this. Find the client that gets 422, and report its request to the "
    "engine's developers.",
    "To accept the request again before the hour is over, run `vllm-supervisor reset --refusals`.",
)


@dataclass(frozen=True)
class Remedy:
    action: Action
    reason: Reason
    detail: str
    fault: Diagnosis
    """The fault as it is reported, with the action and the advice that follow from the remedy."""
    history: History
    """The history for the next launch, whether this supervisor makes it or a later one."""
    exit_code: ExitCode = ExitCode.GAVE_UP
    needs_time: bool = False
    """True if even the first relaunch should wait."""
    poison_request: PoisonRequest | None = None
    """The request that is refused from now on."""


def choose_remedy(
    failure: Failure,
    is_drill: bool,
    suspect: PoisonRequest | None,
    rungs_by_launch: Mapping[int, Rung],
) -> Remedy:
    """Choose the remedy for one failure.

    `suspect` is a request that ran alone when the engine failed. `rungs_by_launch` has the rung
    that answered each of the latest failed launches.
    """
    failure = replace(failure, diagnosis=failure.command.advise(failure.diagnosis))
    remedy = _after_drill(failure) if is_drill else _within_budget(failure, _cure(failure))
    if suspect and _may_refuse(failure, remedy):
        remedy = _refuse(failure, remedy, suspect, rungs_by_launch)
    remedy = replace(remedy, fault=replace(remedy.fault, action=remedy.action))
    return _only_observed(failure, remedy) if failure.settings.observe_only else remedy


def without_remedy(failure: Failure) -> Remedy:
    """Answer a fault of the secondary engine. The ladder and the budget are the primary's alone."""
    fault = replace(failure.command.advise(failure.diagnosis), action=Action.RESTART)
    detail = "it will be launched again; its faults add no step, and do not count as failures"
    return Remedy(Action.RESTART, Reason.STANDBY_FAILED, detail, fault, failure.history)


def roll_back(failure: Failure) -> Remedy:
    """Answer the failed start of a reload. No step is tried, since the last good setup is sure."""
    fault = replace(failure.command.advise(failure.diagnosis), action=Action.ROLL_BACK)
    detail = "the new launch has failed, so the last good arguments and settings stay"
    return Remedy(Action.ROLL_BACK, Reason.RELOAD_FAILED, detail, fault, failure.history)


def first_action(fault: Diagnosis, command: Command, settings: Settings) -> Action:
    """Return what would be done if this were the command's first failure."""
    if fault.kind is FaultKind.NONE:
        return Action.NONE
    return _respond(Failure(fault, command, settings, History())).action


def _after_drill(failure: Failure) -> Remedy:
    detail = "restarting unchanged: a drill does not count towards max-restarts, and adds no step"
    return Remedy(Action.RESTART, Reason.DRILL, detail, failure.diagnosis, failure.history)


def _cure(failure: Failure) -> Remedy:
    return (
        _after_reset(failure)
        or _end_trial(failure)
        or _withdraw(failure)
        or _with_doubt(failure, _respond(without_mistaken_withdrawals(failure)))
    )


def _with_doubt(failure: Failure, remedy: Remedy) -> Remedy:
    return replace(remedy, history=after_fault(remedy.history, failure))


def _within_budget(failure: Failure, remedy: Remedy) -> Remedy:
    """Count the failure, and stop if this supervisor may not restart the engine again."""
    failures, budget = failure.history.failures + 1, failure.settings.max_restarts
    history = replace(
        remedy.history,
        failures=failures,
        last_kind=failure.diagnosis.kind,
        last_exception=failure.startup_exception,
        stable_for=0.0,
    )
    remedy = replace(remedy, history=history)
    if remedy.action is Action.STOP:
        return remedy
    if failure.command.needs_orchestrator(failure.settings):
        return _leave_to_orchestrator(failure, remedy)
    if failures <= budget:
        return remedy
    detail = f"giving up: this is failure {failures} in a row, and max-restarts is {budget}"
    if budget == 0:
        detail = "leaving the restart to the orchestrator, since max-restarts is 0"
    if remedy.action is Action.DEGRADE:
        is_restored = remedy.reason is Reason.TRIAL_FAILED
        rung = failure.history.on_trial if is_restored else history.rungs[-1]
        detail += f"; the next start will have {rung}"
    return replace(remedy, action=Action.STOP, reason=Reason.OUT_OF_RESTARTS, detail=detail)


def _respond(failure: Failure) -> Remedy:
    kind, exception = failure.diagnosis.kind, failure.startup_exception
    if changes := site_changes(failure) or targeted_changes(failure):
        return _degrade(failure, changes)
    if kind is FaultKind.ENGINE_CRASH and failure.history.last_exception == (exception or ""):
        return _stop(failure, "the same exception ended two starts in a row")
    if changes := next_changes(failure):
        return _degrade(failure, changes)
    if _is_incurable(failure):
        return _stop(failure, "no restart can cure this")
    if not plan_for(failure):
        return _unchanged(failure, Reason.RESTART, f"no step is needed for this {kind}")
    if not failure.command.steps:
        return _unchanged(failure, Reason.NOT_REWRITABLE, "this command's flags are not known")
    return _unchanged(failure, Reason.LADDER_EXHAUSTED, "no safer setting is left")


def _degrade(failure: Failure, changes: Changes) -> Remedy:
    settings, fault = failure.settings, failure.diagnosis
    rung = replace(rung_for(failure), changes=changes)
    is_rare = failure.served_for >= settings.rare_fault_after or (
        failure.is_costly(changes) and failure.since_launch > settings.costly_steps_within
    )
    if is_rare and not failure.at_startup:
        why = f"a fault after {duration(failure.since_launch)} is too rare to be worth {rung}"
        return _unchanged(failure, Reason.RARE_FAULT, why)
    history = replace(failure.history, rungs=(*failure.history.rungs, rung))
    return Remedy(Action.DEGRADE, Reason.DEGRADE, f"restarting with {rung}", fault, history)


def _unchanged(failure: Failure, reason: Reason, why: str) -> Remedy:
    fault, detail = failure.diagnosis, f"restarting unchanged: {why}"
    needs_time = fault.kind.traits.origin is Origin.BUSY_RESOURCE
    return Remedy(Action.RESTART, reason, detail, fault, failure.history, needs_time=needs_time)


def _stop(failure: Failure, why: str) -> Remedy:
    fault, history = failure.diagnosis, failure.history
    code = ExitCode.HARDWARE if fault.kind is FaultKind.HARDWARE_FAULT else ExitCode.INCURABLE
    # Steps with which the engine never served must not slow it down after the operator's repair.
    history = history.without(changes_of(tuple(r for r in history.rungs if not r.has_served)))
    return Remedy(Action.STOP, Reason.INCURABLE, f"giving up: {why}", fault, history, code)


def _is_incurable(failure: Failure) -> bool:
    fault = failure.diagnosis
    # Log text alone never makes us give up on an engine that was serving.
    is_final = failure.at_startup and (not fault.curable or _repeats_likely_cause(failure))
    if fault.kind is FaultKind.HARDWARE_FAULT:
        return is_final or failure.is_repeat or "xid" in fault.facts
    # If the command has served before, a mount, a driver or free memory may only be late.
    may_be_late = failure.history.has_served and fault.kind.traits.origin is not Origin.COMMAND
    return is_final and not may_be_late


def _repeats_likely_cause(failure: Failure) -> bool:
    """A cause that was only inferred is proven once the same exception has ended two starts."""
    is_same = failure.history.last_exception == (failure.startup_exception or "")
    return is_same and "inferred" in failure.diagnosis.facts


def _after_reset(failure: Failure) -> Remedy | None:
    if not failure.was_reset or failure.diagnosis.kind is FaultKind.HARDWARE_FAULT:
        return None
    detail = "restarting with other steps, since they were changed after this launch began"
    return Remedy(Action.RESTART, Reason.RESTART, detail, failure.diagnosis, failure.history)


def _end_trial(failure: Failure) -> Remedy | None:
    history, fault = failure.history, failure.diagnosis
    is_from_outside = fault.kind.traits.origin in {Origin.MACHINE, Origin.BUSY_RESOURCE}
    if (rung := history.on_trial) is None or (is_from_outside and fault.kind != rung.cause):
        return None
    history = history.after_failed_trial(fault.kind)
    wait = duration(replace(history, stable_for=0).until_trial(failure.settings) or 0)
    detail = f"restarting with {rung} again: the next trial comes after {wait} of serving"
    return Remedy(Action.DEGRADE, Reason.TRIAL_FAILED, detail, fault, history)


def _withdraw(failure: Failure) -> Remedy | None:
    if (found := changes_that_broke(failure)) is None:
        return None
    (rung, broken), history, fault = found, failure.history, failure.diagnosis
    rest = replace(rung, changes=tuple(c for c in rung.changes if c not in broken))
    rungs = tuple(rest if r is rung else r for r in history.rungs if r is not rung or rest.changes)
    withdrawn = (*history.withdrawn, *(Withdrawal(c, failure.signature) for c in broken))
    history = replace(history.with_rungs(rungs), withdrawn=withdrawn)
    detail = f"withdrawing {replace(rung, changes=broken)}, which broke the launch"

    # The fault that the rung answered is still there, and waiting for it would waste a launch.
    if not rest.changes and not rung.has_served:
        libraries = tuple(dict.fromkeys((*rung.libraries, *fault.libraries)))
        earlier = replace(
            failure,
            diagnosis=replace(fault, kind=rung.cause, curable=True).with_libraries(libraries),
            history=replace(history, last_kind=rung.cause),
        )
        changes = next_changes(earlier)
        if changes and (rung.answered_at or not failure.is_costly(changes)):
            history = replace(history, rungs=(*rungs, replace(rung, changes=changes)))
            detail += f"; restarting with {history.rungs[-1]}"
            return Remedy(Action.DEGRADE, Reason.STEP_WITHDRAWN, detail, fault, history)
    return Remedy(Action.RESTART, Reason.STEP_WITHDRAWN, detail, fault, history)


def _may_refuse(failure: Failure, remedy: Remedy) -> bool:
    """A request is refused only when no step is left to try for this fault."""
    return (
        Trigger.REQUEST in failure.diagnosis.kind.traits.triggers
        and remedy.reason not in {Reason.INCURABLE, Reason.MULTI_NODE}
        and not (failure.was_reset or has_step_left(failure))
    )


def _refuse(
    failure: Failure, remedy: Remedy, request: PoisonRequest, rungs_by_launch: Mapping[int, Rung]
) -> Remedy:
    """Refuse the request, and take back the rungs and the restarts that its crashes have cost."""
    explanation = (
        "One request crashed the engine when it ran alone under the safest settings, "
        f"and is refused: {request.shape}. {failure.diagnosis.explanation}"
    )
    fault = replace(failure.diagnosis, explanation=explanation, advice=_ADVICE_ON_A_REFUSAL)
    if request.is_one_of_many:
        return replace(remedy, fault=fault, poison_request=request)
    caused = [rung for launch, rung in rungs_by_launch.items() if launch in request.launches]
    history = failure.history
    history = replace(
        history.without(changes_of(tuple(caused))),
        failures=max(0, history.failures - (len(request.launches) - 1)),
        last_kind=None,
    )
    detail = "one request caused this, and is refused from now on; restarting"
    if caused := list(only(caused, lambda change: change.name not in history.pinned)):
        detail += f" without {' and '.join(map(str, caused))}"
    return Remedy(
        Action.RESTART, Reason.REQUEST_BLAMED, detail, fault, history, poison_request=request
    )


def _leave_to_orchestrator(failure: Failure, remedy: Remedy) -> Remedy:
    changes = _wanted_changes(failure, remedy)
    advice = f"Restart every node, with: {changes}" if changes else "Restart every node."
    return Remedy(
        Action.STOP,
        Reason.MULTI_NODE,
        "leaving the restart to the orchestrator: one node of several cannot restart alone",
        replace(remedy.fault, advice=(advice, *remedy.fault.advice)),
        remedy.history.with_rungs(()),
    )


def _only_observed(failure: Failure, remedy: Remedy) -> Remedy:
    detail = f"observe-only; otherwise it would be {remedy.detail}"
    if changes := _wanted_changes(failure, remedy):
        detail += f" ({changes})"
    history = replace(remedy.history, rungs=())
    return replace(
        remedy, action=Action.STOP, reason=Reason.OBSERVED, detail=detail, history=history
    )


def _wanted_changes(failure: Failure, remedy: Remedy) -> str:
    wanted = failure.command.with_changes(changes_of(remedy.history.rungs), failure.settings.rules)
    return "; ".join(wanted.changes_from(failure.command))
