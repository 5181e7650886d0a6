"""The background tasks that run whatever the engine is doing."""

import asyncio
import time
from collections.abc import Callable
from typing import NoReturn

from vllm_supervisor.core.machine.events import Tick
from vllm_supervisor.core.service.events import TrafficSeen
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.process import memory
from vllm_supervisor.process.output import Console
from vllm_supervisor.util.log import log

_REPORT_DROPS_EVERY = 10.0
_TRIM_EVERY = 10.0
_TICK_EVERY = 30.0
_REPORT_TRAFFIC_EVERY = 0.5


async def tick(settings: Callable[[], Settings], post: Callable[[Tick], None]) -> NoReturn:
    while True:
        await asyncio.sleep(
            min(_TICK_EVERY, settings().stable_after / 4, settings().retry_faster_after / 4)
        )
        now, window = time.localtime(), settings().retry_faster_window
        post(Tick(bool(window and window.holds(now.tm_hour * 60 + now.tm_min))))


async def report_traffic(
    see: Callable[[], TrafficSeen], post: Callable[[TrafficSeen], None]
) -> NoReturn:
    while True:
        await asyncio.sleep(_REPORT_TRAFFIC_EVERY)
        post(see())


async def trim_heap() -> NoReturn:
    while True:
        await asyncio.sleep(_TRIM_EVERY)
        memory.return_free_heap()


async def report_drops(console: Console) -> NoReturn:
    reported = 0
    while True:
        await asyncio.sleep(_REPORT_DROPS_EVERY)
        if (dropped := console.dropped) > reported:
            detail = f"dropped {dropped - reported} bytes of output that could not be written"
            log.warning("output_dropped", detail=detail, bytes=dropped - reported)
            reported = dropped
