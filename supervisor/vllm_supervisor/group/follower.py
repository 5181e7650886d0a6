"""A follower's end of the link: it keeps one request open, and sends a new one at each change."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from http import HTTPStatus
from typing import NoReturn

from vllm_supervisor.core.group.messages import LOST_AFTER, Activity, Report
from vllm_supervisor.core.group.replays import Ticket
from vllm_supervisor.core.group.state import Follower
from vllm_supervisor.core.service import following
from vllm_supervisor.core.service.events import LinkFailed, OrderReceived, ServiceEvent
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.group import wire
from vllm_supervisor.model.target import Address, Target, WireProtocol
from vllm_supervisor.util.client import Client
from vllm_supervisor.util.waiting import first_of, within

_RETRY_AFTER = 0.25
_LAST_REPORT_TIMEOUT = 1.0
_WRONG_SECRET = "its group-secret is not the same as this node's"
_OTHER_RELEASE = "it runs a release of the supervisor whose messages differ from this node's"


class FollowerLink:
    def __init__(
        self,
        address: Address,
        secret: str,
        service: ServiceState,
        post: Callable[[ServiceEvent], None],
        activity: Callable[[], Activity],
    ) -> None:
        self._address = address
        self._requests = wire.Codec(wire.Request, secret)
        self._replies = wire.Codec(wire.Reply, secret)
        self._post = post
        self._activity = activity
        self._client = Client(Target(WireProtocol.HTTP, address))
        self._report = _report_of(service)
        self._changed = asyncio.Event()
        self._counter = 0
        self._ticket: Ticket | None = None
        self._revision: int | None = None

    async def run(self) -> NoReturn:
        while True:
            self._changed.clear()
            if problem := await first_of(self._exchange(), self._until_changed()):
                self._revision = None
                self._post(LinkFailed(problem))
                await asyncio.sleep(_RETRY_AFTER)

    def follow(self, service: ServiceState) -> None:
        if (report := _report_of(service)) != self._report:
            self._report = report
            self._changed.set()

    async def finish(self) -> None:
        """Tell the leader that this node has left. Call this when `run` has been cancelled."""
        self._revision = None
        await within(_LAST_REPORT_TIMEOUT, self._exchange())
        await self._client.close()

    async def _until_changed(self) -> None:
        await self._changed.wait()

    async def _exchange(self) -> str | None:
        """Send the report, and post the order that comes back. Return the problem, if any."""
        self._counter += 1
        report = replace(self._report, activity=self._activity())
        body = self._requests.encode(
            wire.Request(report, self._counter, self._ticket, self._revision)
        )
        answer = await self._client.request(wire.ROUTE, LOST_AFTER, body)
        if answer.status == HTTPStatus.FORBIDDEN:
            return _WRONG_SECRET
        if answer.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            return _OTHER_RELEASE
        if not answer.ok:
            return f"its supervisor does not answer at {self._address} ({answer})"
        try:
            reply, _ = self._replies.decode(answer.body, body["signature"])
        except wire.NotSignedError:
            return f"what answers at {self._address} does not have the group-secret"
        except wire.UnreadableError:
            return _OTHER_RELEASE
        self._ticket, self._revision = reply.ticket, reply.revision
        if reply.order:
            self._post(OrderReceived(reply.order))
        return None


def _report_of(service: ServiceState) -> Report:
    assert isinstance(service.group, Follower)
    return following.report_of(service, service.group)
