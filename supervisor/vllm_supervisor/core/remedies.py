"""Chooses the response to a diagnosed fault."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.command.recognise import Command
from vllm_supervisor.core.policy import Policy
from vllm_supervisor.core.steps import degraded
from vllm_supervisor.text import duration
from vllm_supervisor.vocabulary import Action, Diagnosis, Kind, Phase, Reason, Step


class Rung(NamedTuple):
    steps: tuple[Step, ...]
    costly: bool


LADDER = (
    Rung((Step.SMALLER_GRAPHS, Step.SYNC_SCHEDULING), costly=False),
    Rung((Step.PIECEWISE_GRAPHS,), costly=False),
    Rung((Step.NO_SPECULATION,), costly=True),
    Rung((Step.EAGER,), costly=True),
)


@dataclass(frozen=True)
class History:
    steps: tuple[Step, ...]
    failures: int
    """In a row, counting this one."""
    since_launch: float
    served_for: float


@dataclass(frozen=True)
class Remedy:
    action: Action
    reason: Reason
    detail: str
    steps: tuple[Step, ...]
    """All the steps of the next launch, old and new."""


def choose(diagnosis: Diagnosis, command: Command, history: History, policy: Policy) -> Remedy:
    def unchanged(reason: Reason, why: str) -> Remedy:
        return Remedy(Action.RESTART, reason, f"restarting unchanged: {why}", history.steps)

    if history.failures > policy.max_restarts:
        detail = (
            f"giving up: this is failure {history.failures} in a row, "
            f"and max-restarts is {policy.max_restarts}"
        )
        return Remedy(Action.STOP, Reason.OUT_OF_RESTARTS, detail, history.steps)
    if diagnosis.kind is not Kind.DEVICE_FAULT:
        return unchanged(Reason.RESTART, "nothing points to a setting")
    if why := command.why_not_rewritable:
        return unchanged(Reason.NOT_REWRITABLE, why)

    rung = next_rung(command, history.steps)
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


def next_rung(command: Command, taken: tuple[Step, ...]) -> Rung | None:
    """The first rung that would change something, cut down to the steps that do."""
    current = degraded(command, taken)
    for rung in LADDER:
        steps = [s for s in rung.steps if s not in taken and degraded(current, [s]) != current]
        if steps:
            return rung._replace(steps=tuple(steps))
    return None
