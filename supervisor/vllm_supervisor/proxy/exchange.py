"""Carries one request from its arrival to its last byte, through any number of restarts.

The dispatcher makes the decisions, and the stream says what to ask of each engine. This module
does the I/O, and finds out whether an error is the request's own or the engine's.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

import aiohttp
from aiohttp import web

from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.core.errors import RefusalError, lost_state, rejected_by_new_engine
from vllm_supervisor.proxy.core.requests import PendingRequest
from vllm_supervisor.proxy.core.sse import HOLDING_BACK, RESTARTING
from vllm_supervisor.proxy.core.streams import Doubt, ReplyReader, SeamError, Subrequest
from vllm_supervisor.proxy.limits import Allowance
from vllm_supervisor.proxy.passing import copy_reply, refusal_response, response_like
from vllm_supervisor.proxy.upstream import (
    BREAKS,
    FORWARDED_HEADER,
    TIME_TO_DIE,
    end_to_end,
    is_shortage,
)
from vllm_supervisor.util.waiting import all_of, first_of, until, within

_LARGEST_CHECKED_REPLY = 2**20
_MOST_SUBREQUESTS_AT_ONCE = 16
_TURNED_DOWN = {401, 403, 404, 429, *range(300, 400)}
"""From a replica, these say that it differs from us or is full, and not that the request is bad."""
_CONFIRMATION_TIMEOUT = 5.0
_EXIT_TIMEOUT = 30.0
_TIME_TO_READ_THE_LOG = 0.001
"""The engine logs its shutdown before it aborts, but the loop may get to the socket first."""


class _EngineLostError(Exception):
    pass


class _ClientLeftError(Exception):
    pass


class Exchange:
    def __init__(
        self, context: ProxyContext, request: web.BaseRequest, body: bytes, allowance: Allowance
    ) -> None:
        self._context = context
        self._dispatcher = context.dispatcher
        self._clock = asyncio.get_running_loop().time
        self._request = request
        self._allowance = allowance
        self._headers = context.headers_for(request, "content-length", "accept-encoding")
        self._info, self._stream = context.api.read(request.method, request.path, body)
        self._pending = PendingRequest(
            self._info, allowance.has_key, is_from_replica=FORWARDED_HEADER in request.headers
        )
        self._link = context.link
        self._is_answered = self._has_error = False
        self._response: web.StreamResponse | None = None
        """The response of a stream, once its head has gone out."""
        self._held_bytes = 0
        self._written_at = 0.0

    async def run(self) -> web.StreamResponse:
        try:
            while True:
                with suppress(_EngineLostError):
                    return await self._take_a_turn()
                self._rewind()
                if self._stream.is_whole:
                    return await self._finish(self._stream.ending())
                if self._pending.is_from_replica:
                    return self._hang_up()
                self._dispatcher.retry(self._pending, self._clock())
        except RefusalError as refusal:
            self._dispatcher.note_refusal(self._pending)
            if self._response is None:
                return refusal_response(refusal)
            return await self._finish(self._stream.error_events(refusal))
        except _ClientLeftError:
            assert self._response is not None
            return self._response
        finally:
            self._dispatcher.forget(self._pending)
            self._allowance.buffer += self._held_bytes

    @property
    def _is_lost(self) -> bool:
        return self._dispatcher.queue.has_lost(self._pending)

    def _hang_up(self) -> web.StreamResponse:
        """This tells the supervisor that sent the request that it was in flight at a fault."""
        if self._request.transport:
            self._request.transport.close()
        return web.Response(status=500) if self._response is None else self._response

    async def _take_a_turn(self) -> web.StreamResponse:
        try:
            if not self._dispatcher.enter(self._pending, self._clock()):
                await self._wait()
            self._link = self._context.link
            return await self._ask_engine()
        finally:
            self._context.wakeups.pop(self._pending, None)
            self._dispatcher.leave(self._pending, self._is_answered, self._clock())

    async def _wait(self) -> None:
        wakeup = self._context.wakeups[self._pending] = asyncio.Event()
        while not await within(self._context.keep_alive_every, wakeup.wait()):
            if self._response is not None:
                await self._write(RESTARTING)
        if refusal := self._pending.refusal:
            raise replace(refusal)  # Without a copy, one traceback would grow with each waiter.

    async def _ask_engine(self) -> web.StreamResponse:
        try:
            while True:
                try:
                    whole = await self._send_all(await self._stream.subrequests(self._post))
                except SeamError:
                    self._rewind()
                else:
                    if whole is not None:
                        return whole
                    self._is_answered = not self._has_error
                    return await self._finish(self._stream.ending())
        except BREAKS as error:
            if is_shortage(error):
                raise RefusalError("The server is out of connections.", "overloaded") from None
            if self._pending.replica:
                self._leave_replica(was_taken=not isinstance(error, aiohttp.ClientConnectorError))
            await self._raise_if_engine_is_lost(wait=TIME_TO_DIE)
            message = "The engine dropped the connection."
            raise RefusalError(message, "connection_dropped", 502) from None

    async def _post(self, route: str, body: bytes) -> tuple[int, bytes]:
        async with await self._send("POST", route, body) as reply:
            answer = await reply.read()
        if reply.status >= 500:
            await self._raise_if_engine_is_lost(wait=TIME_TO_DIE)
        return reply.status, answer

    async def _send(self, method: str, target: str, body: bytes) -> aiohttp.ClientResponse:
        if self._is_lost:
            raise _EngineLostError
        pending = self._pending
        if pending.replica is None:
            return await self._link.upstream.send(method, target, self._headers, body, pending)
        upstream = self._context.replicas[pending.replica.name]
        reply = await upstream.send(method, target, self._headers, body, pending)
        if reply.status == 503:
            reply.close()
            self._leave_replica(was_taken=False)
        if reply.status in _TURNED_DOWN or (not reply.ok and self._response is not None):
            reply.close()
            pending.must_stay = True
            raise _EngineLostError
        return reply

    async def _leave_replica_if_it_stops(self, replica: str) -> None:
        """We cannot read its log, but an engine that has begun to stop completes no new request."""
        api, upstream = self._context.api, self._context.replicas[replica]
        headers = {"Content-Type": "application/json"}
        if key := self._headers.get("Authorization"):
            headers["Authorization"] = key
        route, body = api.shortest_request
        async with await upstream.send("POST", route, headers, body, self._pending) as reply:
            if reply.status >= 500 or api.is_aborted(await reply.read()):
                self._leave_replica(was_taken=True)

    def _leave_replica(self, was_taken: bool) -> NoReturn:
        """We cannot see why a replica fails a request, so the request comes back in every case."""
        self._dispatcher.mover.note_replica_failure(self._pending, was_taken)
        raise _EngineLostError

    async def _send_all(self, subrequests: Sequence[Subrequest]) -> web.StreamResponse | None:
        """Return the response if the answer is not a stream."""
        if len(subrequests) == 1:
            return await self._relay(subrequests[0])

        failures: list[SeamError] = []

        async def relay_each(queue: Iterator[Subrequest]) -> None:
            for subrequest in queue:
                try:
                    await self._relay(subrequest)
                except SeamError as error:  # The others can go on meanwhile.
                    failures.append(error)

        self._headers.popall("X-Request-Id", None)  # An engine may refuse two requests with one id.
        # Each further connection to the engine counts as an open request.
        at_once = min(len(subrequests), _MOST_SUBREQUESTS_AT_ONCE, self._allowance.requests // 2)
        further, queue = max(0, at_once - 1), iter(subrequests)
        self._allowance.requests -= further
        try:
            await all_of(*(relay_each(queue) for _ in range(1 + further)))
        finally:
            self._allowance.requests += further
        if failures:
            raise failures[0]
        return None

    async def _relay(self, subrequest: Subrequest) -> web.StreamResponse | None:
        target = subrequest.route or self._request.raw_path
        async with await self._send(self._request.method, target, subrequest.body) as reply:
            if reply.status != 200 or reply.content_type != "text/event-stream":
                return await self._relay_whole(reply)
            await self._relay_stream(reply, subrequest)
        return None

    async def _relay_whole(self, reply: aiohttp.ClientResponse) -> web.StreamResponse:
        length = reply.content_length
        is_small = length is not None and length <= _LARGEST_CHECKED_REPLY
        body = await reply.read() if is_small else b""
        if reply.status >= 500:
            await self._raise_if_engine_is_lost()
        elif self._context.api.is_aborted(body):
            await self._raise_if_engine_is_lost(wait=TIME_TO_DIE)
        elif reply.status == 404 and self._info.needs_state and self._dispatcher.has_restarted:
            raise lost_state()
        elif reply.ok and self._info.fingerprint:
            if self._info.hides_aborts:
                await self._raise_if_engine_stops()
            # A response in the background is answered before the engine has seen it.
            if self._info.may_replay:
                self._dispatcher.note_delivery(self._pending, self._clock())
            self._is_answered = True
        self._pending.is_committed = True
        if self._response is not None:
            raise rejected_by_new_engine(reply.status, body)
        if self._pending.carried_over and (reply.status == 404 or reply.status >= 500):
            self._dispatcher.note_refusal(self._pending)  # The new engine lacks what it needs.
        self._dispatcher.note_carried_over(self._pending)
        if not is_small:
            return await copy_reply(self._request, reply)
        response = web.Response(
            status=reply.status, reason=reply.reason, headers=end_to_end(reply.headers), body=body
        )
        # It is sent here, so that a drain does not end before the client has it.
        with suppress(*BREAKS):
            await response.prepare(self._request)
            await response.write_eof()
        return response

    async def _relay_stream(self, reply: aiohttp.ClientResponse, subrequest: Subrequest) -> None:
        if self._response is None:
            self._response = response_like(reply, "content-length")
            await self._write(b"")
        codec, reader = subrequest.codec, ReplyReader(subrequest.codec)
        while not codec.is_done:
            self._pending.waiting_since = self._clock()
            if not (data := await reply.content.readany()):
                break
            await self._pass_on(reader.feed(data))
            while reader.doubt:
                if reader.doubt is Doubt.END:
                    await self._raise_if_engine_stops()
                else:
                    await self._raise_if_engine_is_lost(wait=TIME_TO_DIE)
                    self._has_error = True
                await self._pass_on(reader.accept())
        if not codec.is_done:
            if subrequest.has_end_mark:
                raise aiohttp.ClientPayloadError
            await self._write(reader.unfinished_event)
        elif not reply.content.at_eof():  # To hang up just before the end wastes the connection.
            with suppress(*BREAKS):
                await within(TIME_TO_DIE, reply.content.readany())

    async def _pass_on(self, out: bytes) -> None:
        """Take note of the stream's progress, and send the client these bytes."""
        stream, pending, now = self._stream, self._pending, self._clock()
        if self._held_bytes or stream.held_bytes:
            self._count_held_bytes()
            if self._allowance.buffer < 0:
                out += stream.release()
                self._count_held_bytes()
        pending.has_shown, pending.why_not_resumable = stream.has_shown, stream.why_not_resumable
        if (tokens := stream.tokens) != pending.tokens:
            self._dispatcher.note_tokens(pending, tokens, now)
            if out and pending.carried_over:
                self._dispatcher.note_carried_over(pending)
        if out:
            await self._write(out)
        elif self._held_bytes and now - self._written_at >= self._context.keep_alive_every:
            await self._write(HOLDING_BACK)

    def _count_held_bytes(self) -> None:
        held = self._stream.held_bytes
        self._allowance.buffer -= held - self._held_bytes
        self._held_bytes = held

    def _rewind(self) -> None:
        self._stream.rewind()
        self._count_held_bytes()
        self._pending.tokens = self._stream.tokens

    async def _raise_if_engine_is_lost(self, wait: float = 0.0) -> None:
        """Return only if the engine is alive, so that the error is this request's own."""
        if self._pending.replica:
            self._leave_replica(was_taken=True)
        link, route = self._link, self._context.api.health_route
        self._dispatcher.note_error(self._pending, self._clock())
        for pause in (0, wait) if wait else (0,):
            await (within(pause, link.closed.wait()) if pause else asyncio.sleep(0))
            if not self._is_lost and await first_of(
                link.upstream.is_dead(route), link.closed.wait()
            ):
                link.engine.probe_now()
                if not self._is_lost:
                    await within(_CONFIRMATION_TIMEOUT, link.closed.wait())
            if self._is_lost:
                raise _EngineLostError
        await self._raise_if_engine_stops()

    async def _raise_if_engine_stops(self) -> None:
        """An engine that someone else stops aborts its requests while /health still says 200."""
        if replica := self._pending.replica:
            if replica.is_bare:
                await self._leave_replica_if_it_stops(replica.name)
            return
        link = self._link
        await asyncio.sleep(_TIME_TO_READ_THE_LOG)
        if link.may_be_failing:
            link.engine.probe_now()
            await until(lambda: link.closed.is_set() or not link.may_be_failing, _EXIT_TIMEOUT)
        # An engine that we drain is lost too, but it aborts nothing before we have cut the rest.
        if self._is_lost and link.may_be_failing:
            raise _EngineLostError

    async def _finish(self, data: bytes) -> web.StreamResponse:
        assert self._response is not None
        self._dispatcher.note_carried_over(self._pending)
        with suppress(*BREAKS):
            await self._response.write_eof(data)
        return self._response

    async def _write(self, data: bytes) -> None:
        assert self._response is not None
        self._written_at, self._pending.waiting_since = self._clock(), math.inf
        try:
            if not self._response.prepared:
                await self._response.prepare(self._request)
            await self._response.write(data)
        except BREAKS:
            raise _ClientLeftError from None
