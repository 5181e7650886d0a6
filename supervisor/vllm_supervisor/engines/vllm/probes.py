"""Probes vLLM, which may sleep, scale or take a checkpoint, and whose /health shows its death."""

from vllm_supervisor.engines.openai.prober import HEALTH_GENERATE, OpenAiProber
from vllm_supervisor.engines.vllm.metrics import parse_metrics
from vllm_supervisor.health.core.progress import Sample
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.util.client import Reply

_SCALING_ERRORS = ("The model is currently scaling", "This data-parallel rank has been retired")


class VllmProber(OpenAiProber):
    async def sleep(self, timeout: float) -> str | None:
        """Level 1 moves the weights to host memory, and drops the KV cache."""
        reply = await self._client.request("/sleep?level=1", timeout, {})
        return None if reply.ok else f"/sleep gave {reply}"

    async def wake(self, timeout: float) -> str | None:
        reply = await self._client.request("/wake_up", timeout, {})
        return None if reply.ok else f"/wake_up gave {reply}"

    async def check_health(self) -> ProbeResult | None:
        return _death(await self._client.request("/health", self.timeout))

    async def is_loop_alive(self) -> bool:
        """Ask /health_generate, which waits in no request queue."""
        reply = await self._get_optional(HEALTH_GENERATE)
        if reply is None or self._checkpoint_failed:  # That pause would never end.
            return False
        return reply.ok or _is_sleeping(reply) or _is_scaling(reply)

    async def _read_progress(self) -> Sample | None:
        reply = await self._get_optional("/metrics")
        return self._parse(reply.body.decode(errors="replace")) if reply and reply.ok else None

    def _parse(self, page: str) -> Sample:
        return parse_metrics(page)

    def _says_paused(self, reply: Reply) -> bool:
        return _is_scaling(reply)

    async def _why_not_to_ask(self, in_doubt: bool) -> ProbeResult | None:
        """A request to a sleeping engine waits for ever, or in vLLM 0.11 crashes it."""
        if (in_doubt or self._is_paused) and (outcome := await self._check_pause()):
            return outcome
        for question in ("is_sleeping", "is_paused"):
            reply = await self._get_optional(f"/{question}")
            if reply and reply.json().get(question) is True:
                return await self.check_health() or ProbeResult.ASLEEP
            if reply and not reply.status and not reply.turned_away:
                self.problem = reply.problem
                return await self._unless_dead(ProbeResult.UNANSWERED, reply)
        return None

    async def _shallow(self) -> ProbeResult:
        reply = await self._client.request("/health", self.timeout)
        if _is_scaling(reply):
            return await self._note_pause()
        return _death(reply) or (ProbeResult.SHALLOW if reply.status else ProbeResult.UNANSWERED)

    async def _read(self, reply: Reply) -> ProbeResult:
        if _is_scaling(reply):
            return await self._note_pause()
        return ProbeResult.ASLEEP if _is_sleeping(reply) else await super()._read(reply)


def _death(health: Reply) -> ProbeResult | None:
    if health.refused:
        return ProbeResult.REFUSED
    return ProbeResult.UNHEALTHY if health.status == 503 and not _is_scaling(health) else None


def _is_scaling(reply: Reply) -> bool:
    """Up to vLLM 0.32, /health gives this answer too."""
    return reply.status == 503 and str(reply.json().get("error")).startswith(_SCALING_ERRORS)


def _is_sleeping(reply: Reply) -> bool:
    return reply.json().get("reason") == "sleeping"
