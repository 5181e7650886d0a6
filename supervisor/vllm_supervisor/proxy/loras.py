"""Passes on the requests that load and unload LoRA adapters, and repeats them to a new engine."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from aiohttp import web
from multidict import CIMultiDict

from vllm_supervisor.model.text import duration, printable, redact
from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.core.errors import RefusalError, message_in
from vllm_supervisor.proxy.core.loras import LARGEST_LORA_REQUEST, MOST_LORAS, LoraChange
from vllm_supervisor.proxy.upstream import BREAKS, TIME_TO_DIE, Upstream, end_to_end
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import within

_COPY_TIMEOUT = 5.0


async def pass_change(context: ProxyContext, request: web.BaseRequest) -> web.Response:
    """Raise one of BREAKS if the engine gives no reply."""
    body = b""
    async for piece in request.content.iter_any():
        body += piece
        if len(body) > LARGEST_LORA_REQUEST:
            message = "A request to load or unload a LoRA adapter must not be larger than 16 KiB."
            raise RefusalError(message, "too_large", 413)
    headers = context.headers_for(request, "content-length", "accept-encoding")

    link = context.link

    async def send() -> web.Response:
        async with await link.upstream.send("POST", request.raw_path, headers, body) as reply:
            answer = await reply.read()
        if change := context.api.read_lora_change(request.path, body):
            change = replace(change, headers=headers)
            if not context.loras.record(change, reply.status):
                detail = f"a restart will not restore more than {MOST_LORAS} LoRA adapters"
                log.warning("lora_not_recorded", detail=detail)
            if reply.status == 200:
                await _copy_to_standby(context, change, link.slot)
        return web.Response(status=reply.status, headers=end_to_end(reply.headers), body=answer)

    # The engine makes the change even if the client leaves, so we must see its answer.
    sending = asyncio.ensure_future(send())
    sending.add_done_callback(lambda done: done.cancelled() or done.exception())
    return await asyncio.shield(sending)


async def restore(
    context: ProxyContext, slot: int, timeout: float, key: str | None, secrets: Collection[str]
) -> None:
    """Give a new engine the adapters that the last one had. If it dies, cancel this."""
    loras = context.loras
    for name in loras.names:
        if changes := loras.begin_restore(name):
            for change in changes:
                answer = await within(timeout, _repeat(context, slot, change, key))
                status, message = answer or (504, f"it did not answer in {duration(timeout)}")
                loras.note_answer(change, status, message)
            loras.end_restore(name)
        if problem := loras.problems.get(name):
            detail = redact(f"could not restore the LoRA adapter {name}: {problem}", secrets)
            log.error("lora_not_restored", detail=printable(detail))


async def _copy_to_standby(context: ProxyContext, change: LoraChange, done_on: int) -> None:
    """The client waits only briefly. A standby that is slow makes the change in its own time."""

    async def copy(upstream: Upstream) -> None:
        with suppress(*BREAKS):  # It has died, and its next launch gets every adapter.
            sending = upstream.send("POST", change.route, change.headers, change.body)
            async with await sending as reply:
                if change.is_load and not reply.ok:
                    why = message_in(await reply.read())
                    context.loras.problems[change.name] = f"the standby did not take it: {why}"

    for link in context.links:
        if link.slot != done_on and link.engine.takes_lora_changes:
            copying = tasks.start("the standby's LoRA change", partial(copy, link.upstream))
            await asyncio.wait([copying], timeout=_COPY_TIMEOUT)


async def _repeat(
    context: ProxyContext, slot: int, change: LoraChange, key: str | None
) -> tuple[int, str]:
    upstream, headers = context.links[slot].upstream, CIMultiDict(change.headers)
    if key:
        headers["Authorization"] = f"Bearer {key.strip()}"
    try:
        async with await upstream.send("POST", change.route, headers, change.body) as reply:
            status, message = reply.status, message_in(await reply.read())
    except BREAKS:
        status, message = 502, "it dropped the connection"
    while status >= 500:  # Only the answer of an engine that lives on says anything of the adapter.
        await asyncio.sleep(TIME_TO_DIE)
        if not await upstream.is_dead(context.api.health_route):
            break
    return status, message
