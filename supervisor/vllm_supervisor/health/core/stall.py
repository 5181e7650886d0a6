"""Notices that an engine has stood still for unusually long, well before a hang is proven."""

from vllm_supervisor.health.core.hang import HangDetector

_SHORTEST_GAP = 0.5
"""A shorter gap is not reported. It could never lengthen the timeout."""


class StallDetector:
    def __init__(self, precision: float) -> None:
        """Progress is seen up to `precision` seconds late, and that time is not part of a gap."""
        self.is_stalled = False
        self.without_progress = 0.0
        self._precision = precision
        self._is_normal = True

    def see(self, hang: HangDetector | None, timeout: float, gap_in_a_stream: float) -> float:
        """Return the length of a normal gap that has just ended, or 0.

        A compilation happens once, and so its length says nothing of later gaps.
        """
        if hang and hang.waited < timeout / 4:  # Until a probe is slow, the engine may be idle.
            hang = None
        before, self.without_progress = self.without_progress, hang.without_progress if hang else 0
        has_moved = self.without_progress < before
        gap = max(gap_in_a_stream, before - self._precision if has_moved else 0.0)
        was_normal, self._is_normal = self._is_normal, not (hang and hang.has_compiled)
        self.is_stalled = self.without_progress >= timeout
        return round(gap, 1) if was_normal and gap >= _SHORTEST_GAP else 0.0
