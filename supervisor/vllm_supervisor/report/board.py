"""The running totals behind /status and /metrics."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass

from vllm_supervisor.core.life import Lifecycle
from vllm_supervisor.vocabulary import (
    Diagnosis,
    Kind,
    Outcome,
    Phase,
    Reason,
    StartupPhase,
    State,
    Transition,
)


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(frozen=True)
class EngineView:
    """The current launch, as it is right now."""

    pid: int | None = None
    version: str | None = None
    startup_phase: StartupPhase = StartupPhase.LAUNCHING
    probe_route: str | None = None
    probe_problem: str | None = None


class Board:
    def __init__(
        self,
        first: Transition,
        life: Lifecycle,
        clock: Callable[[], float],
        engine: Callable[[], EngineView],
        dropped_bytes: Callable[[], int],
        store_errors: Callable[[], int],
        hidden: Collection[str],
    ) -> None:
        self.life = life
        self.clock = clock
        self.engine = engine
        self.dropped_bytes = dropped_bytes
        self.store_errors = store_errors
        self.hidden = hidden
        self.latest = first
        self.state_since = first.at
        self.incident: str | None = None
        """The latest one's id."""
        self.last_fault: Diagnosis | None = None
        self.faults: Counter[tuple[Kind, Phase | None]] = Counter()
        self.reasons: Counter[Reason] = Counter()
        self.probes: Counter[Outcome] = Counter()
        self.probe_seconds = Histogram(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
        self.recovery_seconds = Histogram(5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
        self._down_since: float | None = None

    @property
    def ready(self) -> bool:
        return self.latest.state is State.SERVING

    @property
    def restarts(self) -> int:
        return self.latest.attempt - 1

    @property
    def startup_phase(self) -> StartupPhase | None:
        return self.engine().startup_phase if self.latest.state is State.STARTING else None

    @property
    def downtime(self) -> float:
        """Time from faults of a serving engine to its return. The first start is no outage."""
        ongoing = 0.0 if self._down_since is None else self.clock() - self._down_since
        return self.recovery_seconds.total + ongoing

    def record(self, transition: Transition) -> None:
        if self.ready and transition.symptom:
            self._down_since = transition.at - transition.symptom.unnoticed_for
        if transition.state is State.SERVING and self._down_since is not None:
            self.recovery_seconds.observe(transition.at - self._down_since)
            self._down_since = None
        if fault := transition.new_fault:
            self.last_fault = fault
            self.faults[fault.kind, fault.phase] += 1
        if transition.state is not self.latest.state:
            self.state_since = transition.at
        self.reasons[transition.reason] += 1
        self.latest = transition

    def record_probe(self, outcome: Outcome, seconds: float) -> None:
        self.probes[outcome] += 1
        if outcome is not Outcome.REFUSED:
            self.probe_seconds.observe(seconds)
