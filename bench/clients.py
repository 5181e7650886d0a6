"""Clients that keep asking for short streams, and do not retry."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator

import aiohttp

from bench.server import URL

CLIENTS, TOKENS, PAUSE_AFTER_A_LOSS = 4, 32, 1.0
_numbers = itertools.count()


class Clients:
    def __init__(self) -> None:
        self.tokens: list[float] = []
        """The moment at which each arrived."""
        self.lost = 0
        self._is_over = False
        self._asking = asyncio.gather(*(self._keep_asking() for _ in range(CLIENTS)))

    async def finish(self, patience: float) -> None:
        self._is_over = True
        await asyncio.wait([self._asking], timeout=patience)
        self._asking.cancel()
        await asyncio.gather(self._asking, return_exceptions=True)

    async def _keep_asking(self) -> None:
        while not self._is_over:
            try:
                async for moment in _stream():
                    self.tokens.append(moment)
            except aiohttp.ClientError:
                self.lost += 1
                await asyncio.sleep(PAUSE_AFTER_A_LOSS)


async def tokens_per_second() -> float:
    """Of one stream on an idle engine, from its first token on."""
    moments = [moment async for moment in _stream()]
    return (len(moments) - 1) / (moments[-1] - moments[0])


async def _stream() -> AsyncIterator[float]:
    body = {"prompt": f"Story {next(_numbers)}.", "max_tokens": TOKENS, "temperature": 0}
    body |= {"stream": True, "ignore_eos": True}
    ending, timeout = None, aiohttp.ClientTimeout(total=None)
    async with aiohttp.request(
        "POST", f"{URL}/v1/completions", json=body, timeout=timeout
    ) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                for choice in json.loads(line[6:]).get("choices", ()):
                    ending = choice["finish_reason"]
                    yield time.monotonic()
    if ending != "length":
        raise aiohttp.ClientPayloadError("the answer is not whole")
