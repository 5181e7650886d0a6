"""What the proxy sees of one engine's work. The health checks of that engine read it."""

from vllm_supervisor.proxy.core.admission import AdmissionQueue
from vllm_supervisor.proxy.core.requests import PendingRequest


class EngineTraffic:
    def __init__(self, slot: int, queue: AdmissionQueue) -> None:
        self.delivered_at = 0.0
        """When the engine last gave a client something that the model had computed."""
        self.error_at = 0.0
        """When a request last met a server error, an abort or a broken connection."""
        self.longest_gap = 0.0
        """The longest pause in the middle of a stream. Whoever reads it sets it back."""
        self._slot = slot
        self._queue = queue

    def note_tokens(self, request: PendingRequest, now: float) -> None:
        """The wait for a first token may be a queue's, and a slow client's pause is its own."""
        if request.run and request.run.last_token_at:
            gap = now - max(self.delivered_at, request.waiting_since)
            self.longest_gap = max(self.longest_gap, gap)
        self.delivered_at = now

    @property
    def has_unseen_work(self) -> bool:
        """True if the engine may be busy with answers that arrive only whole."""
        runs = [request.run for request in self._queue.on_slot(self._slot) if request.run]
        is_silent = bool(runs) and not any(run.last_token_at for run in runs)
        return is_silent or self._queue.passing_to_model[self._slot] > 0

    @property
    def is_idle(self) -> bool:
        return not (any(self._queue.on_slot(self._slot)) or self._queue.passing[self._slot])
