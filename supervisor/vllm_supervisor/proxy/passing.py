"""Passes a request through once and unread, if it changes the server or is too large to keep."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import WSMsgType, web

from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.sse import encode
from vllm_supervisor.proxy.upstream import BREAKS, end_to_end
from vllm_supervisor.util.waiting import first_of

RETRY_AFTER = 15
_LARGEST_MESSAGE = 16 * 2**20
"""The limit for one WebSocket message. It is the same in uvicorn."""
_HANDSHAKE = tuple(f"sec-websocket-{name}" for name in ("key", "version", "extensions", "protocol"))
_GOING_AWAY = 1012


def refusal_response(refusal: RefusalError) -> web.Response:
    may_retry = refusal.status >= 500
    headers = {"Retry-After": str(RETRY_AFTER)} if may_retry else {"X-Should-Retry": "false"}
    response = web.Response(
        status=refusal.status,
        body=encode(refusal.document),
        headers=headers,
        content_type="application/json",
    )
    if refusal.code == "overloaded":
        response.force_close()  # Its connection is wanted by those who wait in the backlog.
    return response


def response_like(reply: aiohttp.ClientResponse, *dropped: str) -> web.StreamResponse:
    headers = end_to_end(reply.headers, *dropped)
    return web.StreamResponse(status=reply.status, reason=reply.reason, headers=headers)


async def pass_through(
    context: ProxyContext, request: web.BaseRequest, read: bytes = b""
) -> web.StreamResponse:
    """Raise one of BREAKS if there is no reply. `read` is what we have taken of the body."""

    async def body() -> AsyncIterator[bytes]:
        yield read
        async for piece in request.content.iter_any():
            yield piece

    if request.headers.get("Upgrade", "").lower() == "websocket":
        return await _bridge(context, request)
    content = body() if request.body_exists else None
    async with await context.link.upstream.send(
        request.method, request.raw_path, context.headers_for(request), content
    ) as reply:
        return await copy_reply(request, reply)


async def copy_reply(request: web.BaseRequest, reply: aiohttp.ClientResponse) -> web.StreamResponse:
    response = response_like(reply)
    try:
        await response.prepare(request)
        async for piece in reply.content.iter_any():
            await response.write(piece)
        await response.write_eof()
    except BREAKS:
        if request.transport:  # Half an answer must not look whole.
            request.transport.close()
    return response


async def _bridge(context: ProxyContext, request: web.BaseRequest) -> web.StreamResponse:
    offered = [
        name.strip() for name in request.headers.get("Sec-WebSocket-Protocol", "").split(",")
    ]
    upstream = context.link.upstream
    try:
        far = await upstream.session.ws_connect(
            upstream.url(request.raw_path),
            headers=context.headers_for(request, *_HANDSHAKE),
            protocols=list(filter(None, offered)),
            max_msg_size=_LARGEST_MESSAGE,
        )
    except aiohttp.WSServerHandshakeError as error:
        return web.Response(status=error.status if error.status >= 400 else 502)
    near = web.WebSocketResponse(
        protocols=[far.protocol] if far.protocol else (), max_msg_size=_LARGEST_MESSAGE
    )
    code = _GOING_AWAY
    try:
        await near.prepare(request)
        code = await first_of(_pump(near, far), _pump(far, near))
    finally:
        await asyncio.shield(asyncio.gather(far.close(code=code), _close(near, code)))
    return near


async def _pump(source: Any, sink: Any) -> int:
    """Return the code with which the source closed."""
    with suppress(*BREAKS):
        while (message := await source.receive()).type in {WSMsgType.TEXT, WSMsgType.BINARY}:
            await (sink.send_str if message.type is WSMsgType.TEXT else sink.send_bytes)(
                message.data
            )
        if message.type is WSMsgType.CLOSE:
            return int(message.data or 1000)
    return _GOING_AWAY


async def _close(near: web.WebSocketResponse, code: int) -> None:
    if near.prepared:
        await near.close(code=code)
