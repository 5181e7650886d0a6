"""What all requests share. It connects the pure dispatcher to the event loop and to the engine."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from aiohttp import web
from multidict import CIMultiDict

from vllm_supervisor.core.routing import Routing
from vllm_supervisor.model.records import Transition
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.proxy.api import Api
from vllm_supervisor.proxy.core.actions import (
    Action,
    CheckReplicas,
    ConfirmCure,
    CutRequests,
    Probe,
    SendControl,
    SetTimer,
    Wake,
)
from vllm_supervisor.proxy.core.dispatcher import Dispatcher
from vllm_supervisor.proxy.core.loras import Loras
from vllm_supervisor.proxy.core.requests import PendingRequest
from vllm_supervisor.proxy.forwarding import Forwarding
from vllm_supervisor.proxy.upstream import FORWARDED_HEADER, Upstream, end_to_end
from vllm_supervisor.util import tasks
from vllm_supervisor.util.tasks import errors_logged

_KEEP_ALIVE_EVERY = 5.0
_PAUSE_AFTER_ERROR = 0.1


class Engine(Protocol):
    """What the proxy needs from the launch in one slot, beyond its socket."""

    @property
    def shows_failure(self) -> bool:
        """True while its log shows a fatal line or a shutdown."""

    @property
    def takes_lora_changes(self) -> bool:
        """True if it has been given the LoRA adapters so far, and so needs each later change."""

    def probe_now(self) -> None: ...

    async def completes_request(self, tokens: int) -> bool: ...

    def confirm_cure(self, launch: int) -> None: ...


@dataclass
class Link:
    """The way to one endpoint. A request keeps its link while that engine finishes its answer."""

    slot: int
    engine: Engine
    upstream: Upstream
    generation: int = 0
    opened_at: float = 0.0
    has_failed: bool = False
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    """It is set once the engine is no longer the endpoint."""

    @property
    def may_be_failing(self) -> bool:
        return self.has_failed or self.engine.shows_failure


class ProxyContext:
    def __init__(
        self,
        settings: Settings,
        routing: Routing,
        api: Api,
        engines: Sequence[tuple[Engine, Upstream]],
        forwarding: Forwarding,
    ) -> None:
        self.dispatcher = Dispatcher(settings, routing, self._perform)
        self.api = api
        self.links = [Link(slot, *pair) for slot, pair in enumerate(engines)]
        """The latest link to each slot."""
        self.link = self.links[0]
        """The link to the endpoint, or to the last one if there is none."""
        self.replicas: dict[str, Upstream] = {}
        self.replicas_in_doubt = asyncio.Event()
        self.supervisor_id = secrets.token_hex(8)
        self.loras = Loras()
        self.wakeups: dict[PendingRequest, asyncio.Event] = {}
        self.configure(settings, forwarding)
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._control: asyncio.Task[None] | None = None
        self.link.closed.set()

    def configure(self, settings: Settings, forwarding: Forwarding) -> None:
        self.dispatcher.configure(settings)
        self.keep_alive_every = min(_KEEP_ALIVE_EVERY, settings.hold_timeout / 2)
        self._forwarding = forwarding

    def headers_for(self, request: web.BaseRequest, *dropped: str) -> CIMultiDict[str]:
        """Return the headers with which a client's request goes to the engine."""
        headers = end_to_end(request.headers, FORWARDED_HEADER.lower(), *dropped)
        self._forwarding.set_headers(headers, request.remote, request.scheme)
        return headers

    def follow(self, routing: Routing, slot: int, transition: Transition) -> None:
        """`slot` is that of the engine that has made the transition."""
        with errors_logged("the search for a request that crashes the engine failed"):
            self.dispatcher.follow(routing, transition)
        self.links[slot].has_failed |= transition.symptom is not None
        if (endpoint := routing.endpoint) and endpoint.generation == self.link.generation:
            return
        self.link.closed.set()
        if self._control:
            self._control.cancel()
        if endpoint:
            old = self.links[endpoint.slot]
            self.link = self.links[endpoint.slot] = Link(
                old.slot, old.engine, old.upstream, endpoint.generation, self._loop.time()
            )

    def _perform(self, action: Action) -> None:
        match action:
            case Wake(request):
                self.wakeups[request].set()
            case SetTimer(at):
                self._set_timer(at)
            case CutRequests(requests):
                for upstream in (*(link.upstream for link in self.links), *self.replicas.values()):
                    upstream.cut(requests)
            case CheckReplicas():
                self.replicas_in_doubt.set()
            case Probe():
                self.link.engine.probe_now()
            case SendControl():
                send = partial(self._send_control, action)
                self._control = tasks.start("the control request", send)
            case ConfirmCure(launch):
                self.link.engine.confirm_cure(launch)

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_at(at, self._advance)

    def _advance(self) -> None:
        with errors_logged("the release of held requests failed, and is started again"):
            return self.dispatcher.advance(self._loop.time())
        return self._set_timer(self._loop.time() + _PAUSE_AFTER_ERROR)

    async def _send_control(self, control: SendControl) -> None:
        has_completed = False
        with errors_logged("the control request failed"):
            has_completed = await self.link.engine.completes_request(control.tokens)
        self.dispatcher.note_control(control.generation, has_completed, self._loop.time())
