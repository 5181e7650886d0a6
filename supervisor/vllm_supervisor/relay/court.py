"""Finds the request that crashes the engine, in three crashes.

Everything in flight at a crash gets a strike. With two, a request is tried: it runs without the
other suspects, for longer than it had run at those crashes. If the engine fails then, it is guilty.
Strikes go by fingerprint, so a client's own retries add up too.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_supervisor.vocabulary import Culprit

REMEMBERED_FOR = 3600.0
MOST_SUSPECTS = 10_000
_TRIED_AFTER = 2
_SHORTEST_TRIAL = 1.0
# With this many different culprits, the fault is the engine's rather than theirs.
_A_PATTERN = 3


@dataclass(frozen=True)
class _Record:
    attempts: tuple[int, ...] = ()
    at: float = 0.0
    age: float = 0.0
    """How long it had run when the engine last failed."""


class Court:
    def __init__(self) -> None:
        self._suspects: dict[str, _Record] = {}
        self._guilty: dict[str, float] = {}

    def is_guilty(self, fingerprint: str | None, now: float) -> bool:
        since = self._guilty.get(fingerprint or "")
        return since is not None and now - since < REMEMBERED_FOR

    def trial_length(self, fingerprint: str | None, now: float) -> float | None:
        """None unless it is a suspect."""
        record = self._suspects.get(fingerprint or "", _Record())
        if len(record.attempts) < _TRIED_AFTER or now - record.at >= REMEMBERED_FOR:
            return None
        return _SHORTEST_TRIAL + 1.5 * record.age

    def acquit(self, fingerprint: str | None) -> None:
        self._suspects.pop(fingerprint or "", None)

    def strike(self, ages: Mapping[str, float], attempt: int, now: float) -> None:
        for fingerprint, age in ages.items():
            record = self._suspects.pop(fingerprint, _Record())
            earlier = record.attempts[-8:] if now - record.at < REMEMBERED_FOR else ()
            self._suspects[fingerprint] = _Record((*earlier, attempt), now, max(0, age))
        while len(self._suspects) > MOST_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]

    def convict(self, fingerprint: str, shape: str, now: float) -> Culprit:
        """The list stays short, since each entry has cost three restarts within the hour."""
        self._guilty = {f: at for f, at in self._guilty.items() if now - at < REMEMBERED_FOR}
        self._guilty[fingerprint] = now
        attempts = self._suspects.pop(fingerprint, _Record()).attempts
        return Culprit(shape, attempts, is_one_of_many=len(self._guilty) >= _A_PATTERN)
