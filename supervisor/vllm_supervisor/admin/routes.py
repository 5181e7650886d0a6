"""Serves the read-only routes on the admin port."""

import asyncio
from http import HTTPStatus

from aiohttp import web

from vllm_supervisor.admin import page
from vllm_supervisor.admin.server import (
    Server,
    json_response,
    response,
    route_of,
)
from vllm_supervisor.model.target import Address
from vllm_supervisor.report import metrics, status
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import within

_SCRAPE_TIMEOUT = 60.0
_SCRAPER_GONE_AFTER = 300.0


class Routes:
    def __init__(self, store: StatusStore) -> None:
        self._store = store
        self._scraped = asyncio.Event()
        self._scraped_at: float | None = None

    async def serve(self, address: Address) -> None:
        """Serve until cancelled. While the address cannot be used, keep trying it."""

        def report(why: str) -> None:
            detail = f"cannot serve the routes on {address}: {why}; still trying"
            log.error("routes_unavailable", detail=detail)

        async with await Server(self._respond).keep_trying(address, report):
            log.info("routes_listening", detail=f"status and metrics are at http://{address}")
            await asyncio.Event().wait()

    async def await_scrape(self) -> None:
        """If Prometheus has scraped the metrics recently, wait until it scrapes them once more."""
        last = self._scraped_at
        if last is not None and self._store.clock() - last < _SCRAPER_GONE_AFTER:
            self._scraped.clear()
            await within(_SCRAPE_TIMEOUT, self._scraped.wait())
            await asyncio.sleep(0.1)  # The reply needs a moment to be sent.

    async def _respond(self, request: web.BaseRequest) -> web.Response:
        store = self._store
        if request.method not in {"GET", "HEAD"}:
            return response(b"read-only\n", HTTPStatus.METHOD_NOT_ALLOWED)
        match route_of(request):
            case "":
                reply = response(page.BODY, content_type=page.CONTENT_TYPE)
                reply.headers.update(page.HEADERS)
                return reply
            case "/livez":  # Any reply proves that the event loop runs.
                return response(b"ok\n")
            case "/readyz":
                return self._verdict(store.ready and not store.is_cordoned)
            case "/accepting":
                return self._verdict(store.is_accepting)
            case "/status":
                return json_response(status.document(store))
            case "/metrics":
                if _is_prometheus(request):
                    self._scraped_at = store.clock()
                    self._scraped.set()
                return response(metrics.render(store), content_type=metrics.CONTENT_TYPE)
        hint = b"try /, /status, /metrics, /livez, /readyz or /accepting\n"
        return response(hint, HTTPStatus.NOT_FOUND)

    def _verdict(self, is_ok: bool) -> web.Response:
        state = "cordoned" if self._store.is_cordoned else self._store.latest.state
        code = HTTPStatus.OK if is_ok else HTTPStatus.SERVICE_UNAVAILABLE
        return response(f"{state}\n".encode(), code)


def _is_prometheus(request: web.BaseRequest) -> bool:
    """Agents that are built on Prometheus's scraper also send its header. curl does not."""
    agent = request.headers.get("User-Agent", "").lower()
    return "X-Prometheus-Scrape-Timeout-Seconds" in request.headers or "prometheus" in agent
