"""A fast scripted `vllm serve` that generates, for the proxy's tests and benchmark.

SIGUSR1 kills its engine, as a CUDA error does. SIGUSR2 has it abort its requests and exit. A
request that holds POISON kills the engine too. `pace` in a request is the time per token.
"""

import argparse
import asyncio
import hashlib
import os
import signal
import uuid
from pathlib import Path

import generation
from aiohttp import web

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--uds", "--api-key", "--ssl-certfile"):
    parser.add_argument(flag)
parser.add_argument("--port", type=int)
parser.add_argument("--with-worker", action="store_true")
ARGS, _ = parser.parse_known_args()
ERROR = {"error": {"message": "EngineCore encountered an issue.", "code": 500}}
routes = web.RouteTableDef()
only_slot = asyncio.Lock()
fate = None


def die(how):
    global fate
    fate = how
    if how == "error":
        cause = "RuntimeError: CUDA error: an illegal memory access was encountered"
        print(f"(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] {cause}")
    else:
        asyncio.get_running_loop().call_later(0.1, os._exit, 0)


def note(what):
    with Path(os.environ["FAKE_VLLM"], "notes").open("a") as file:
        file.write(what + "\n")


@web.middleware
async def guard(request, handler):
    key = f"Bearer {ARGS.api_key}"
    if (
        ARGS.api_key
        and request.path.startswith("/v1")
        and request.headers.get("Authorization") != key
    ):
        return web.json_response({"error": "Unauthorized"}, status=401)
    return await handler(request)


@routes.get("/health")
async def health(request):
    return web.Response(status=503 if fate == "error" else 200)


@routes.get("/v1/models")
async def models(request):
    return web.json_response({"data": [{"id": "fake"}]})


@routes.post("/detokenize")
async def detokenize(request):
    return web.json_response({"prompt": generation.spell((await request.json())["tokens"])})


@routes.post("/v1/completions")
@routes.post("/v1/chat/completions")
async def generate(request):
    body = await request.json()
    if "tag" in body:
        note(f"began {body['tag']}")
    if "POISON" in str(body.get("messages") or body["prompt"]):
        await asyncio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGSTOP if body.get("hangs") else signal.SIGUSR1)
        await asyncio.sleep(0.01)
    try:
        if body.get("starves_others") or only_slot.locked():
            async with only_slot:
                return await (stream(request, body) if body.get("stream") else answer(body))
        return await (stream(request, body) if body.get("stream") else answer(body))
    except asyncio.CancelledError:
        note(f"cancelled {body.get('tag')}")
        raise


async def answer(body):
    await asyncio.sleep(body.get("pace", 0) * body["max_tokens"])
    if fate == "error":
        return web.json_response(ERROR, status=500)
    choice = {
        "text": "" if fate else generation.whole_text(body),
        "finish_reason": fate or "length",
    }
    return web.Response(
        body=generation.sse({"choices": [choice]})[6:], content_type="application/json"
    )


async def stream(request, body):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for event in generation.events(body, uuid.uuid4().hex):
        if fate:
            aborted = {"choices": [{"index": 0, "delta": {}, "text": "", "finish_reason": "abort"}]}
            await response.write(generation.sse(ERROR if fate == "error" else aborted))
            await response.write(b"data: [DONE]\n\n")
            break
        await response.write(event)
        await asyncio.sleep(body.get("pace", 0))
    return response


@routes.get("/v1/realtime")
async def realtime(request):
    socket = web.WebSocketResponse(protocols=["speech"])
    await socket.prepare(request)
    async for message in socket:
        if message.data == "bye":
            await socket.close(code=4001)
        else:
            await (socket.send_str if isinstance(message.data, str) else socket.send_bytes)(
                message.data
            )
    return socket


@routes.route("*", "/v1/{rest:load_lora_adapter|audio/transcriptions|mirror.*}")
async def mirror(request):
    note(f"began {request.path}")
    digest = hashlib.sha256(await request.content.read()).hexdigest()
    await asyncio.sleep(float(request.headers.get("X-Delay", 0)))
    seen = {"target": request.raw_path, "method": request.method, "sha256": digest}
    seen |= {"headers": dict(request.headers), "tls": ARGS.ssl_certfile}
    return web.json_response(seen, status=207, headers=[("X-Twice", "a"), ("X-Twice", "b")])


async def main():
    for number, how in ((signal.SIGUSR1, "error"), (signal.SIGUSR2, "abort")):
        asyncio.get_running_loop().add_signal_handler(number, die, how)
    app = web.Application(middlewares=[guard])
    app.add_routes(routes)
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, auto_decompress=False)
    await runner.setup()
    while Path(os.environ["FAKE_VLLM"], "loading").exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.01)
    address = ("127.0.0.1", ARGS.port)
    site = (
        web.UnixSite(runner, ARGS.uds, backlog=2048) if ARGS.uds else web.TCPSite(runner, *address)
    )
    await site.start()
    await asyncio.Event().wait()


if ARGS.with_worker:  # As vLLM's do, it outlives the server.
    os.posix_spawnp("sleep", ["VLLM::Worker", "3600"], os.environ, setsid=True)
asyncio.run(main())
