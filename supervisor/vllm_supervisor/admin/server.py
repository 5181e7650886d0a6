"""Serves short requests with aiohttp, one request on each connection.

aiohttp does not limit the number of connections, or the time and total size of a request. This
module adds those limits, so that no client can take the descriptors that recovery needs. The
proxy's listener does not fit here: when it is full, a new connection waits, and a liveness probe
must never wait.
"""

import asyncio
import json
import os
import socket
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any, cast

from aiohttp import HttpVersion11, web

from vllm_supervisor.model.target import Address
from vllm_supervisor.util.tasks import errors_logged

_MOST_CONNECTIONS = 128
_LARGEST_REQUEST = 16 * 2**10
_REQUEST_TIMEOUT = 10.0
_RETRY_LISTEN_EVERY = 2.0
_BACKLOG = 1024
_ACCEPTS_PER_TURN = 16
_INVALID_LINE = b"\0\r\n\r\n"
_TEXT = "text/plain; charset=utf-8"


def response(
    body: bytes, status: HTTPStatus = HTTPStatus.OK, content_type: str = _TEXT
) -> web.Response:
    # Without our own Server header, aiohttp would publish its version and Python's.
    headers = {"Content-Type": content_type, "Allow": "GET, HEAD", "Server": "vllm-supervisor"}
    reply = web.Response(body=body, status=status, headers=headers)
    reply.force_close()
    return reply


def json_response(document: object, status: HTTPStatus = HTTPStatus.OK) -> web.Response:
    return response(json.dumps(document).encode() + b"\n", status, "application/json")


def route_of(request: web.BaseRequest) -> str:
    """Return the request's path, without its query and without a slash at the end."""
    return request.raw_path.partition("?")[0].rstrip("/")


def describe_listen_error(error: Exception) -> str:
    """Return the system's short text for the error. asyncio's own text repeats the address."""
    code = getattr(error, "errno", None) or 0
    return os.strerror(code) if code > 0 else str(error)


class Server:
    def __init__(
        self, respond: Callable[[web.BaseRequest], Awaitable[web.Response]], largest_body: int = 0
    ) -> None:
        self._largest_body = largest_body
        self._respond = respond
        self._http = web.Server(self._handle, request_factory=_new_request)
        self._transports: list[asyncio.Transport] = []
        """This list holds the open connections, oldest first."""

    async def listen_on_port(self, address: Address) -> asyncio.Server:
        # asyncio turns IPv4 off for a socket on "::". With no host, it listens on both families.
        host = None if address.host == "::" else address.host
        # asyncio accepts `backlog` connections in one go, before we can close any older ones.
        # So it gets a small number, and the kernel's real backlog is set afterwards.
        listener = await asyncio.get_running_loop().create_server(
            self._new_connection, host, address.port, backlog=_ACCEPTS_PER_TURN
        )
        for listening in listener.sockets:
            with listening.dup() as duplicate:
                duplicate.listen(_BACKLOG)
        return listener

    async def keep_trying(self, address: Address, report: Callable[[str], None]) -> asyncio.Server:
        """Listen as soon as the address can be used. `report` gets each new reason why not."""
        reported = ""
        while True:
            try:
                return await self.listen_on_port(address)
            except (OSError, OverflowError, UnicodeError) as error:
                if (why := describe_listen_error(error)) != reported:
                    report(reported := why)
                await asyncio.sleep(_RETRY_LISTEN_EVERY)

    async def listen_on_socket(self, bound: socket.socket) -> asyncio.Server:
        return await asyncio.get_running_loop().create_unix_server(self._new_connection, sock=bound)

    def _new_connection(self) -> "_Connection":
        return _Connection(self._http, self._transports, self._largest_body)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        with errors_logged("an admin request failed"):
            return await self._respond(request)
        return response(b"internal error\n", HTTPStatus.INTERNAL_SERVER_ERROR)


def _new_request(message: Any, payload: Any, protocol: Any, writer: Any, task: Any) -> Any:
    # aiohttp would answer a malformed request in HTTP/1.0, and fail on a malformed host in a URL.
    url = message.url.relative() if message.url.is_absolute() else message.url
    message = message._replace(version=HttpVersion11, url=url)
    return web.BaseRequest(message, payload, protocol, writer, task, asyncio.get_running_loop())


class _Connection(web.RequestHandler):
    """Adds our limits to aiohttp's handler of one connection."""

    def __init__(
        self, server: web.Server, transports: list[asyncio.Transport], largest_body: int
    ) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            max_line_size=_LARGEST_REQUEST,
            max_field_size=_LARGEST_REQUEST,
            auto_decompress=False,
            lingering_time=0,
        )
        self._transports = transports
        self._bytes_left = _LARGEST_REQUEST
        self._room_for_body = largest_body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        # Closing the oldest connection means that idle ones cannot keep a liveness probe out.
        if len(self._transports) >= _MOST_CONNECTIONS:
            self._transports.pop(0).abort()
        self._own_transport = own = cast(asyncio.Transport, transport)
        self._transports.append(own)
        self._deadline = asyncio.get_running_loop().call_later(_REQUEST_TIMEOUT, own.abort)
        super().connection_made(transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._deadline.cancel()
        if self._own_transport in self._transports:
            self._transports.remove(self._own_transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if b"\r\n\r\n" in data[: self._bytes_left]:  # The head is complete.
            self._bytes_left, self._room_for_body = self._bytes_left + self._room_for_body, 0
        allowed = data[: self._bytes_left]
        self._bytes_left -= len(allowed)
        super().data_received(allowed)
        if len(allowed) < len(data):
            self._end_input()

    def eof_received(self) -> bool:  # type: ignore[override]
        """Keep the connection open for the reply, unless the client has sent nothing at all."""
        if self._bytes_left == _LARGEST_REQUEST:
            return False
        self._end_input()
        return True

    def handle_error(self, *args: Any, **kwargs: Any) -> web.Response:
        """Answer a malformed request. aiohttp would log and quote it, and it may hold a secret."""
        return response(b"bad request\n", HTTPStatus.BAD_REQUEST)

    def _end_input(self) -> None:
        """Read no more. A request with a complete head is still answered, and any other gets 400.

        aiohttp has no call that rejects an unfinished head, so its parser is given an invalid line.
        """
        self._own_transport.pause_reading()
        super().data_received(_INVALID_LINE)
