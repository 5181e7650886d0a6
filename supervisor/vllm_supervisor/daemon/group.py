"""Joins this supervisor to the other nodes of its group."""

import asyncio
import platform
import re
import secrets
from collections.abc import Awaitable, Callable
from typing import NoReturn

from vllm_supervisor import __version__
from vllm_supervisor.core.command import change_by
from vllm_supervisor.core.group.messages import Activity, Sender
from vllm_supervisor.core.group.state import Group, first_state
from vllm_supervisor.core.service.events import GroupTick, ServiceEvent
from vllm_supervisor.daemon.slot import reap_leftovers
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.group.follower import FollowerLink
from vllm_supervisor.group.leader import LeaderLink
from vllm_supervisor.model.text import redact
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.storage.folder import digest
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util import tasks
from vllm_supervisor.util.tasks import errors_logged
from vllm_supervisor.util.waiting import cancel

_TICK_EVERY = 0.5


def group_of(spec: ServiceSpec) -> Group | None:
    """Return the state in which a node begins, or None if this is no node of a group."""
    if (membership := spec.membership) is None:
        return None
    shared = {
        "the supervisor's version": __version__,
        "the engine's version": str(spec.installed_version),
        "the number of nodes": str(membership.size),
        "the site rules": repr(
            [(change_by(r), r.pattern.pattern, r.kind) for r in spec.settings.rules]
        ),
        **membership.shared_arguments,
    }
    digests = {name: digest(redact(text, spec.secrets))[:16] for name, text in shared.items()}
    host = re.sub(r"[^\w.-]", "-", platform.node())[:64]
    return first_state(
        Sender(membership.rank, secrets.token_hex(8), host, digests), membership.size
    )


class GroupNode:
    def __init__(
        self,
        spec: ServiceSpec,
        status: StatusStore,
        post: Callable[[ServiceEvent], None],
        deliver: Callable[[ServiceEvent], Awaitable[object]],
        activity: Callable[[], Activity],
    ) -> None:
        assert spec.membership is not None
        assert spec.settings.group_secret is not None
        address = spec.membership.leader_address(spec.settings.group_port)
        secret, service = spec.settings.group_secret, status.service
        self._link = (
            LeaderLink(address, secret, service, deliver, status.group_rejections)
            if spec.membership.is_leader
            else FollowerLink(address, secret, service, post, activity)
        )
        self.follow = self._link.follow
        self._post = post
        self._tasks: list[asyncio.Task[NoReturn]] = []

    def start(self, state_store: StateStore) -> None:
        async def connect() -> NoReturn:
            # To take part says that this node is clean.
            with errors_logged("could not end what an earlier supervisor left"):
                await reap_leftovers(state_store, 0)
            await self._link.run()

        self._tasks = [
            tasks.start("the group's link", connect),
            tasks.start("the group's clock", self._tick),
        ]

    async def finish(self) -> None:
        await cancel(*self._tasks)
        with errors_logged("could not tell the leader that this node leaves"):
            await self._link.finish()

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_EVERY)
            self._post(GroupTick())
