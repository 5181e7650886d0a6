"""The proxy's side of the engine's private socket."""

import asyncio
from collections.abc import Mapping
from typing import Any

import aiohttp
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from vllm_supervisor.relay.asking import encode, parse

BREAKS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"}
_HOP_BY_HOP |= {"upgrade", "expect"}
# vLLM closes an idle connection after 5 s, and a request that meets the close is lost.
_KEEP_IDLE_FOR = 2.0
_READ_AHEAD = 2**14
LONGEST_HEADER = 2**16
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=2)


def end_to_end(headers: MultiMapping[str], *dropped: str) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    unwanted = _HOP_BY_HOP.union(named, dropped)
    return CIMultiDict(
        (name, value) for name, value in headers.items() if name.lower() not in unwanted
    )


class Upstream:
    def __init__(self, socket_path: str) -> None:
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(socket_path, limit=0, keepalive_timeout=_KEEP_IDLE_FOR),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=_READ_AHEAD,
            max_field_size=LONGEST_HEADER,
        )

    @staticmethod
    def url(target: str) -> URL:
        """As the client wrote it, so that vLLM's check of the key sees what ours did."""
        path, _, query = target.partition("?")
        return URL.build(
            scheme="http", host="localhost", path=path, query_string=query, encoded=True
        )

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Any
    ) -> aiohttp.ClientResponse:
        return await self.session.request(
            method, self.url(target), headers=headers, data=body or None, allow_redirects=False
        )

    async def says_it_is_dead(self) -> bool:
        try:
            async with self.session.get(self.url("/health"), timeout=_HEALTH_TIMEOUT) as reply:
                return reply.status == 503
        except asyncio.TimeoutError:  # Only busy.
            return False
        except BREAKS:
            return True

    async def spell(self, ids: list[int], model: object, headers: Mapping[str, str]) -> str | None:
        """The text of some token ids, if the engine will tell."""
        body = encode({"model": model, "tokens": ids})
        async with await self.send("POST", "/detokenize", headers, body) as reply:
            text = parse(await reply.read()).get("prompt")
        return text if isinstance(text, str) else None
