"""The records that describe a fault and the decisions about it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Action, Drill, Phase, Reason, State

DRILL_FACT = "drill"


class LinePattern(Protocol):
    """A compiled regular expression, or one whose time is limited."""

    @property
    def pattern(self) -> str: ...

    def search(self, line: str, /) -> re.Match[str] | None: ...


@dataclass(frozen=True)
class SiteRule:
    """An operator's own rule: what a line of the log means, and what cures it."""

    name: str
    pattern: LinePattern
    kind: FaultKind
    flags: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """Totals over the processes of a launch."""

    io_bytes: int
    memory_bytes: int
    compiler_running: bool


@dataclass(frozen=True)
class Generation:
    """The tokens that an engine has generated for its clients in some period."""

    tokens: float
    seconds: float
    """The time that the requests waited for these tokens, added up over the requests."""
    load: float
    """The mean number of requests that ran at once."""

    def __post_init__(self) -> None:
        figures = (self.tokens, self.seconds, self.load)
        if self.load < 1 or not all(1e-9 < figure < 1e15 for figure in figures):
            raise ValueError("a figure is out of range")


@dataclass(frozen=True)
class Symptom:
    """The proof that a launch failed. It comes from a process or a probe, never from log text."""

    reason: Reason
    detail: str
    unnoticed_for: float = 0.0
    """Seconds for which the engine had been down when the proof came."""
    oom_killed: bool = False
    """The kernel killed a process of our cgroup for memory, since the engine last worked."""


@dataclass(frozen=True)
class PoisonRequest:
    """A request that crashed the engine alone, on settings on which other requests complete."""

    fingerprint: str
    shape: str
    launches: tuple[int, ...]
    """The launches that failed with it in flight."""
    is_one_of_many: bool
    """True if so many requests have done this that the fault is more likely the engine's."""


@dataclass(frozen=True)
class ReplicaStatus:
    url: str
    ready: bool
    problem: str | None


@dataclass(frozen=True)
class Diagnosis:
    kind: FaultKind
    phase: Phase | None
    root_cause: str | None
    line: int | None
    explanation: str
    advice: tuple[str, ...]
    curable: bool = True
    """False when the same launch would fail in the same way."""
    action: Action = Action.NONE
    facts: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    attachment: str | None = None
    """The end of another log that holds the reason."""

    @property
    def libraries(self) -> tuple[str, ...]:
        """The optional libraries that the error points to, with the likeliest first."""
        names = (str(self.facts.get(fact, "")) for fact in ("library", "other_libraries"))
        return tuple(filter(None, ",".join(names).split(",")))

    def with_libraries(self, names: Sequence[str]) -> "Diagnosis":
        named = {"library": "".join(names[:1]), "other_libraries": ",".join(names[1:])}
        facts = {**self.facts, **named}
        return replace(self, facts={k: v for k, v in facts.items() if v or k not in named})


@dataclass(frozen=True)
class Transition:
    """One decision of the state machine. The log, the status and the metrics all report it."""

    at: float
    launch: int
    state: State
    reason: Reason
    detail: str
    steps: tuple[str, ...]
    symptom: Symptom | None = None
    diagnosis: Diagnosis | None = None
    drill: Drill | None = None
    """The drill that caused the fault, if one did."""
    poison_request: PoisonRequest | None = None
    """The request that is refused from now on."""
    is_of_standby: bool = False
    """True if the launch took no requests, and another engine did. `state` is the service's."""
    is_recovering: bool = False
    """True while a failed engine is being diagnosed or restarted, even if another one serves."""
    stalled_for: float = 0.0
    """In the record of a stall, for how long the engine had made no progress."""

    @property
    def new_fault(self) -> Diagnosis | None:
        """Return the diagnosis, unless this is the record of giving up, which only repeats it."""
        return None if self.state is State.FAILED else self.diagnosis


def plain_diagnosis(
    kind: FaultKind, phase: Phase | None, cause: str | None, line: int | None = None
) -> Diagnosis:
    """Return a diagnosis with the general explanation and advice of its kind."""
    traits = kind.traits
    return Diagnosis(kind, phase, cause, line, traits.explanation, traits.advice, traits.is_curable)


def as_drill(fault: Diagnosis, drill: Drill) -> Diagnosis:
    """The cause of a drill's fault is known, so there is nothing to look for."""
    explanation = f"This was a drill: the supervisor itself caused the {drill}."
    facts = {**fault.facts, DRILL_FACT: str(drill)}
    return replace(fault, explanation=explanation, advice=(), facts=facts)
