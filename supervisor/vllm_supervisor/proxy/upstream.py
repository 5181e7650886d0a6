"""Sends the proxy's requests to an engine's private address, or to a replica."""

import asyncio
import ssl
from collections.abc import Container, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from vllm_supervisor.model.target import Target
from vllm_supervisor.util.client import SHORTAGES

BREAKS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "te", "trailer", "transfer-encoding"}
_HOP_BY_HOP |= {"upgrade", "expect"}
# vLLM closes an idle connection after 5 s, and a request that meets the close is lost.
_KEEP_IDLE_FOR = 2.0
_READ_AHEAD = 2**14
LONGEST_HEADER = 2**16
TIME_TO_DIE = 0.2
"""An engine can break its requests this long before /health shows that it is dead."""
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=2)
_CONNECT_TIMEOUT = 5.0
FORWARDED_HEADER = "X-Vllm-Supervisor-Forwarded"
"""It marks a request from another supervisor, which is never held and never forwarded again."""
IDENTITY_HEADER = "X-Vllm-Supervisor-Identity"
"""In the reply to such a health check, it names the supervisor and its endpoint."""


def end_to_end(headers: MultiMapping[str], *dropped: str) -> CIMultiDict[str]:
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    unwanted = _HOP_BY_HOP.union(named, dropped)
    return CIMultiDict(
        (name, value) for name, value in headers.items() if name.lower() not in unwanted
    )


def is_shortage(error: BaseException) -> bool:
    """True if a request failed for our own lack of descriptors or memory."""
    return getattr(error, "errno", None) in SHORTAGES


class Upstream:
    def __init__(
        self,
        connector: aiohttp.BaseConnector,
        origin: URL,
        own_headers: Mapping[str, str],
        tls_name: str | None = None,
        connect_timeout: float | None = None,
    ) -> None:
        self.session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=connect_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            read_bufsize=_READ_AHEAD,
            max_field_size=LONGEST_HEADER,
        )
        self._origin = origin
        self._own_headers = own_headers
        self._tls_name = tls_name
        self._clock = asyncio.get_running_loop().time
        self._unanswered: dict[asyncio.Future[aiohttp.ClientResponse], object] = {}
        self._replies: WeakKeyDictionary[aiohttp.ClientResponse, object] = WeakKeyDictionary()
        """These two map each request in flight to its owner."""
        self._health_check = asyncio.Lock()
        self._health_asked_at, self._was_dead = -1.0, False

    @classmethod
    def of_engine(cls, target: Target) -> "Upstream":
        connect = partial(aiohttp.UnixConnector, target.uds) if target.uds else aiohttp.TCPConnector
        return cls(connect(limit=0, keepalive_timeout=_KEEP_IDLE_FOR), URL(target.url), {})

    @classmethod
    def of_replica(cls, address: URL, listed: URL, tls: ssl.SSLContext | None) -> "Upstream":
        """Connect to one address of the listed URL, whose name the certificate must have."""
        connector = aiohttp.TCPConnector(ssl=tls or True, limit=0, keepalive_timeout=_KEEP_IDLE_FOR)
        headers = {"Host": listed.raw_authority, FORWARDED_HEADER: "1"}
        tls_name = listed.raw_host if listed.scheme == "https" else None
        return cls(connector, address, headers, tls_name, _CONNECT_TIMEOUT)

    def url(self, target: str) -> URL:
        """Keep the path as it came, so that the engine's check of the key sees what ours did."""
        path, _, query = target.partition("?")
        scheme, authority = self._origin.scheme, self._origin.raw_authority
        return URL.build(
            scheme=scheme, authority=authority, path=path, query_string=query, encoded=True
        )

    async def send(
        self, method: str, target: str, headers: Mapping[str, str], body: Any, owner: object = None
    ) -> aiohttp.ClientResponse:
        """No redirect is followed, so a client's key goes to this server and to no other."""
        if self._own_headers:
            headers = CIMultiDict(headers)
            headers.update(self._own_headers)
        sending = asyncio.ensure_future(
            self.session.request(
                method,
                self.url(target),
                headers=headers,
                data=body or None,
                allow_redirects=False,
                server_hostname=self._tls_name,
            )
        )
        self._unanswered[sending] = owner
        try:
            reply = await sending
        except asyncio.CancelledError:
            if sending.done() and not sending.cancelled() and not sending.exception():
                sending.result().close()
            if sending in self._unanswered:
                raise
            raise aiohttp.ClientConnectionError("the request was cut") from None
        else:
            if sending not in self._unanswered:  # Its head had just arrived.
                reply.close()
                raise aiohttp.ClientConnectionError("the request was cut")
        finally:
            self._unanswered.pop(sending, None)
        self._replies[reply] = owner
        return reply

    def cut(self, owners: Container[object] | None = None) -> None:
        """Break off the requests of these owners, or all. Whoever waits gets one of BREAKS."""
        for sending, owner in list(self._unanswered.items()):
            if owners is None or owner in owners:
                del self._unanswered[sending]
                sending.cancel()
        for reply, owner in list(self._replies.items()):
            if owners is None or owner in owners:
                reply.close()

    async def is_dead(self, health_route: str) -> bool:
        """A crash breaks all requests at once, so those that ask together share one check."""
        asked_at = self._clock()
        async with self._health_check:
            if self._health_asked_at < asked_at:
                now = self._clock()
                self._was_dead, self._health_asked_at = await self._ask_health(health_route), now
            return self._was_dead

    async def _ask_health(self, route: str) -> bool:
        try:
            async with self.session.get(self.url(route), timeout=_HEALTH_TIMEOUT) as reply:
                return reply.status == 503
        except asyncio.TimeoutError:  # The engine is only busy.
            return False
        except BREAKS as error:
            return not is_shortage(error)
