"""Asks the engine whether it works, by the cheapest request that it accepts."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

from vllm_supervisor.client import Client, Reply
from vllm_supervisor.command.target import Target
from vllm_supervisor.core import nonsense
from vllm_supervisor.core.progress import Sample, parse_metrics
from vllm_supervisor.vocabulary import Outcome
from vllm_supervisor.waiting import within

_RETRY_REJECTED_AFTER = 60.0
_QUICK_SCRAPE = 2.0
_TOO_BUSY = {502, 503, 504}


class Route(NamedTuple):
    path: str
    body: Mapping[str, object] | None


_HEALTH_GENERATE = Route("/health_generate", None)


def _greedy(prompt: str, tokens: int) -> tuple[Route, Route]:
    sampling = {"max_tokens": tokens, "temperature": 0}
    return (
        Route(
            "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}], **sampling}
        ),
        Route("/v1/completions", {"prompt": prompt, **sampling}),
    )


_GENERATING = _greedy("Hi", 1)
_SPEECHES = _greedy("The days of the week are Monday,", nonsense.TOKENS)
_ROUTES = (
    *_GENERATING,
    Route("/v1/embeddings", {"input": "Hi"}),
    Route("/classify", {"input": "Hi"}),
    Route("/pooling", {"input": "Hi"}),
    Route("/v1/rerank", {"query": "Hi", "documents": ["Hi"]}),
    _HEALTH_GENERATE,
)


class Prober:
    """Probes one launch, and remembers what that launch accepts."""

    def __init__(self, client: Client, target: Target, timeout: float) -> None:
        self.route: Route | None = None
        """The request that has passed before."""
        self.problem = ""
        """Why there is no such request."""
        self.has_answered = False
        self._client = client
        self._target = target
        self._timeout = timeout
        self._model = target.served_name
        self._missing: set[str] = set()
        self._rejected_until = 0.0
        self._engines: list[str] = []
        self._turn = 0

    @property
    def engine(self) -> str | None:
        """The data-parallel engine whose turn it is. A load balancer would avoid a hung one."""
        return self._engines[self._turn] if len(self._engines) > 1 else None

    async def probe(self) -> Outcome:
        if outcome := await self._why_not_to_ask():
            return outcome
        if (route := self.route) is not None:
            turn = self._turn
            reply = await self._send(route)
            if reply.ok and self.engine is not None:
                self._turn = (turn + 1) % len(self._engines)
            if not _is_rejection(reply):
                return await self._read(reply)
            self.route, self._engines, self._turn = None, [], 0
        if asyncio.get_running_loop().time() < self._rejected_until:
            return await self._shallow()
        return await self._discover()

    async def hear_it_speak(self) -> str | None:
        """The text of a short greedy answer. None if it gives none, which proves nothing."""
        route = self.route
        if route is None or route not in _GENERATING or await self._why_not_to_ask():
            return None
        reply = await self._send(_SPEECHES[_GENERATING.index(route)])
        return _text_of(reply.json()) if reply.ok else None

    async def check_health(self) -> Outcome | None:
        """REFUSED or UNHEALTHY. A 200 is None, since a hung engine answers 200 too."""
        return _death(await self._client.request("/health", self._timeout))

    async def loop_turns(self) -> bool:
        """Whether /health_generate exists and passes. It does not wait in the request queue."""
        reply = await self._get_optional(_HEALTH_GENERATE.path)
        return reply is not None and reply.ok

    async def sample(self) -> Sample | None:
        reply = await self._get_optional("/metrics")
        return parse_metrics(reply.body.decode(errors="replace")) if reply and reply.ok else None

    async def _why_not_to_ask(self) -> Outcome | None:
        """A request to a sleeping engine waits for ever, or in vLLM 0.11 crashes it."""
        for question in ("is_sleeping", "is_paused"):
            reply = await self._get_optional(f"/{question}")
            if reply and reply.json().get(question) is True:
                return await self.check_health() or Outcome.ASLEEP
            if reply and not reply.status and not reply.turned_away:
                self.problem = reply.problem
                return await self._unless_dead(Outcome.UNANSWERED, reply)
        return None

    async def _discover(self) -> Outcome:
        models = await self._client.request("/v1/models", self._timeout)
        self._model = _first_model(models) or self._model
        if not models.status:
            self.problem = models.problem
            if models.turned_away and self._target.tls:
                self.problem = "the TLS handshake failed; see probe-client-cert"
                return Outcome.SHALLOW
            return await self._unless_dead(Outcome.UNANSWERED, models)

        self.has_answered = True
        failures: list[tuple[Route, Reply]] = []
        for route in _ROUTES:
            self.problem = ""
            reply = await self._send(route)
            if not (_is_rejection(reply) or _is_error(reply)):
                outcome = await self._read(reply)
                if outcome is Outcome.PASSED:
                    self.route, self.problem = route, ""
                    await self._count_engines()
                elif outcome is Outcome.UNANSWERED:
                    self.problem = f"{route.path}: {reply}"
                return outcome
            if _is_error(reply) and (death := await self.check_health()):
                return death
            failures.append((route, reply))

        route, reply = next((f for f in failures if f[1].status != 404), failures[0])
        self.problem = f"no probe is accepted; {route.path} gave {reply}"
        # The other routes are guesses, and a server may choke on a guess.
        if any(_is_error(reply) for route, reply in failures if route in _GENERATING):
            return Outcome.UNANSWERED
        self._rejected_until = asyncio.get_running_loop().time() + _RETRY_REJECTED_AFTER
        return await self._shallow()

    async def _count_engines(self) -> None:
        if sample := await within(_QUICK_SCRAPE, self.sample()):
            self._engines = sorted(sample.engines, key=lambda name: (len(name), name))
            self._turn = 0

    async def _shallow(self) -> Outcome:
        reply = await self._client.request("/health", self._timeout)
        return _death(reply) or (Outcome.SHALLOW if reply.status else Outcome.UNANSWERED)

    async def _read(self, reply: Reply) -> Outcome:
        content = reply.json()
        if content.get("reason") == "sleeping":
            return Outcome.ASLEEP
        if reply.ok and not _was_aborted(content):
            return Outcome.PASSED
        outcome = Outcome.ERROR if _is_error(reply) else Outcome.UNANSWERED
        return await self._unless_dead(outcome, reply)

    async def _unless_dead(self, outcome: Outcome, reply: Reply) -> Outcome:
        return Outcome.REFUSED if reply.refused else await self.check_health() or outcome

    async def _send(self, route: Route) -> Reply:
        body = route.body
        if body is not None and self._model:
            body = {"model": self._model, **body}
        headers = {"X-data-parallel-rank": str(self._turn)} if self.engine else None
        reply = await self._client.request(route.path, self._timeout, body, headers)
        # vLLM 0.11 sends "the model does not support this API" with status 200.
        error = reply.json().get("error")
        if reply.ok and error:
            code = error.get("code") if isinstance(error, dict) else None
            return Reply(code if isinstance(code, int) and code >= 400 else 400)
        return reply

    async def _get_optional(self, path: str) -> Reply | None:
        if path in self._missing:
            return None
        reply = await self._client.request(path, self._timeout)
        if _is_rejection(reply):
            self._missing.add(path)
            return None
        return reply


def _death(health: Reply) -> Outcome | None:
    if health.refused:
        return Outcome.REFUSED
    return Outcome.UNHEALTHY if health.status == 503 else None


def _is_rejection(reply: Reply) -> bool:
    """The request was wrong, which says nothing against the engine."""
    return 300 <= reply.status < 500 or reply.status == 501


def _is_error(reply: Reply) -> bool:
    return reply.status >= 500 and reply.status not in _TOO_BUSY and not _is_rejection(reply)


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
