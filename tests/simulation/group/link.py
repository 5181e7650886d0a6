"""The messages of a group, which can be lost, late or repeated. This stands in for `group`."""

import asyncio

from tests.simulation.clock import now
from vllm_supervisor.core.group.messages import LOST_AFTER, REPORT_EVERY
from vllm_supervisor.core.group.replays import Admission, ReplayGuard
from vllm_supervisor.core.service import following, leading
from vllm_supervisor.core.service.events import LinkFailed, OrderReceived, ReportReceived

_LONGEST_DELAY = 20


class LeaderLink:
    def __init__(self, world, node):
        self._node = node
        self._guard = ReplayGuard(node.service.group.me.run, world.scenario.size)
        self._order, self._revision, self._delayed = None, 0, []

    async def run(self):
        pass

    def finish(self):
        pass

    def follow(self):
        service = self._node.service
        if (order := leading.common_order(service, service.group)) != self._order:
            self._order, self._revision = order, self._revision + 1
            delayed, self._delayed = self._delayed, []
            for timer, answer in delayed:
                timer.cancel()
                answer()

    def receive(self, report, counter, ticket, revision, reply):
        def answer():
            service = self._node.service
            self._delayed = [each for each in self._delayed if each[1] is not answer]
            if not self._node.is_gone:
                order = leading.order_for(service, service.group, report.sender)
                reply(self._guard.ticket(now()), order, self._revision)

        admission = self._guard.admit(report.sender, counter, ticket, now())
        if admission is Admission.NEEDS_TICKET:
            reply(self._guard.ticket(now()), None, None)
        elif admission is not Admission.REPLAYED:
            if admission is Admission.TAKEN:
                self._node.post(ReportReceived(report))
            if revision == self._revision:
                timer = asyncio.get_running_loop().call_later(REPORT_EVERY, answer)
                self._delayed.append((timer, answer))
            else:
                answer()


class FollowerLink:
    def __init__(self, world, node):
        self._world, self._node = world, node
        self._report = self._ticket = self._revision = self._timeout = None
        self._counter = 0

    async def run(self):
        self.follow()

    def finish(self):
        self._send()

    def follow(self):
        service = self._node.service
        if (report := following.report_of(service, service.group)) != self._report:
            self._report = report
            self._send()

    def _send(self):
        if self._timeout:
            self._timeout.cancel()
        if self._node.is_gone:
            return
        self._counter = counter = self._counter + 1
        self._timeout = asyncio.get_running_loop().call_later(LOST_AFTER, self._fail)

        def reply(*fields):
            self._carry(self._take_reply, counter, *fields)

        self._carry(self._deliver, self._report, counter, self._ticket, self._revision, reply)

    def _deliver(self, *request):
        if leader := self._world.nodes.get(0):
            leader.link.receive(*request)

    def _take_reply(self, counter, ticket, order, revision):
        """The signature binds a reply to its request, and only the latest request is open."""
        if counter == self._counter:
            self._ticket, self._revision = ticket, revision
            if order:
                self._node.post(OrderReceived(order))
            if counter == self._counter:
                self._send()

    def _fail(self):
        self._revision = None
        self._node.post(LinkFailed("no answer in time"))
        self._send()

    def _carry(self, receive, *message):
        world, later = self._world, asyncio.get_running_loop().call_later
        rng, loss = world.rng, world.loss
        if world.is_cut_off(self._node.rank) or rng.random() < loss:
            return
        is_late = rng.random() < loss
        later(rng.uniform(0, _LONGEST_DELAY / 4 if is_late else 0.02), receive, *message)
        if rng.random() < loss:
            later(rng.uniform(0, _LONGEST_DELAY), receive, *message)
