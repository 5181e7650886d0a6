"""Finds the request that crashes the engine, in three crashes.

Everything in flight at a crash gets a strike. With two, a request runs alone. If the engine fails
then, that request is guilty. Strikes go by fingerprint, so a client's own retries add up too.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vllm_supervisor.vocabulary import Culprit

REMEMBERED_FOR = 3600.0
MOST_SUSPECTS = 10_000
_ALONE_AFTER = 2
# With this many different culprits, the fault is the engine's rather than theirs.
_A_PATTERN = 3


@dataclass
class _Record:
    attempts: list[int] = field(default_factory=list)
    at: float = 0.0


class Court:
    def __init__(self) -> None:
        self._suspects: dict[str, _Record] = {}
        self._guilty: dict[str, float] = {}

    def is_guilty(self, fingerprint: str | None, now: float) -> bool:
        since = self._guilty.get(fingerprint or "")
        return since is not None and now - since < REMEMBERED_FOR

    def must_run_alone(self, fingerprint: str | None, now: float) -> bool:
        record = self._suspects.get(fingerprint or "")
        return bool(
            record and len(record.attempts) >= _ALONE_AFTER and now - record.at < REMEMBERED_FOR
        )

    def acquit(self, fingerprint: str | None) -> None:
        self._suspects.pop(fingerprint or "", None)

    def strike(self, fingerprints: Iterable[str], attempt: int, now: float) -> None:
        for fingerprint in set(fingerprints):
            record = self._suspects.pop(fingerprint, _Record())
            earlier = record.attempts[-8:] if now - record.at < REMEMBERED_FOR else []
            self._suspects[fingerprint] = _Record([*earlier, attempt], now)
        while len(self._suspects) > MOST_SUSPECTS:
            del self._suspects[next(iter(self._suspects))]

    def convict(self, fingerprint: str, shape: str, now: float) -> Culprit:
        """The list stays short, since each entry has cost three restarts within the hour."""
        self._guilty = {f: at for f, at in self._guilty.items() if now - at < REMEMBERED_FOR}
        self._guilty[fingerprint] = now
        attempts = self._suspects.pop(fingerprint, _Record()).attempts
        return Culprit(shape, tuple(attempts), is_one_of_many=len(self._guilty) >= _A_PATTERN)
