"""Chooses the response to a diagnosed fault."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.command.recognise import Command
from vllm_supervisor.core.policy import Policy
from vllm_supervisor.core.steps import degraded
from vllm_supervisor.diagnosis.facts import in_full_capture
from vllm_supervisor.text import duration
from vllm_supervisor.vocabulary import Action, Diagnosis, ExitCode, Kind, Phase, Reason, Step


class Rung(NamedTuple):
    steps: tuple[Step, ...]
    costly: bool


LADDER = (
    Rung((Step.SMALLER_GRAPHS, Step.SYNC_SCHEDULING), costly=False),
    Rung((Step.PIECEWISE_GRAPHS,), costly=False),
    Rung((Step.NO_SPECULATION,), costly=True),
    Rung((Step.EAGER,), costly=True),
)


# A launch that has served was not wrong in itself: a mount, a driver or free memory may be late.
_WRONG_IN_ITSELF = {Kind.WEIGHT_MISMATCH, Kind.MODEL_UNSUPPORTED, Kind.INVALID_CONFIG}


@dataclass(frozen=True)
class History:
    steps: tuple[Step, ...] = ()
    failures: int = 1
    """In a row, counting this one."""
    since_launch: float = 0.0
    served_for: float = 0.0
    has_served: bool = False
    """Whether any launch has."""
    previous_kind: Kind | None = None
    """Of the failure before, if this one is in a row with it."""


@dataclass(frozen=True)
class Remedy:
    action: Action
    reason: Reason
    detail: str
    steps: tuple[Step, ...]
    """All the steps of the next launch, old and new."""
    exit_code: ExitCode = ExitCode.GAVE_UP


def first_action(diagnosis: Diagnosis) -> Action:
    """The response to a first failure, for a command with nothing yet given up."""
    if diagnosis.kind is Kind.NONE:
        return Action.NONE
    if _is_hopeless(diagnosis, History()):
        return Action.STOP
    return Action.DEGRADE if diagnosis.kind is Kind.DEVICE_FAULT else Action.RESTART


def choose(diagnosis: Diagnosis, command: Command, history: History, policy: Policy) -> Remedy:
    def unchanged(reason: Reason, why: str) -> Remedy:
        return Remedy(Action.RESTART, reason, f"restarting unchanged: {why}", history.steps)

    if _is_hopeless(diagnosis, history):
        code = ExitCode.HARDWARE if diagnosis.kind is Kind.HARDWARE_FAULT else ExitCode.INCURABLE
        detail = "giving up: no restart can cure this"
        return Remedy(Action.STOP, Reason.INCURABLE, detail, history.steps, code)
    if history.failures > policy.max_restarts:
        detail = (
            f"giving up: this is failure {history.failures} in a row, "
            f"and max-restarts is {policy.max_restarts}"
        )
        return Remedy(Action.STOP, Reason.OUT_OF_RESTARTS, detail, history.steps)
    if diagnosis.kind is not Kind.DEVICE_FAULT:
        return unchanged(Reason.RESTART, f"no step answers {diagnosis.kind}")
    if why := command.why_not_rewritable:
        return unchanged(Reason.NOT_REWRITABLE, why)

    # Piecewise graphs have just been shown to work, and the rung before them keeps the FULL ones.
    at_least = Step.PIECEWISE_GRAPHS if in_full_capture(diagnosis.facts) else None
    rung = next_rung(command, history.steps)
    if rung and at_least not in rung.steps:
        after = next_rung(command, history.steps + rung.steps)
        if after and at_least in after.steps:
            rung = after._replace(steps=rung.steps + after.steps)
    if rung is None:
        return unchanged(Reason.LADDER_EXHAUSTED, "no safer setting is left")
    names = " and ".join(rung.steps)
    came_late = diagnosis.phase is Phase.SERVING and (
        history.served_for >= policy.rare_fault_after
        or (rung.costly and history.since_launch > policy.costly_steps_within)
    )
    if came_late:
        why = f"a fault after {duration(history.since_launch)} is too rare to be worth {names}"
        return unchanged(Reason.RARE_FAULT, why)
    steps = history.steps + rung.steps
    return Remedy(Action.DEGRADE, Reason.DEGRADE, f"restarting with {names}", steps)


def _is_hopeless(diagnosis: Diagnosis, history: History) -> bool:
    # Log text alone never makes us give up on an engine that was serving.
    is_final = not diagnosis.curable and diagnosis.phase is not Phase.SERVING
    if diagnosis.kind is Kind.HARDWARE_FAULT:
        return is_final or history.previous_kind is Kind.HARDWARE_FAULT
    return is_final and (not history.has_served or diagnosis.kind in _WRONG_IN_ITSELF)


def next_rung(command: Command, taken: tuple[Step, ...]) -> Rung | None:
    """The first rung that would change something, cut down to the steps that do."""
    current = degraded(command, taken)
    for rung in LADDER:
        steps = [s for s in rung.steps if s not in taken and degraded(current, [s]) != current]
        if steps:
            return rung._replace(steps=tuple(steps))
    return None
