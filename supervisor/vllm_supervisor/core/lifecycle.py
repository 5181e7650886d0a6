"""The supervisor's state machine.

`step` takes an event and the time, and returns the next lifecycle, one effect and one record.
These always hold:

- A launch follows only a Cleared with no survivors, so two engines never overlap.
- Each effect supersedes the one before it, so one thing is in progress at a time.
- Once a stop is asked for, nothing is launched and the exit code is 0.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

from vllm_supervisor.command.recognise import Command
from vllm_supervisor.core import remedies
from vllm_supervisor.core.events import (
    BackoffOver,
    Clear,
    Cleared,
    Diagnose,
    Diagnosed,
    Effect,
    Event,
    Exit,
    Faulted,
    Launch,
    Ready,
    Report,
    StopAsked,
    Wait,
)
from vllm_supervisor.core.policy import Policy
from vllm_supervisor.core.steps import degraded
from vllm_supervisor.text import duration
from vllm_supervisor.vocabulary import (
    Action,
    Diagnosis,
    ExitCode,
    Reason,
    State,
    Step,
    Symptom,
    Transition,
)


class Stage(Enum):
    """The public states, with `stopping` split by what it waits for."""

    STARTING = auto()
    SERVING = auto()
    DIAGNOSING = auto()
    CLEARING = auto()
    BACKOFF = auto()
    DRAINING = auto()
    LEAVING = auto()
    STOPPED = auto()
    FAILED = auto()

    @property
    def state(self) -> State:
        return State.__members__.get(self.name, State.STOPPING)


@dataclass(frozen=True)
class Lifecycle:
    policy: Policy
    command: Command
    """The user's own. Each launch is derived from it afresh."""
    stage: Stage = Stage.STARTING
    attempt: int = 1
    steps: tuple[Step, ...] = ()
    launched_at: float = 0.0
    ready_at: float | None = None
    failed_at: float = 0.0
    failures: int = 0
    waits: int = 0
    """Backoffs so far with these settings, in this run of failures."""
    has_served: bool = False
    fault: Diagnosis | None = None
    remedy: remedies.Remedy | None = None


class Decision(NamedTuple):
    lifecycle: Lifecycle
    effect: Effect | None
    transition: Transition


class _Move(NamedTuple):
    lifecycle: Lifecycle
    effect: Effect | None
    reason: Reason
    detail: str
    symptom: Symptom | None = None
    diagnosis: Diagnosis | None = None


def begin(policy: Policy, command: Command, now: float) -> Decision:
    life = Lifecycle(policy, command, launched_at=now)
    return _record(_Move(life, Launch(command, ()), Reason.LAUNCHED, "launching the engine"), now)


def step(life: Lifecycle, event: Event, now: float) -> Decision | None:
    """Decide on an event. None means that it changes nothing."""
    if isinstance(event, Report) and event.attempt != life.attempt:
        return None
    handler = _HANDLERS.get((life.stage, type(event)))
    return _record(handler(life, event, now), now) if handler else None


def _record(move: _Move, now: float) -> Decision:
    life, effect, reason, detail, symptom, diagnosis = move
    state = life.stage.state
    record = Transition(now, life.attempt, state, reason, detail, life.steps, symptom, diagnosis)
    return Decision(life, effect, record)


def _serve(life: Lifecycle, event: Ready, now: float) -> _Move:
    detail = f"serving, {duration(now - life.launched_at)} after the launch"
    life = replace(life, stage=Stage.SERVING, ready_at=now, has_served=True)
    return _Move(life, None, Reason.READY, detail)


def _diagnose(life: Lifecycle, event: Faulted, now: float) -> _Move:
    symptom = event.symptom
    life = replace(life, stage=Stage.DIAGNOSING, failed_at=now - symptom.unnoticed_for)
    return _Move(life, Diagnose(symptom), symptom.reason, symptom.detail, symptom)


def _prescribe(life: Lifecycle, event: Diagnosed, now: float) -> _Move:
    served_for = 0.0 if life.ready_at is None else max(0.0, life.failed_at - life.ready_at)
    if served_for >= life.policy.stable_after:
        life = replace(life, failures=0, waits=0, fault=None)
    command = life.command.at_version(event.vllm_version)
    history = remedies.History(
        steps=life.steps,
        failures=life.failures + 1,
        since_launch=life.failed_at - life.launched_at,
        served_for=served_for,
        has_served=life.has_served,
        previous_kind=life.fault.kind if life.fault else None,
    )
    remedy = remedies.choose(event.diagnosis, command, history, life.policy)
    diagnosis = replace(event.diagnosis, action=remedy.action)
    life = replace(life, command=command, failures=history.failures, fault=diagnosis, remedy=remedy)
    life = replace(life, stage=Stage.CLEARING)
    clear = Clear(leaving=remedy.action is Action.STOP)
    return _Move(life, clear, remedy.reason, remedy.detail, diagnosis=diagnosis)


def _recover(life: Lifecycle, event: Cleared, now: float) -> _Move:
    assert life.remedy is not None
    if event.survivors:
        return _fail(life, Reason.SURVIVORS, f"gave up: {_unkillable(event)}")
    if life.remedy.action is Action.STOP:
        return _fail(life, Reason.GAVE_UP, "gave up; the engine's processes are gone")
    if life.remedy.action is Action.DEGRADE:
        return _relaunch(replace(life, steps=life.remedy.steps, waits=0), event, now)
    if life.failures == 1:
        return _relaunch(life, event, now)
    # The exponent is capped so that a huge max-restarts cannot overflow a float.
    delay = min(life.policy.backoff * 2 ** min(life.waits, 32), life.policy.max_backoff)
    detail = f"waiting {duration(delay)} after {life.failures} failures in a row"
    life = replace(life, stage=Stage.BACKOFF, waits=life.waits + 1)
    return _Move(life, Wait(delay), Reason.BACKING_OFF, detail)


def _relaunch(life: Lifecycle, event: Report, now: float) -> _Move:
    command = degraded(life.command, life.steps)
    changes: list[str] = []
    if command.arguments and life.command.arguments:
        changes = command.arguments.changes_from(life.command.arguments)
    detail = f"restart {life.failures} of {life.policy.max_restarts}"
    detail += f", changed: {'; '.join(changes)}" if changes else ", with the original command"
    life = replace(
        life, stage=Stage.STARTING, attempt=life.attempt + 1, launched_at=now, ready_at=None
    )
    return _Move(life, Launch(command, tuple(changes)), Reason.RELAUNCHED, detail)


def _fail(life: Lifecycle, reason: Reason, detail: str) -> _Move:
    """The record repeats the diagnosis, so that it is the last thing on the screen."""
    assert life.remedy is not None
    leave = Exit(life.remedy.exit_code)
    return _Move(replace(life, stage=Stage.FAILED), leave, reason, detail, diagnosis=life.fault)


def _drain(life: Lifecycle, event: StopAsked, now: float) -> _Move:
    detail = f"{event.signal}: asking the engine to stop"
    clear = Clear(gently=True, leaving=True)
    return _Move(replace(life, stage=Stage.DRAINING), clear, Reason.STOP_ASKED, detail)


def _leave(life: Lifecycle, event: StopAsked, now: float) -> _Move:
    reason = Reason.HURRIED if life.stage is Stage.DRAINING else Reason.STOP_ASKED
    detail = f"{event.signal}: killing what is left of the engine"
    return _Move(replace(life, stage=Stage.LEAVING), Clear(leaving=True), reason, detail)


def _stop(life: Lifecycle, event: Cleared | StopAsked, now: float) -> _Move:
    detail = "stopped"
    if isinstance(event, Cleared) and event.survivors:
        detail = f"stopped, but {_unkillable(event)}"
    return _Move(replace(life, stage=Stage.STOPPED), Exit(ExitCode.OK), Reason.STOPPED, detail)


def _unkillable(event: Cleared) -> str:
    return f"these processes outlived SIGKILL: {', '.join(event.survivors)}"


_HANDLERS: dict[tuple[Stage, type[Event]], Callable[[Lifecycle, Any, float], _Move]] = {
    (Stage.STARTING, Ready): _serve,
    (Stage.STARTING, Faulted): _diagnose,
    (Stage.STARTING, StopAsked): _drain,
    (Stage.SERVING, Faulted): _diagnose,
    (Stage.SERVING, StopAsked): _drain,
    (Stage.DIAGNOSING, Diagnosed): _prescribe,
    (Stage.DIAGNOSING, StopAsked): _leave,
    (Stage.CLEARING, Cleared): _recover,
    (Stage.CLEARING, StopAsked): _leave,
    (Stage.BACKOFF, BackoffOver): _relaunch,
    (Stage.BACKOFF, StopAsked): _stop,
    (Stage.DRAINING, Cleared): _stop,
    (Stage.DRAINING, StopAsked): _leave,
    (Stage.LEAVING, Cleared): _stop,
}
