"""Probes vLLM, which may sleep, scale or take a checkpoint, and whose /health shows its death."""

from vllm_supervisor.engines.openai.prober import HEALTH_GENERATE, OpenAiProber, is_rejection
from vllm_supervisor.engines.vllm.metrics import parse_metrics
from vllm_supervisor.health.core.progress import Sample
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.model.target import Target
from vllm_supervisor.util.client import Client, Reply
from vllm_supervisor.util.waiting import within

_CHECKPOINT_STATUS = "/checkpoint/status"
_CHECKPOINT_PAUSES = ("preparing", "prepared", "restoring")
_SCALING_ERRORS = ("The model is currently scaling", "This data-parallel rank has been retired")


class VllmProber(OpenAiProber):
    def __init__(self, client: Client, target: Target, timeout: float) -> None:
        super().__init__(client, target, timeout)
        self._last_probe_passed = False
        self._is_paused = False
        """True if the engine was scaling or in a checkpoint when it last answered."""
        self._checkpoint_failed = False

    async def probe(self) -> ProbeResult:
        # A running engine answers /checkpoint/status with 503, which would count among its errors.
        in_doubt, self._last_probe_passed = not self._last_probe_passed, False
        outcome = await self._why_not_to_ask(in_doubt) or await self._exercise()
        self._last_probe_passed = outcome is ProbeResult.PASSED
        return outcome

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

    async def _check_pause(self) -> ProbeResult | None:
        """Ask about a checkpoint. While it scales, vLLM says so on this route as on any other."""
        if _CHECKPOINT_STATUS in self._missing and not self._is_paused:
            return None
        timeout = self.timeout / 4  # The outcome must come well before the hang timeout.
        reply = await self._client.request(_CHECKPOINT_STATUS, timeout)
        if reply.refused:
            return ProbeResult.REFUSED
        if not reply.status:  # It cannot answer while a checkpoint is captured or restored.
            return ProbeResult.ASLEEP if self._is_paused else None
        if is_rejection(reply):
            self._missing.add(_CHECKPOINT_STATUS)
        state = reply.json().get("state")
        self._checkpoint_failed = state == "failed"
        if state in _CHECKPOINT_PAUSES or _is_scaling(reply):
            return await self._note_pause()
        if self._is_paused:
            self._is_paused, self._removed = False, {}
            await self._count_engines()
        return None

    async def _note_pause(self) -> ProbeResult:
        self._is_paused = True
        return await within(self.timeout / 4, self.check_health()) or ProbeResult.ASLEEP

    async def _why_not_to_ask(self, in_doubt: bool = False) -> ProbeResult | None:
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
