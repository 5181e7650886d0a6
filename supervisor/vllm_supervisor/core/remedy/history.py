"""What recovery has learned about one command. The history is stored, and outlasts the daemon.

Steps expire through trials. A planned start leaves out the rungs that did not help, as soon as the
cure is known. A cure is left out only after those are gone, and after a stable period. If a fault
follows, the rungs come back, and the next trial waits twice as long.

The names of the fields are keys of the stored file, so they never change.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from vllm_supervisor.core.command import Change, Changes, change_by
from vllm_supervisor.core.remedy.gap import Gap
from vllm_supervisor.core.remedy.speed import Speeds
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import SHORTER_CONTEXT, SITE_RULE, CureEvidence, StartupPhase
from vllm_supervisor.model.settings import Settings

_MOST_DOUBLINGS = 5


@dataclass(frozen=True)
class Rung:
    """The changes that answered one fault."""

    changes: Changes
    cause: FaultKind
    """It is NONE for a step that the operator has forced."""
    answered_at: StartupPhase | None = None
    """How far the failed start had come. It is None if the engine was serving."""
    has_served: bool = False
    evidence: CureEvidence | None = None
    fault_after: float = 0.0
    """The longest time that a launch served before it had this fault."""
    fault_hash: int = 0
    """A hash of the fault's root cause."""
    libraries: tuple[str, ...] = ()
    """The optional libraries that the fault pointed to."""

    def __post_init__(self) -> None:
        if not 0 <= self.fault_after < 10**12:
            raise ValueError("a time is out of range")

    def has_fault_of(self, later: "Rung") -> bool:
        """True if the later rung answers this rung's fault again. A start must get no further."""
        if self.cause is not later.cause or self.cause is FaultKind.NONE:
            return False
        own = {*self.libraries, *(change.step for change in self.changes)}
        if self.libraries and later.libraries and own.isdisjoint(later.libraries):
            return False
        if later.answered_at is None:
            return self.answered_at is None
        if self.answered_at is None:  # The warm-up of the next start may meet the same error.
            return self.fault_hash == later.fault_hash != 0
        return later.answered_at.rank <= self.answered_at.rank

    def __str__(self) -> str:
        return " and ".join(change.name for change in self.changes)


@dataclass(frozen=True)
class Withdrawal:
    """A change that broke a launch, and is not taken again."""

    change: Change
    because: str
    """The root cause of that launch's failure."""

    def bars(self, change: Change) -> bool:
        """A limit bars those that are as low or lower. A higher one may have served already."""
        if change.step != self.change.step or change.step == SITE_RULE:
            return change == self.change
        limit, broken = change.value, self.change.value
        if isinstance(limit, int | float) and isinstance(broken, int | float):
            return limit <= broken
        return True


@dataclass(frozen=True)
class History:
    rungs: tuple[Rung, ...] = ()
    """The rungs for the next launch."""
    withdrawn: tuple[Withdrawal, ...] = ()
    failures: int = 0
    """The number of failures in a row."""
    last_kind: FaultKind | None = None
    last_exception: str | None = None
    """The exception that ended the last launch, if that launch never served."""
    has_served: bool = False
    stable_for: float = 0.0
    """The time served with these rungs since the last fault, added up over all launches."""
    on_trial: Rung | None = None
    """The steps that are left out to see whether they are still needed."""
    failed_trials: int = 0
    vllm_version: str | None = None
    usual_start: float = 0.0
    """The seconds that the last cold start took."""
    trial_position: int | None = None
    """Where the steps on trial stood among the rungs. None means at the end."""
    pinned: tuple[str, ...] = ()
    """The names of the steps among the rungs that the operator wants to keep."""
    speeds: Speeds = field(default_factory=Speeds)
    gap: Gap = field(default_factory=Gap)

    def __post_init__(self) -> None:
        counts = (self.failures, self.stable_for, self.failed_trials, self.usual_start)
        if not all(0 <= count < 10**12 for count in counts):
            raise ValueError("a count is out of range")

    @property
    def every_change(self) -> Changes:
        """The changes that are in force, on trial or withdrawn."""
        on_trial = self.on_trial.changes if self.on_trial else ()
        return (*changes_of(self.rungs), *on_trial, *(each.change for each in self.withdrawn))

    @property
    def unhelpful(self) -> tuple[Rung, ...]:
        """The rungs whose fault returned with them, so that a later rung had to answer it."""
        return tuple(
            rung
            for index, rung in enumerate(self.rungs)
            if not rung.evidence and any(map(rung.has_fault_of, self.rungs[index + 1 :]))
        )

    @property
    def cures(self) -> tuple[Rung, ...]:
        """The other rungs that answered a fault. One without evidence is only a likely cure.

        If the operator forced a step before there was evidence, either may be the cure.
        """
        unhelpful, causes = self.unhelpful, [rung.cause for rung in self.rungs]
        return tuple(
            rung
            for index, rung in enumerate(self.rungs)
            if rung.evidence or not (rung in unhelpful or FaultKind.NONE in causes[index:])
        )

    @property
    def next_trial(self) -> Rung | None:
        """The steps that the next trial leaves out, as one rung. They answered the same fault."""
        if unhelpful := only(self.unhelpful, self._is_unpinned):
            same = tuple(rung for rung in unhelpful if unhelpful[0].has_fault_of(rung))
            return replace(same[0], changes=changes_of(same))
        # They take turns, so that one that is still needed does not keep the others for ever.
        latest_first = only(reversed(self.rungs), self._is_unpinned)
        return latest_first[self.failed_trials % len(latest_first)] if latest_first else None

    def with_rungs(self, rungs: Iterable[Rung]) -> "History":
        """Replace the rungs. A pin ends when its step is gone."""
        rungs = tuple(rungs)
        names = {change.name for change in changes_of(rungs)}
        return replace(self, rungs=rungs, pinned=tuple(n for n in self.pinned if n in names))

    def without(self, changes: Changes) -> "History":
        """Remove these changes from the rungs, unless they are pinned."""
        rungs = only(self.rungs, lambda change: change not in changes or change.name in self.pinned)
        return replace(self, rungs=rungs)

    def served(self) -> "History":
        rungs = tuple(replace(rung, has_served=True) for rung in self.rungs)
        return replace(self, rungs=rungs, has_served=True, last_exception=None)

    def after_reset(self) -> "History":
        """Forget the steps and the failures, and keep the plain facts about the engine."""
        facts = ("has_served", "vllm_version", "usual_start", "speeds")
        return History(**{name: getattr(self, name) for name in facts})

    def at_version(self, version: str | None) -> "History":
        """Forget the steps after an upgrade. Behind a wrapper, only the log shows an upgrade."""
        if version is None or version == self.vllm_version:
            return self
        kept = History(failures=self.failures) if self.vllm_version else self
        return replace(kept, vllm_version=version)

    def until_trial(self, settings: Settings) -> float | None:
        """Return the stable time that is still needed before a trial, or None if none will come."""
        if (rung := self.next_trial) is None:
            return None
        is_replaced = any(cure.evidence and rung.has_fault_of(cure) for cure in self.cures)
        is_unhelpful = rung.changes[0] in changes_of(self.unhelpful)
        if is_unhelpful and is_replaced and not (self.failed_trials or self.on_trial):
            return 0.0
        wait = settings.retry_faster_after * (1 << min(self.failed_trials, _MOST_DOUBLINGS))
        return max(0.0, wait - self.stable_for)

    def for_planned_start(self, settings: Settings) -> "History":
        """Begin a trial if one is due. In an outage, a failed trial would double the downtime."""
        rung = self.next_trial
        if rung is None or self.on_trial or self.until_trial(settings) or not self.stable_for:
            return self
        position = next(i for i, r in enumerate(self.rungs) if rung.changes[0] in r.changes)
        history = self.without(rung.changes)
        return replace(history, on_trial=rung, trial_position=position, stable_for=0.0)

    def after_failed_trial(self, kind: FaultKind) -> "History":
        """Put the steps back. If their own fault has returned, that shows that they are needed."""
        rung = self.on_trial
        assert rung is not None
        if kind is rung.cause and rung.evidence is not CureEvidence.REQUEST:
            rung = replace(rung, evidence=CureEvidence.TRIAL)
        at = len(self.rungs) if self.trial_position is None else self.trial_position
        rungs = (*self.rungs[:at], rung, *self.rungs[at:])
        return replace(self, rungs=rungs, on_trial=None, failed_trials=self.failed_trials + 1)

    def within(self, settings: Settings) -> "History":
        """Drop the stored changes that the current settings forbid."""

        def allowed(rungs: Iterable[Rung]) -> tuple[Rung, ...]:
            return only(rungs, lambda change: is_allowed(change, settings))

        on_trial = next(iter(allowed(filter(None, [self.on_trial]))), None)
        withdrawn = tuple(w for w in self.withdrawn if is_allowed(w.change, settings))
        return replace(self, withdrawn=withdrawn, on_trial=on_trial).with_rungs(allowed(self.rungs))

    def _is_unpinned(self, change: Change) -> bool:
        return change.name not in self.pinned


def changes_of(rungs: tuple[Rung, ...]) -> Changes:
    return tuple(change for rung in rungs for change in rung.changes)


def only(rungs: Iterable[Rung], is_kept: Callable[[Change], bool]) -> tuple[Rung, ...]:
    """Return the rungs with only some of their changes. A rung that has none left is dropped."""
    cut = (replace(rung, changes=tuple(filter(is_kept, rung.changes))) for rung in rungs)
    return tuple(rung for rung in cut if rung.changes)


def is_allowed(change: Change, settings: Settings) -> bool:
    if change.step in settings.forbid_steps:
        return False
    if change.step == SHORTER_CONTEXT:
        shortest = settings.min_model_len
        return shortest is not None and int(change.value or 0) >= shortest
    return change.step != SITE_RULE or change in map(change_by, settings.rules)
