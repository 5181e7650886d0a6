"""Defines what the health checks ask an engine. Each adapter supplies the requests."""

from typing import Protocol

from vllm_supervisor.health.core.progress import Sample
from vllm_supervisor.model.names import ProbeResult


class Prober(Protocol):
    """Probes one launch, and remembers what that launch accepts."""

    problem: str
    """Why no probe runs the model, if none does."""
    has_answered: bool
    timeout: float
    """How long a request may take. It follows hang-timeout."""

    @property
    def route_path(self) -> str | None:
        """The route on which a probe has run the model."""

    @property
    def engine(self) -> str | None:
        """The data-parallel engine that gets the next probe, or None if there is only one."""

    async def probe(self) -> ProbeResult:
        """Send the cheapest request that runs the model."""

    async def check_health(self) -> ProbeResult | None:
        """Return REFUSED, UNHEALTHY or None. A good answer proves nothing: a hang gives one too."""

    async def is_loop_alive(self) -> bool:
        """True if the engine shows that it still schedules work, however long its queue is."""

    async def sample(self) -> Sample | None:
        """Read the engine's metrics."""

    async def greedy_answer(self) -> str | None:
        """Return the text of a short greedy answer. None proves nothing."""

    async def sleep(self, timeout: float) -> str | None:
        """Make the engine give up its device memory. Return the problem if that fails."""

    async def wake(self, timeout: float) -> str | None:
        """Undo `sleep`. Return the problem if that fails."""

    async def completes_request(self, tokens: int) -> bool:
        """Send a request of ordinary size, and say whether it was answered."""
