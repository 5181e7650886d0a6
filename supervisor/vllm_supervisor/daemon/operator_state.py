"""Keeps a cordon, and a pause with a deadline, across a restart of the supervisor."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from vllm_supervisor.core.machine.events import PauseAsked
from vllm_supervisor.core.service.events import CordonAsked, PauseOver, ServiceEvent
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Transition
from vllm_supervisor.storage.store import StateStore


class OperatorStateKeeper:
    def __init__(self, store: StateStore, post: Callable[[ServiceEvent], None]) -> None:
        self._store = store
        self._post = post
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def restore(self) -> None:
        stored = self._store.operator
        if stored.cordoned:
            self._post(CordonAsked(is_cordoned=True))
        if stored.paused_until and (left := stored.paused_until - time.time()) > 0:
            self._post(PauseAsked(left))

    def follow(self, service: ServiceState, transition: Transition) -> None:
        store = self._store
        if transition.reason in {Reason.CORDONED, Reason.UNCORDONED}:
            store.save_operator(replace(store.operator, cordoned=service.is_cordoned))
        elif transition.reason in {Reason.PAUSED, Reason.RESUMED}:
            self._set_timer(deadline := service.paused_until)
            by_the_clock = deadline and time.time() + deadline - self._loop.time()
            store.save_operator(replace(store.operator, paused_until=by_the_clock))

    def _set_timer(self, deadline: float | None) -> None:
        if self._timer:
            self._timer.cancel()
        if deadline:
            self._timer = self._loop.call_at(deadline, self._post, PauseOver(deadline))
