"""Finds the other replicas, and keeps checking which of them can stand in for this one."""

import asyncio
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, NoReturn

import aiohttp
from yarl import URL

from vllm_supervisor.model.records import ReplicaStatus
from vllm_supervisor.model.target import Target
from vllm_supervisor.model.text import printable
from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.core.failover import Model, difference
from vllm_supervisor.proxy.core.requests import Replica
from vllm_supervisor.proxy.upstream import BREAKS, IDENTITY_HEADER, Upstream, is_shortage
from vllm_supervisor.util import tasks
from vllm_supervisor.util.json_objects import parse_object
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import in_thread, within

MOST_REPLICAS = 64
_CHECK_EVERY, _SHORTEST_PAUSE = 2.0, 0.1
_ASK_FOR_MODELS_EVERY = 30.0
_TIMEOUT = 2.0
_SILENCES_UNTIL_LOST = 5
_LARGEST_ANSWER = 2**20
_LONGEST_PROBLEM = 200


class _NotUsableError(Exception):
    """Its message says why a replica cannot be used."""


class _Description(NamedTuple):
    models: Mapping[str, Model]
    version: object
    at: float


@dataclass
class _Peer:
    """One address of a listed URL."""

    url: str
    family: int
    upstream: Upstream
    problem: str | None = "it has not been checked yet"
    identity: str | None = None
    """What another supervisor calls itself and its engine. A bare engine has none."""
    description: _Description | None = field(default=None, repr=False)
    silences: int = 0
    is_listed: bool = True


class Replicas:
    def __init__(self, context: ProxyContext) -> None:
        self._context = context
        self._urls: tuple[str, ...] = ()
        self._client_cert: tuple[str, str | None] | None = None
        self._key: dict[str, str] = {}
        self._watching: asyncio.Task[None] | None = None
        self._clock = asyncio.get_running_loop().time
        self._peers: dict[str, _Peer] = {}
        self._unresolved: dict[str, str] = {}
        self._ours: _Description | None = None
        self._tls: ssl.SSLContext | None = None
        self._reported: list[ReplicaStatus] = []

    @property
    def statuses(self) -> list[ReplicaStatus]:
        return self._reported

    def watch(self, urls: tuple[str, ...], own: Target) -> None:
        """Call this again after a reload. Our model may differ then, so all is checked anew."""
        self._urls, self._client_cert, self._ours = urls, own.client_cert, None
        self._key = {"Authorization": f"Bearer {own.api_key.strip()}"} if own.api_key else {}
        self._unresolved.clear()
        for peer in self._peers.values():
            peer.is_listed, peer.description = peer.is_listed and peer.url in urls, None
        if self._watching:
            self._watching.cancel()
        if urls or self._watching:
            self._tell_dispatcher()
            self._watching = tasks.start("the check of the replicas", self._keep_checking)

    async def _keep_checking(self) -> NoReturn:
        if self._tls is None and any(URL(url).scheme == "https" for url in self._urls):
            self._tls = await in_thread(self._make_tls)
        while True:
            self._context.replicas_in_doubt.clear()
            await asyncio.gather(self._describe_ours(), *map(self._resolve, self._urls))
            await asyncio.gather(*map(self._check, self._still_in_the_settings()))
            self._tell_dispatcher()
            self._report()
            await self._forget_unlisted()
            await asyncio.sleep(_SHORTEST_PAUSE)
            await within(_CHECK_EVERY, self._context.replicas_in_doubt.wait())

    def _still_in_the_settings(self) -> list[str]:
        """An address that the operator has removed no longer gets our key."""
        return [name for name, peer in self._peers.items() if peer.url in self._urls]

    def _make_tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if self._client_cert:
            context.load_cert_chain(*self._client_cert, password="")
        return context

    async def _resolve(self, url: str) -> None:
        """If the lookup fails, the addresses stay. A name server's outage is not a replica's."""
        origin = URL(url).origin()
        look_up = partial(socket.getaddrinfo, origin.host, origin.port, type=socket.SOCK_STREAM)
        try:
            found = await within(_TIMEOUT, in_thread(look_up))
        except (OSError, UnicodeError):
            found = None
        if not found:
            self._unresolved[url] = "its name cannot be resolved"
            return
        self._unresolved.pop(url, None)
        addresses = {origin.with_host(str(at[0])): family for family, *_, at in found}
        for name, peer in self._peers.items():
            if peer.url == url:
                peer.is_listed = URL(name) in addresses
        for address, family in addresses.items():
            if str(address) not in self._peers and len(self._peers) < MOST_REPLICAS:
                upstream = Upstream.of_replica(address, origin, self._tls)
                self._peers[str(address)] = _Peer(url, family, upstream)
                self._context.replicas[str(address)] = upstream

    async def _describe_ours(self) -> None:
        link = self._context.link
        if not link.closed.is_set() and self._is_due(self._ours, since=link.opened_at):
            try:
                self._ours = await self._describe(link.upstream)
            except (_NotUsableError, *BREAKS):  # The last description is the best that we have.
                return

    async def _check(self, name: str) -> None:
        """Each result counts at once, so that a silent replica does not delay the others."""
        peer = self._peers[name]
        try:
            await self._examine(peer)
            is_avoided = name in self._context.dispatcher.mover.avoided_replicas
            peer.problem = "it has left a request without an answer" if is_avoided else None
        except _NotUsableError as error:
            peer.problem = printable(str(error))[:_LONGEST_PROBLEM]
        except BREAKS as error:
            if is_shortage(error):
                return
            peer.problem, peer.description = _describe_error(error), None
            peer.silences += 1
        if peer.silences >= _SILENCES_UNTIL_LOST:  # A lost host closes no connection.
            peer.upstream.cut()
        self._tell_dispatcher()

    async def _examine(self, peer: _Peer) -> None:
        route = self._context.api.health_route
        status, headers, _ = await self._get(peer.upstream, route)
        before, peer.identity, peer.silences = peer.identity, headers.get(IDENTITY_HEADER), 0
        if status != 200 or self._is_ourselves(peer):
            peer.description = None
            raise _NotUsableError(f"its {route} answers {status}")
        if peer.identity != before or self._is_due(peer.description):
            peer.description = peer.description if peer.identity == before else None
            peer.description = await self._describe(peer.upstream)
        assert peer.description is not None
        ours = self._ours.models if self._ours else self._context.api.models
        if problem := difference(ours, peer.description.models):
            raise _NotUsableError(problem)

    async def _describe(self, upstream: Upstream) -> _Description:
        status, _, body = await self._get(upstream, "/v1/models", self._key)
        if status != 200:
            raise _NotUsableError(f"its /v1/models answers {status} to our API key")
        _, _, version = await self._get(upstream, "/version")
        models = self._context.api.read_models(body)
        return _Description(models, (parse_object(version) or {}).get("version"), self._clock())

    async def _get(
        self, upstream: Upstream, route: str, headers: Mapping[str, str] | None = None
    ) -> tuple[int, Mapping[str, str], bytes]:
        async def get() -> tuple[int, Mapping[str, str], bytes]:
            async with await upstream.send("GET", route, headers or {}, None) as reply:
                body = b""
                while len(body) < _LARGEST_ANSWER and (piece := await reply.content.readany()):
                    body += piece
                return reply.status, reply.headers, body

        if answer := await within(_TIMEOUT, get()):
            return answer
        raise asyncio.TimeoutError

    def _is_due(self, description: _Description | None, since: float = 0.0) -> bool:
        oldest = max(since, self._clock() - _ASK_FOR_MODELS_EVERY)
        return description is None or description.at < oldest

    def _is_ourselves(self, peer: _Peer) -> bool:
        return (peer.identity or "").startswith(self._context.supervisor_id)

    def _usable(self) -> dict[str, _Peer]:
        """One replica must not count twice, as it would with an IPv4 and an IPv6 address."""
        families: dict[str, int] = {}
        usable: dict[str, str] = {}
        for name, peer in self._peers.items():
            is_ready = peer.is_listed and peer.problem is None and peer.description
            if is_ready and families.setdefault(peer.url, peer.family) == peer.family:
                usable.setdefault(peer.identity or name, name)
        return {name: self._peers[name] for name in usable.values()}

    def _tell_dispatcher(self) -> None:
        ours = self._ours and self._ours.version
        ready = (
            Replica(name, peer.description.version == ours, is_bare=peer.identity is None)
            for name, peer in self._usable().items()
            if peer.description
        )
        self._context.dispatcher.note_replicas(tuple(ready), self._clock())

    def _report(self) -> None:
        usable = self._usable()
        statuses = [ReplicaStatus(url, False, why) for url, why in self._unresolved.items()]
        statuses += (
            ReplicaStatus(name, name in usable, peer.problem)
            for name, peer in self._peers.items()
            if peer.is_listed and not self._is_ourselves(peer) and (peer.problem or name in usable)
        )
        for status in (each for each in statuses if each not in self._reported):
            if status.ready:
                log.info("replica_ready", detail=f"the replica {status.url} is ready")
            else:
                detail = f"the replica {status.url} is not used: {status.problem}"
                log.warning("replica_unusable", detail=detail)
        self._reported = statuses

    async def _forget_unlisted(self) -> None:
        """A pod leaves its Service before it stops, so its requests may still finish."""
        in_use = {r.replica.name for r in self._context.dispatcher.queue.in_flight if r.replica}
        gone = [n for n, peer in self._peers.items() if not peer.is_listed and n not in in_use]
        sessions = [self._context.replicas.pop(name).session for name in gone]
        self._peers = {name: peer for name, peer in self._peers.items() if name not in gone}
        for session in sessions:
            await session.close()


def _describe_error(error: BaseException) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", None) or "it is not valid"
        return f"its certificate is not trusted: {why}"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if isinstance(error, aiohttp.ClientConnectorError):
        return "it cannot be reached"
    return "it does not answer"
