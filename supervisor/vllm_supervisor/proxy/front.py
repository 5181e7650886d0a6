"""The server at vLLM's address. It sorts requests, and bounds what they may take."""

import asyncio
import logging
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from aiohttp import web

from vllm_supervisor.command import flags
from vllm_supervisor.command.access import Access
from vllm_supervisor.command.arguments import Arguments
from vllm_supervisor.command.target import Target
from vllm_supervisor.proxy.exchange import Exchange, Shared
from vllm_supervisor.proxy.passing import pass_through, refusal_response
from vllm_supervisor.proxy.tls import Tls
from vllm_supervisor.proxy.upstream import BREAKS, LONGEST_HEADER
from vllm_supervisor.relay.asking import may_wait
from vllm_supervisor.relay.events import RefusalError
from vllm_supervisor.report.log import log
from vllm_supervisor.vocabulary import Fate
from vllm_supervisor.waiting import within

MOST_REQUESTS = 8192
LARGEST_KEPT_BODY = 16 * 2**20
COPIES_OF_A_BODY = 3
"""As it came, as we send it, and as token ids."""
_UPLOAD_TIMEOUT = 300.0
_KEEP_IDLE_FOR = 75.0
_BACKLOG = 2048
_HEALTH = {"/health", "/ping"}


class Front:
    def __init__(
        self,
        shared: Shared,
        target: Target,
        arguments: Arguments,
        access: Callable[[], Access],
        room: int,
    ) -> None:
        """`room` is the memory for the bodies that are kept, in bytes."""
        self.requests = 0
        self._shared = shared
        self._target = target
        self._access = access
        self._room = room
        self._tls = Tls(arguments) if target.tls else None
        self._refreshes = bool(arguments.switch(flags.SSL_REFRESH))
        self._refreshing: asyncio.Task[None] | None = None
        self._listener: asyncio.AbstractServer | None = None

    async def listen(self) -> None:
        if self._listener:
            return
        _allow_many_connections()
        quiet = logging.Logger("proxy", logging.CRITICAL)  # It would log every client's mistake.
        server = web.Server(
            self._handle,
            handler_cancellation=True,
            auto_decompress=False,
            access_log=None,
            logger=quiet,
            keepalive_timeout=_KEEP_IDLE_FOR,
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )
        loop, tls = asyncio.get_running_loop(), self._tls.context if self._tls else None
        self._listener = await loop.create_server(
            server, sock=_bind(self._target), ssl=tls, backlog=_BACKLOG
        )
        if self._tls and self._refreshes:
            self._refreshing = asyncio.create_task(self._tls.refresh())

    def close(self) -> None:
        if self._listener and self._target.uds:
            with suppress(OSError):
                Path(self._target.uds).unlink()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self.requests += 1
        try:
            if self.requests > MOST_REQUESTS:
                raise RefusalError("Too many requests are open.", "overloaded")
            return await self._sort(request)
        except RefusalError as refusal:
            if may_wait(request.method, self._access().route(request.path)):
                self._shared.traffic.count(Fate.REFUSED)
            return refusal_response(refusal)
        except (web.HTTPException, *BREAKS):
            raise
        except Exception:
            log.error("internal_error", detail="the proxy failed on a request", exc_info=True)
            raise
        finally:
            self.requests -= 1

    async def _sort(self, request: web.BaseRequest) -> web.StreamResponse:
        gate, access = self._shared.gate, self._access()
        path = access.route(request.path)
        if not request.raw_path.startswith("/"):
            return web.Response(status=400)
        if path in _HEALTH and not gate.is_open:
            return web.Response(status=503)
        is_allowed = access.allows(request.method, path, request.headers.get("Authorization", ""))
        # The engine has the last word on a key, whenever it is there to give it.
        if not (is_allowed or gate.is_open):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0  # Or aiohttp takes the response for begun.
        if is_allowed and may_wait(request.method, path):
            return await self._keep_and_relay(request, path)
        # An engine that is being drained would take a change, and then be gone with it.
        if not gate.is_open and request.method not in {"GET", "HEAD", "OPTIONS"}:
            raise gate.unavailable()
        return await self._pass(request)

    async def _keep_and_relay(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        body = bytearray()

        async def read() -> bool:
            async for piece in request.content.iter_any():
                body.extend(piece)
                self._room -= COPIES_OF_A_BODY * len(piece)
                if len(body) > LARGEST_KEPT_BODY or self._room < 0:
                    return False
            return True

        try:
            is_whole = await within(_UPLOAD_TIMEOUT, read())
        except BaseException:
            self._room += COPIES_OF_A_BODY * len(body)
            raise
        kept, taken = bytes(body), COPIES_OF_A_BODY * len(body)
        body.clear()
        try:
            if is_whole:
                return await Exchange(self._shared, request, path, kept).run()
            if not self._shared.gate.is_open:
                raise self._shared.gate.unavailable(
                    "The engine is down, and there is no room to hold this request."
                )
            return await self._pass(request, kept)
        finally:
            self._room += taken

    async def _pass(self, request: web.BaseRequest, read: bytes = b"") -> web.StreamResponse:
        self._shared.traffic.passing += 1
        try:
            return await pass_through(self._shared.upstream, request, read)
        except BREAKS:
            raise self._shared.gate.unavailable() from None
        finally:
            self._shared.traffic.passing -= 1


def _bind(target: Target) -> socket.socket:
    """As vLLM would, so that the same clients can reach it and no others."""
    host, port = target.address
    family = socket.AF_UNIX if target.uds else socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, proto=0 if target.uds else socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(target.uds or (host, port))
    except OSError:
        listener.close()
        raise
    return listener


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65535)), hard))
