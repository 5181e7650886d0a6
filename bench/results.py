"""What the recovery benchmark has measured."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.server import Cost


class Trial(NamedTuple):
    """Times are in seconds since the fault, and None for what never happened."""

    detected: float | None
    relaunched: float | None
    next_token: float | None
    stopped: float | None
    lost: int
    left: int
    wasted: int


@dataclass
class Results:
    window: float
    trials: dict[tuple[str, str], list[Trial]] = field(default_factory=lambda: defaultdict(list))
    """By fault and contender."""
    rates: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    costs: dict[str, Cost] = field(default_factory=dict)
    spare_delays: list[float] = field(default_factory=list)

    def by_fault(self) -> dict[str, dict[str, list[Trial]]]:
        grouped: dict[str, dict[str, list[Trial]]] = defaultdict(dict)
        for (fault, contender), trials in self.trials.items():
            grouped[fault][contender] = trials
        return grouped
