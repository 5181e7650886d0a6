"""Tells a busy engine from a hung one, while a probe waits for its answer.

The engine is hung after `timeout` seconds without progress. A sign of activity, such as a running
compiler, extends that time, but only up to `cap`. CPU use counts as neither, because a hung
collective operation spins.
"""

from vllm_supervisor.health.core.progress import EngineSample, Sample
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.model.text import duration

_SHORTEST_PROOF = 5.0
_GAPS_FOR_A_PROOF = 5


class HangDetector:
    """Judges one period in which no probe was answered."""

    def __init__(self, timeout: float, cap: float, probed_engine: str | None = None) -> None:
        self._probed_engine = probed_engine
        self._timeout = timeout
        self._cap = max(cap, timeout)
        self.length = self.waited = 0.0
        """`length` also has the time for which the engine had stood still before the probe."""
        self.has_stats = self.has_compiled = False
        self.clients_waiting = False
        """Without statistics, other clients' requests may be what the probe is queued behind."""
        self._engines: dict[str, EngineSample] = {}
        self._moved_at: dict[str, float] = {}
        self._active_at = self._delivered_at = 0.0
        self._cache_stamp: float | None = None

    def advance(self, seconds: float) -> None:
        self.length += seconds
        self.waited += seconds

    def begin_earlier(self, seconds: float) -> None:
        """The probe itself always gets at least half of the timeout."""
        self.length += min(seconds, self._timeout / 2)

    def see_metrics(self, sample: Sample) -> bool:
        """Take a sample, and say whether some engine has worked since the one before."""
        moved = False
        for name, engine in sample.engines.items():
            worked = self._engines.get(name, engine).counters != engine.counters
            moved |= worked
            if worked or engine.asleep:
                self._moved_at[name] = self.length
        self._engines, self.has_stats = sample.engines, sample.has_stats
        return moved

    def see_delivery(self) -> None:
        """A client has got something from the engine."""
        self._delivered_at = self.length

    def see_compile_caches(self, stamp: float) -> None:
        if self._cache_stamp not in {None, stamp}:
            self.note_compiler()
        self._cache_stamp = stamp

    def note_compiler(self) -> None:
        self.has_compiled = True
        self.note_activity()

    def note_activity(self) -> None:
        self._active_at = self.length

    @property
    def is_delivering(self) -> bool:
        """While clients get tokens, no other sign is worth its cost."""
        return self._delivered_at > 0 and self.length - self._delivered_at < self._timeout / 6

    @property
    def without_progress(self) -> float:
        """Seconds for which the engine that may hold the probe has stood still.

        Among data-parallel engines, an empty one may rightly stand still while the probe waits in
        another's queue. With no queue anywhere it is a suspect too, as a hang can freeze the
        request gauges at 0.
        """
        any_queue = any(engine.waiting for engine in self._engines.values())
        suspects = (
            name
            for name, engine in self._engines.items()
            if name == self._probed_engine or engine.running or engine.waiting or not any_queue
        )
        moved_at = min((self._moved_at.get(name, 0.0) for name in suspects), default=0.0)
        return self.length - max(moved_at, self._delivered_at)

    def verdict_after_error(self, longest_gap: float) -> Symptom | None:
        """A rank has failed, so the others most likely wait for it. A short proof is enough."""
        still = min(self.without_progress, self.waited)
        proof = max(_SHORTEST_PROOF, _GAPS_FOR_A_PROOF * longest_gap)
        if still < proof or self._was_active_within(proof):
            return None
        detail = f"a rank has logged an error, and no probe was answered for {duration(still)}"
        return Symptom(Reason.HUNG, detail, unnoticed_for=self.without_progress)

    def verdict(self) -> Symptom | None:
        still = self.without_progress
        is_active = self._was_active_within(self._timeout)
        if still < (self._cap if is_active else self._timeout):
            return None
        detail = f"no answer to a probe and no progress for {duration(still)}"
        return Symptom(Reason.HUNG, detail, unnoticed_for=still)

    def _was_active_within(self, seconds: float) -> bool:
        may_be_queued = self.clients_waiting and not self.has_stats
        return may_be_queued or self.length - self._active_at < seconds
