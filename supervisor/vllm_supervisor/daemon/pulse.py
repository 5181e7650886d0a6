"""What the watchers of one launch share: its log, and whether it has served."""

import asyncio
from collections.abc import Callable, Collection

from vllm_supervisor.core.stopwatch import Stopwatch
from vllm_supervisor.daemon.backlog import Backlog
from vllm_supervisor.diagnosis.reader import LogReader
from vllm_supervisor.host.evidence import oom_kills
from vllm_supervisor.report.log import log

_QUIET_SPELL = 0.15
_LONGEST_SETTLING = 0.5


class Pulse:
    def __init__(self, secrets: Collection[str], on_ready: Callable[[], None]) -> None:
        self.reader = LogReader(secrets, one_launch=True)
        self.log = self.reader.launch
        self.alarm = asyncio.Event()
        """Set by a fatal-looking line."""
        self.serving = False
        self.oom_kills = oom_kills()
        """The count when the engine last worked."""
        self._on_ready = on_ready
        self._clock = asyncio.get_running_loop().time
        self._heard_at = 0.0
        self._backlog = Backlog(self._read, self.reader.skip)

    def hear(self, stream: str, chunk: bytes) -> None:
        self._heard_at = self._clock()
        self._backlog.add(stream, chunk)

    def _read(self, stream: str, chunk: bytes) -> None:
        phase = self.log.startup_phase
        if self.reader.feed(stream, chunk):
            self.alarm.set()
        if (reached := self.log.startup_phase) is not phase:
            log.info("startup_phase", detail=reached.replace("_", " "), phase=reached)

    def worked_since(self, bookmark: int) -> None:
        """The engine has shown life after this place in its log."""
        self.log.forget_before(bookmark)
        if not self.log.alarmed:
            self.oom_kills = oom_kills()
        if not self.serving:
            self.serving = True
            self.log.mark_serving()
            self.reader.novelty = None
            self._on_ready()

    async def settle(self) -> None:
        """Wait until the traceback is in: for a lull in the output, but not for long."""
        deadline = self._clock() + _LONGEST_SETTLING
        await asyncio.sleep(0.01)  # Output may be in the pipe and not yet heard.
        while True:
            wait = min(self._heard_at + _QUIET_SPELL, deadline) - self._clock()
            if wait <= 0:
                return self._backlog.catch_up()
            await asyncio.sleep(wait)


class Ticker:
    def __init__(self, every: float) -> None:
        self._every = every
        self._clock = asyncio.get_running_loop().time
        self._stopwatch = Stopwatch(self._clock(), longest_lap=4 * every)

    async def tick(self) -> float:
        """Wait, and return the witnessed time since the tick before."""
        await asyncio.sleep(self._every)
        return self._stopwatch.lap(self._clock())
