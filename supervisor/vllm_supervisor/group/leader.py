"""The leader's end of the link: it takes each follower's report, and replies with an order."""

import asyncio
import ipaddress
import math
from collections import Counter
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import NoReturn

from aiohttp import web

from vllm_supervisor.admin.server import Server, json_response, response, route_of
from vllm_supervisor.core.group.messages import REPORT_EVERY, GroupOrder, Sender
from vllm_supervisor.core.group.replays import Admission, ReplayGuard
from vllm_supervisor.core.group.state import Leader
from vllm_supervisor.core.service import leading
from vllm_supervisor.core.service.events import ReportReceived, ServiceEvent
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.group import wire
from vllm_supervisor.model.group import Rejection
from vllm_supervisor.model.target import Address
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import within

_WARN_EVERY = 60.0
_PROBLEMS = {
    Rejection.NOT_SIGNED: "it is not signed with this node's group-secret",
    Rejection.UNREADABLE: "it cannot be read, so that node may run another release",
    Rejection.REPLAYED: "it is a repeat, or it came after a newer one",
}


class LeaderLink:
    def __init__(
        self,
        address: Address,
        secret: str,
        service: ServiceState,
        deliver: Callable[[ServiceEvent], Awaitable[object]],
        rejections: Counter[Rejection],
    ) -> None:
        """`deliver` returns once the core has taken the event, and `follow` has been called."""
        self._address = address
        self._requests = wire.Codec(wire.Request, secret)
        self._replies = wire.Codec(wire.Reply, secret)
        self._service = service
        self._deliver = deliver
        self._rejections = rejections
        self._guard = ReplayGuard(self._leader.me.run, len(self._leader.peers) + 1)
        self._clock = asyncio.get_running_loop().time
        self._order: GroupOrder | None = None
        self._revision = 0
        self._revised = asyncio.Event()
        self._warned_at = -math.inf

    async def run(self) -> NoReturn:
        address, server = self._address, Server(self._respond, wire.LARGEST_MESSAGE)
        host = address.host if _is_fixed(address.host) else "::"

        def report(why: str) -> None:
            detail = f"cannot listen for the other nodes on {address}: {why}; still trying"
            log.error("group_unavailable", detail=detail)

        async with await server.keep_trying(Address(host, address.port), report):
            log.info("group_listening", detail=f"the other nodes connect to {address}")
            while True:
                await asyncio.Event().wait()

    def follow(self, service: ServiceState) -> None:
        """Send the delayed replies if the order has changed."""
        self._service = service
        if (order := leading.common_order(service, self._leader)) != self._order:
            self._order, self._revision = order, self._revision + 1
            self._revised.set()
            self._revised = asyncio.Event()

    async def finish(self) -> None:
        """The core exits only once the followers have the last order, so nothing is left to do."""

    @property
    def _leader(self) -> Leader:
        assert isinstance(self._service.group, Leader)
        return self._service.group

    async def _respond(self, http: web.BaseRequest) -> web.Response:
        try:
            body = await http.content.readexactly(
                min(http.content_length or 0, wire.LARGEST_MESSAGE)
            )
            request, signature = self._requests.decode(body)
            if route_of(http) != wire.ROUTE:
                raise wire.UnreadableError
        except (EOFError, OSError):  # A follower gives up a request as soon as it has more to say.
            return response(b"cut\n", HTTPStatus.BAD_REQUEST)
        except (wire.NotSignedError, web.RequestPayloadError):
            return self._reject(http, Rejection.NOT_SIGNED, HTTPStatus.FORBIDDEN)
        except wire.UnreadableError:
            return self._reject(http, Rejection.UNREADABLE, HTTPStatus.UNPROCESSABLE_ENTITY)
        sender = request.report.sender
        now, is_serving = self._clock(), self._service.primary.is_serving
        admission = self._guard.admit(sender, request.counter, request.ticket, now, is_serving)
        if admission is Admission.REPLAYED:
            return self._reject(http, Rejection.REPLAYED, HTTPStatus.CONFLICT)
        if admission is Admission.NEEDS_TICKET:
            reply = wire.Reply(self._guard.ticket(now))
            return json_response(self._replies.encode(reply, signature))
        if admission is Admission.TAKEN:
            await self._deliver(ReportReceived(request.report))
        if request.known_revision == self._revision:
            await within(REPORT_EVERY, self._revised.wait())
        return json_response(self._replies.encode(self._reply_to(sender), signature))

    def _reply_to(self, sender: Sender) -> wire.Reply:
        order = leading.order_for(self._service, self._leader, sender)
        return wire.Reply(self._guard.ticket(self._clock()), order, self._revision)

    def _reject(self, http: web.BaseRequest, why: Rejection, status: HTTPStatus) -> web.Response:
        self._rejections[why] += 1
        if self._clock() - self._warned_at >= _WARN_EVERY:
            self._warned_at = self._clock()
            detail = f"rejected a message from {http.remote} on the group-port: {_PROBLEMS[why]}"
            log.warning("group_message_rejected", detail=detail)
        return response(b"rejected\n", status)


def _is_fixed(host: str) -> bool:
    """A host's own name often stands for a loopback address there, which no other node reaches."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return True
