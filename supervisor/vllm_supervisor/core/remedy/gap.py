"""Learns how long a healthy engine can go without progress, as it does in a long prefill.

The names of the fields are keys of the stored file, so they never change.
"""

from dataclasses import dataclass, replace

from vllm_supervisor.core.command import Changes
from vllm_supervisor.model.settings import Settings

GAP_HALVES_AFTER = 24 * 3600.0
"""Without this, one frozen host would lengthen the stall timeout for ever."""
_TIMES_THE_GAP = 5
_SHORTEST_STALL = 10.0


@dataclass(frozen=True)
class Gap:
    """The longest time without progress after which the engine went on by itself."""

    seconds: float = 0.0
    changes: Changes = ()
    """The steps with which it was seen. Other steps give the engine another speed."""

    def __post_init__(self) -> None:
        if not 0 <= self.seconds < 10**12:
            raise ValueError("a time is out of range")

    def seconds_with(self, changes: Changes) -> float:
        return self.seconds if changes == self.changes else 0.0

    def after(self, seconds: float, changes: Changes, settings: Settings) -> "Gap":
        seconds = round(min(seconds, settings.hang_timeout), 1)
        return Gap(seconds, changes) if seconds > self.seconds_with(changes) else self

    def halved(self) -> "Gap":
        return replace(self, seconds=round(self.seconds / 2, 1))


def stall_timeout(settings: Settings, longest_gap: float) -> float | None:
    """Only the proxy can move requests, so without it there is no such timeout."""
    if not settings.proxy or settings.failover_after == "off":
        return None
    if settings.failover_after == "auto":
        return max(_SHORTEST_STALL, _TIMES_THE_GAP * longest_gap)
    return settings.failover_after
