"""Probes SGLang, which answers requests before its warm-up has ended.

Its /health gives 503 in the warm-up, in a drain and during one slow step, so that proves nothing.
A failed /health also makes SGLang report itself as not ready, so it is asked only as a last resort.
"""

from vllm_supervisor.engines.openai.prober import HEALTH_GENERATE, OpenAiProber
from vllm_supervisor.engines.sglang.progress import parse_loads, parse_metrics
from vllm_supervisor.engines.sglang.server import READY
from vllm_supervisor.health.core.progress import Sample
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.model.target import Target
from vllm_supervisor.util.client import Client, Reply

_METRICS, _LOADS = "/metrics", "/v1/loads"


class SglangProber(OpenAiProber):
    def __init__(self, client: Client, target: Target, timeout: float) -> None:
        super().__init__(client, target, timeout)
        self._has_warmed_up = False

    async def check_health(self) -> ProbeResult | None:
        """When a child fails, SGLang ends itself. So only a closed port shows its death."""
        reply = await self._client.request(READY, self.timeout)
        return ProbeResult.REFUSED if reply.refused else None

    async def is_loop_alive(self) -> bool:
        if not (self._has_warmed_up and {_METRICS, _LOADS} <= self._missing):
            return False
        return bool((reply := await self._get_optional(HEALTH_GENERATE)) and reply.ok)

    async def _read_progress(self) -> Sample | None:
        """The warm-up moves the counters too, and must not count as serving."""
        if not self._has_warmed_up:
            return None
        if (page := await self._get_optional(_METRICS)) is not None:
            return parse_metrics(page.body.decode(errors="replace"))
        loads = await self._get_optional(_LOADS)
        return parse_loads(loads.json()) if loads else None

    async def _why_not_to_ask(self, in_doubt: bool) -> ProbeResult | None:
        if self._has_warmed_up:
            return await self._check_pause() if in_doubt or self._is_paused else None
        reply = await self._get_optional(READY) or await self._health()
        self.has_answered |= bool(reply.status)
        if reply.status == 503:  # It may also have gone straight into a checkpoint.
            return await self._check_pause() or ProbeResult.UNANSWERED
        if not reply.status:
            return ProbeResult.REFUSED if reply.refused else ProbeResult.UNANSWERED
        self._has_warmed_up = True
        return None

    async def _shallow(self) -> ProbeResult:
        reply = await self._health()
        if reply.refused:
            return ProbeResult.REFUSED
        return ProbeResult.UNANSWERED if reply.status in {0, 503} else ProbeResult.SHALLOW

    async def _health(self) -> Reply:
        return await self._client.request("/health", self.timeout)
