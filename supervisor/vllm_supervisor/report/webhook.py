"""Delivers notices in order, in the background. A failed delivery is only logged and counted."""

import asyncio
from collections.abc import Mapping
from typing import NoReturn

from vllm_supervisor.util.client import post_outside
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import within

MOST_WAITING = 16
_TIMEOUT = 5.0
_RETRY_DELAYS = (1.0, 2.0, 4.0)


class Webhook:
    def __init__(self, url: str | None) -> None:
        self.failures = 0
        self.url = url
        """Without one, no notice is sent."""
        self._waiting: asyncio.Queue[Mapping[str, object]] = asyncio.Queue(MOST_WAITING)
        self._is_flushing = asyncio.Event()

    def send(self, notice: Mapping[str, object]) -> None:
        if self.url is None:
            return
        if self._waiting.full():
            # Drop the oldest notice, because the newest has the current state.
            self._waiting.get_nowait()
            self._finish("too many notices are waiting")
        self._waiting.put_nowait(notice)

    async def deliver(self) -> NoReturn:
        while True:
            notice, problem = await self._waiting.get(), "the supervisor failed to send it"
            try:
                problem = await self._post(notice) or ""
            finally:
                self._finish(problem)

    async def flush(self, timeout: float) -> None:
        """Wait until the waiting notices are delivered, for at most `timeout` seconds.

        From now on only the last notice is retried, so that older ones cannot use up the time.
        """
        self._is_flushing.set()
        await within(timeout, self._waiting.join())

    async def _post(self, notice: Mapping[str, object]) -> str | None:
        """Send one notice. Return None if it was delivered, and otherwise the reason why not."""
        if (url := self.url) is None:
            return None
        reply = await post_outside(url, notice, _TIMEOUT)
        for delay in _RETRY_DELAYS:
            is_temporary = reply.status in {0, 408, 429} or reply.status >= 500
            if not is_temporary or (self._is_flushing.is_set() and not self._waiting.empty()):
                break
            await asyncio.sleep(delay)
            reply = await post_outside(url, notice, _TIMEOUT)
        return None if reply.ok else str(reply)

    def _finish(self, problem: str | None) -> None:
        if problem:
            self.failures += 1
            log.warning("webhook_failed", detail=f"a notice was not delivered: {problem}")
        self._waiting.task_done()
