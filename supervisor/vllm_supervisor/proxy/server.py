"""Serves at the engine's address. It sorts the requests, and bounds what they may take."""

import asyncio
import logging
import resource
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from vllm_supervisor.model.target import Target
from vllm_supervisor.proxy.api import RouteKind
from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.exchange import Exchange
from vllm_supervisor.proxy.limits import KEYLESS_SHARE, Allowance, Limits
from vllm_supervisor.proxy.listener import KEEP_IDLE_FOR, Listener
from vllm_supervisor.proxy.loras import pass_change
from vllm_supervisor.proxy.passing import pass_through, refusal_response
from vllm_supervisor.proxy.tls import Tls, TlsOptions
from vllm_supervisor.proxy.upstream import BREAKS, FORWARDED_HEADER, IDENTITY_HEADER, LONGEST_HEADER
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.socket_file import until_removed
from vllm_supervisor.util.waiting import first_of, in_thread, until, within

LARGEST_KEPT_BODY = 16 * 2**20
COPIES_OF_A_BODY = 3
"""A body is kept as it came, as we send it, and as token ids."""
_KEPT_UPLOAD_TIMEOUT = 300.0
_KEYLESS_UPLOAD_TIMEOUT = 30.0
_BACKLOG = 4096


class ProxyServer:
    def __init__(
        self, context: ProxyContext, target: Target, tls_options: TlsOptions | None, buffer: int
    ) -> None:
        self.requests = 0
        self._context = context
        self._dispatcher = context.dispatcher
        self._target = target
        limits = Limits.under(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
        self._with_key = Allowance(True, limits.requests, buffer)
        self._without_key = Allowance(
            False,
            limits.requests // KEYLESS_SHARE,
            buffer // KEYLESS_SHARE,
            _KEYLESS_UPLOAD_TIMEOUT,
        )
        tls = Tls(tls_options) if tls_options else None
        if tls and tls_options and tls_options.is_refreshed:
            tasks.start("the refresh of the certificate", tls.refresh)
        quiet = logging.Logger("proxy", logging.CRITICAL)  # It would log every client's mistake.
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=quiet,
            keepalive_timeout=KEEP_IDLE_FOR,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        self._listener = Listener(server, tls.context if tls else None, limits.connections)
        self._socket: socket.socket | None = None

    async def listen(self) -> None:
        if self._socket is None:
            self._socket = await in_thread(partial(_bind, self._target))
            tasks.start("the proxy's listener", self._accept)

    def close(self) -> None:
        if self._socket and self._target.uds:
            with suppress(OSError):
                Path(self._target.uds).unlink()

    async def _accept(self) -> NoReturn:
        assert self._socket is not None
        if (file := self._target.uds) is None:
            await self._listener.accept(self._socket)
        while True:
            await first_of(self._listener.accept(self._socket), until_removed(file))
            old, self._socket = self._socket, await in_thread(partial(_bind, self._target))
            old.close()
            log.warning("socket_removed", detail=f"{file} was removed, and has been made again")

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        api = self._context.api
        has_key = api.is_key_valid(request.headers.get("Authorization", ""))
        kind = api.kind_of(request.method, request.path)
        allowance = self._with_key if has_key else self._without_key
        if connection := self._listener.connection_of(request):
            connection.begin_request(request, allowance.upload_timeout)
        self.requests += 1
        allowance.requests -= 1
        try:
            return await self._sort(request, kind, allowance)
        except RefusalError as refusal:
            if kind.may_be_held:
                self._dispatcher.note_refusal()
            return refusal_response(refusal)
        except (web.HTTPException, *BREAKS):
            raise
        except Exception:
            log.error("internal_error", detail="the proxy failed on a request", exc_info=True)
            raise
        finally:
            self.requests -= 1
            allowance.requests += 1
            if connection:
                connection.end_request()

    async def _sort(
        self, request: web.BaseRequest, kind: RouteKind, allowance: Allowance
    ) -> web.StreamResponse:
        is_open, is_overloaded = self._dispatcher.is_open, allowance.requests < 0
        if not request.raw_path.startswith("/"):
            return web.Response(status=400)
        if kind is RouteKind.BLOCKED:
            return web.json_response({"detail": "Not Found"}, status=404)
        if kind is RouteKind.HEALTH and FORWARDED_HEADER in request.headers:
            return self._answer_replica(is_overloaded)
        if kind is RouteKind.HEALTH and self._dispatcher.is_cordoned:
            return web.Response(status=503)
        # A full server is not dead, and must not fail its orchestrator's liveness check.
        if kind is RouteKind.HEALTH and (is_overloaded or not is_open):
            return web.Response(status=200 if is_open else 503)
        if is_overloaded:
            raise RefusalError("Too many requests are open.", "overloaded")
        needs_key = self._context.api.needs_key(request.method, request.path)
        is_allowed = allowance.has_key or not needs_key
        # While the engine serves, it judges the key itself.
        if not (is_allowed or is_open):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.transport and request.headers.get("Expect", "").lower() == "100-continue":
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        if is_allowed and kind.may_be_held:
            return await self._keep_and_relay(request, kind, allowance)
        # An engine that is being drained would take a change, and then be gone with it.
        if not is_open and request.method not in {"GET", "HEAD"}:
            raise self._dispatcher.unavailable()
        if kind is RouteKind.LORA and allowance.has_key:
            return await self._pass(partial(pass_change, self._context, request), True)
        is_plain_read = request.method in {"GET", "HEAD"} and "Upgrade" not in request.headers
        passing = partial(pass_through, self._context, request)
        return await self._pass(passing, reaches_model=is_allowed and not is_plain_read)

    def _answer_replica(self, is_overloaded: bool) -> web.Response:
        """Tell another supervisor whether it may send requests, and who we are."""
        is_closed = is_overloaded or self._dispatcher.is_cordoned
        is_ready = self._dispatcher.takes_forwarded_requests and not is_closed
        identity = f"{self._context.supervisor_id}-{self._context.link.generation}"
        return web.Response(status=200 if is_ready else 503, headers={IDENTITY_HEADER: identity})

    async def _keep_and_relay(
        self, request: web.BaseRequest, kind: RouteKind, allowance: Allowance
    ) -> web.StreamResponse:
        body, taken = bytearray(), 0

        async def read() -> bool:
            nonlocal taken
            async for piece in request.content.iter_any():
                body.extend(piece)
                taken += COPIES_OF_A_BODY * len(piece)
                allowance.buffer -= COPIES_OF_A_BODY * len(piece)
                if len(body) > LARGEST_KEPT_BODY or allowance.buffer < 0:
                    return False
            return True

        try:
            # Most bodies come with their head, and a timer would cost them turns of the loop.
            has_come = request.content.is_eof()
            is_whole = await (read() if has_come else within(_KEPT_UPLOAD_TIMEOUT, read()))
            kept = bytes(body)
            body.clear()
            if is_whole:
                return await Exchange(self._context, request, kept, allowance).run()
            if not self._dispatcher.is_open:
                raise self._dispatcher.unavailable(
                    "The engine is down, and there is no room to hold this request."
                )
            passing = partial(pass_through, self._context, request, kept)
            return await self._pass(passing, kind is RouteKind.INFERENCE)
        finally:
            allowance.buffer += taken

    async def _pass(
        self, passing: Callable[[], Awaitable[web.StreamResponse]], reaches_model: bool
    ) -> web.StreamResponse:
        dispatcher, clock = self._dispatcher, asyncio.get_running_loop().time
        if reaches_model and dispatcher.queue.is_reserved:  # An isolated request must stay alone.
            await until(lambda: not dispatcher.queue.is_reserved)
            if not dispatcher.is_open:
                raise dispatcher.unavailable()
        slot = self._context.link.slot
        dispatcher.note_passing(slot, 1, reaches_model, clock())
        try:
            return await passing()
        except BREAKS:
            raise dispatcher.unavailable() from None
        finally:
            dispatcher.note_passing(slot, -1, reaches_model, clock())


def _bind(target: Target) -> socket.socket:
    """Bind as the engine would, so that the same clients can reach it and no others."""
    host, port = target.address
    family = socket.AF_UNIX if target.uds else socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=0 if target.uds else socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(target.uds or (host, port))
        listener.listen(_BACKLOG)
        listener.setblocking(False)
    except OSError:
        listener.close()
        raise
    return listener
