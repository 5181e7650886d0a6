"""Asks the engine whether it works, by the cheapest request that it accepts."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.health.core import output
from vllm_supervisor.health.core.progress import EngineSample, Sample
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.model.target import Target
from vllm_supervisor.util.client import Client, Reply
from vllm_supervisor.util.waiting import within

_RETRY_REJECTED_AFTER = 60.0
_QUICK_SCRAPE = 2.0
_TOO_BUSY = {502, 503, 504}
_CHECKPOINT_STATUS = "/checkpoint/status"
_CHECKPOINT_PAUSES = ("preparing", "prepared", "restoring")


class Route(NamedTuple):
    path: str
    body: Mapping[str, object] | None


HEALTH_GENERATE = "/health_generate"


def _generating(prompt: str, tokens: int, temperature: int) -> tuple[Route, Route]:
    sampling = {"max_tokens": tokens, "temperature": temperature}
    return (
        Route(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}], **sampling}
        ),
        Route("/v1/completions", {"prompt": prompt, **sampling}),
    )


# A diffusion model refuses any other temperature.
_GENERATING = _generating("Hi", 1, temperature=1)
# A sampled answer may be empty or repeat itself by chance, so only a greedy one is judged.
_GREEDY = _generating("The days of the week are Monday,", output.TOKENS, temperature=0)
_ORDINARY_PROMPT = "Continue this list of numbers: " + ", ".join(map(str, range(1, 31)))
_ROUTES = (
    *_GENERATING,
    Route("/v1/embeddings", {"input": "Hi"}),
    Route("/classify", {"input": "Hi"}),
    Route("/pooling", {"input": "Hi"}),
    Route("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    Route(HEALTH_GENERATE, None),
)


class OpenAiProber(ABC):
    """Probes one launch, and remembers what that launch accepts."""

    def __init__(self, client: Client, target: Target, timeout: float) -> None:
        self.route: Route | None = None
        """The request that has passed before."""
        self.problem = ""
        self.has_answered = False
        self._client = client
        self._target = target
        self.timeout = timeout
        self._model = target.served_name
        self._missing: set[str] = set()
        self._rejected_until = 0.0
        self._refuses_greedy = False
        self._last_probe_passed = False
        self._is_paused = False
        """True if the engine was scaling or in a checkpoint when it last answered."""
        self._checkpoint_failed = False
        self._engines: list[str] = []
        self._removed: dict[str, EngineSample] = {}
        """The last figures of engines that were scaled away. They stay in /metrics."""
        self._turn = 0

    @property
    def route_path(self) -> str | None:
        return self.route.path if self.route else None

    @property
    def engine(self) -> str | None:
        """Each engine is probed in turn, because a load balancer would avoid a hung one."""
        return self._engines[self._turn] if len(self._engines) > 1 else None

    async def probe(self) -> ProbeResult:
        # A running engine answers /checkpoint/status with 503, which would count among its errors.
        in_doubt, self._last_probe_passed = not self._last_probe_passed, False
        outcome = await self._why_not_to_ask(in_doubt) or await self._exercise()
        self._last_probe_passed = outcome is ProbeResult.PASSED
        return outcome

    async def greedy_answer(self) -> str | None:
        route = self.route
        if route is None or route not in _GENERATING or self._refuses_greedy:
            return None
        if await self._why_not_to_ask(in_doubt=False):
            return None
        reply = await self._send(_GREEDY[_GENERATING.index(route)])
        self._refuses_greedy = reply.status == 400 and "temperature" in str(reply.json())
        return _text_of(reply.json()) if reply.ok else None

    async def completes_request(self, tokens: int) -> bool:
        if (route := self.route) is None or route.body is None:
            return False
        if route in _GENERATING:
            path, body = _generating(_ORDINARY_PROMPT, tokens, 1)[_GENERATING.index(route)]
            route = Route(path, {**(body or {}), "ignore_eos": True})
        reply = await self._send(route)
        return reply.ok and not _was_aborted(reply.json())

    async def sleep(self, timeout: float) -> str | None:
        return "this engine has no sleep mode"

    async def wake(self, timeout: float) -> str | None:
        return None

    @abstractmethod
    async def check_health(self) -> ProbeResult | None: ...

    @abstractmethod
    async def is_loop_alive(self) -> bool: ...

    @abstractmethod
    async def _read_progress(self) -> Sample | None: ...

    @abstractmethod
    async def _why_not_to_ask(self, in_doubt: bool) -> ProbeResult | None:
        """Return the outcome of a probe if no request may be sent now."""

    @abstractmethod
    async def _shallow(self) -> ProbeResult:
        """Probe an engine that accepts none of our requests."""

    async def sample(self) -> Sample | None:
        if (sample := await self._read_progress()) is None:
            return None
        engines = {name: e for name, e in sample.engines.items() if e != self._removed.get(name)}
        if self.route is not None:  # Elastic scaling changes their number.
            self._engines = sorted(engines, key=lambda name: (len(name), name))
            self._turn = self._turn if self._turn < len(engines) else 0
        return replace(sample, engines=engines)

    async def _exercise(self) -> ProbeResult:
        if (route := self.route) is not None:
            turn = self._turn
            reply = await self._send(route)
            if turn and reply.status == 400:
                await self._remove_engines_from(turn)
                turn, reply = 0, await self._send(route)
            if reply.ok and self.engine is not None:
                self._turn = (turn + 1) % len(self._engines)
            if not is_rejection(reply):
                return await self._read(reply)
            self.route, self._engines, self._removed, self._turn = None, [], {}, 0
        if asyncio.get_running_loop().time() < self._rejected_until:
            return await self._shallow()
        return await self._discover()

    async def _check_pause(self) -> ProbeResult | None:
        """Ask about a checkpoint, during which the engine takes no request."""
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
        if state in _CHECKPOINT_PAUSES or self._says_paused(reply):
            return await self._note_pause()
        if self._is_paused:
            self._is_paused, self._removed = False, {}
            await self._count_engines()
        return None

    async def _note_pause(self) -> ProbeResult:
        self._is_paused = True
        return await within(self.timeout / 4, self.check_health()) or ProbeResult.ASLEEP

    def _says_paused(self, reply: Reply) -> bool:
        """True if this is the answer that the engine gives on every route while it pauses."""
        return False

    async def _discover(self) -> ProbeResult:
        models = await self._client.request("/v1/models", self.timeout)
        self._model = _first_model(models) or self._model
        if not models.status:
            self.problem = models.problem
            if models.turned_away and self._target.tls:
                self.problem = "the TLS handshake failed; see probe-client-cert"
                return ProbeResult.SHALLOW
            return await self._unless_dead(ProbeResult.UNANSWERED, models)

        self.has_answered = True
        if self._target.crashes_on_probe:
            self.problem = "no probe is sent, because it would crash P2pNcclConnector"
            self._rejected_until = math.inf
            return await self._shallow()

        failures: list[tuple[Route, Reply]] = []
        for route in _ROUTES:
            self.problem = ""
            reply = await self._send(route)
            if not (is_rejection(reply) or _is_error(reply)):
                outcome = await self._read(reply)
                if outcome is ProbeResult.PASSED:
                    self.route, self.problem = route, ""
                    await self._count_engines()
                elif outcome is ProbeResult.UNANSWERED:
                    self.problem = f"{route.path}: {reply}"
                return outcome
            if _is_error(reply) and (death := await self.check_health()):
                return death
            failures.append((route, reply))

        route, reply = next((f for f in failures if f[1].status != 404), failures[0])
        self.problem = f"no probe is accepted; {route.path} gave {reply}"
        # The other routes are guesses, and a server may choke on a guess.
        if any(_is_error(reply) for route, reply in failures if route in _GENERATING):
            return ProbeResult.UNANSWERED
        self._rejected_until = asyncio.get_running_loop().time() + _RETRY_REJECTED_AFTER
        return await self._shallow()

    async def _count_engines(self) -> None:
        await within(_QUICK_SCRAPE, self.sample())

    async def _remove_engines_from(self, rank: int) -> None:
        """The server has refused this rank. An engine counts again once its figures change."""
        if sample := await within(_QUICK_SCRAPE, self.sample()):
            gone = self._engines[rank:]
            self._removed |= {name: e for name, e in sample.engines.items() if name in gone}
        self._engines, self._turn = self._engines[:rank], 0

    async def _read(self, reply: Reply) -> ProbeResult:
        if reply.ok and not _was_aborted(reply.json()):
            return ProbeResult.PASSED
        outcome = ProbeResult.ERROR if _is_error(reply) else ProbeResult.UNANSWERED
        return await self._unless_dead(outcome, reply)

    async def _unless_dead(self, outcome: ProbeResult, reply: Reply) -> ProbeResult:
        return ProbeResult.REFUSED if reply.refused else await self.check_health() or outcome

    async def _send(self, route: Route) -> Reply:
        body = route.body
        if body is not None and self._model:
            body = {"model": self._model, **body}
        headers = {"X-data-parallel-rank": str(self._turn)} if self.engine else None
        reply = await self._client.request(route.path, self.timeout, body, headers)
        # vLLM 0.11 sends "the model does not support this API" with status 200.
        error = reply.json().get("error")
        if reply.ok and error:
            code = error.get("code") if isinstance(error, dict) else None
            return Reply(code if isinstance(code, int) and code >= 400 else 400)
        return reply

    async def _get_optional(self, path: str) -> Reply | None:
        if path in self._missing:
            return None
        reply = await self._client.request(path, self.timeout)
        if is_rejection(reply):
            self._missing.add(path)
            return None
        return reply


def is_rejection(reply: Reply) -> bool:
    """The request was wrong, which says nothing against the engine."""
    return 300 <= reply.status < 500 or reply.status == 501


def _is_error(reply: Reply) -> bool:
    return reply.status >= 500 and reply.status not in _TOO_BUSY and not is_rejection(reply)


def _first_model(reply: Reply) -> str | None:
    match reply.json():
        case {"data": [{"id": str(name)}, *_]}:
            return name
    return None


def _was_aborted(content: Mapping[str, object]) -> bool:
    match content:
        case {"choices": [{"finish_reason": "abort" | "error"}, *_]}:
            return True
    return False


def _text_of(content: Mapping[str, object]) -> str | None:
    match content:
        case _ if _was_aborted(content):
            return None
        case {"choices": [{"text": str(text)}, *_]}:
            return text
        case {"choices": [{"message": dict(message)}, *_]}:
            thought = message.get("reasoning") or message.get("reasoning_content")
            return f"{thought or ''}{message.get('content') or ''}"
    return None
