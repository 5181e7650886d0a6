"""A fast scripted `sglang serve` that generates. It takes the orders of fake_vllm/streaming.py.

As the real one does, it answers before its warm-up ends, gives no ids in a streamed chat, leaves
files behind, and ends itself with SIGKILL after a fault. The warm-up lasts while the file
`warming-up` exists in $FAKE_VLLM. A token is one character, and depends on all those before it.
"""

import argparse
import asyncio
import json
import os
import signal
import sys
import tempfile
import uuid
import zlib
from collections import Counter
from pathlib import Path

from aiohttp import web

FOLDER = Path(os.environ["FAKE_VLLM"])
CUDA_ERROR = "RuntimeError: CUDA error: an illegal memory access was encountered"
parser = argparse.ArgumentParser()
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=30000)
parser.add_argument("--api-key")
parser.add_argument("--node-rank", type=int, default=0)
parser.add_argument("--enable-metrics", action="store_true")
ARGS, _ = parser.parse_known_args()
routes = web.RouteTableDef()
only_slot = asyncio.Lock()
state = Counter()


def say(message, ranks=""):
    print(f"[2026-01-02 03:04:05{ranks}] {message}", file=sys.stderr)


def note(what):
    with (FOLDER / "notes").open("a") as file:
        file.write(what + "\n")


def fail(how="error"):
    state["is_stuck"] = True
    if how == "hang":
        return
    frame = '  File "/env/sglang/srt/managers/scheduler.py", line 1, in event_loop_overlap'
    traceback = f"Traceback (most recent call last):\n{frame}\n    step()\n{CUDA_ERROR}\n"
    say(f"Scheduler hit an exception: {traceback}", " TP0 PID7")
    say("SIGQUIT received. signum=None, frame=None. It usually means one child failed.")
    waits = os.environ.get("SGLANG_CUDA_COREDUMP_BEFORE_CRASH") != "0"
    asyncio.get_running_loop().call_later(65 * waits, os.kill, os.getpid(), signal.SIGKILL)


async def wait_while(condition):
    while condition():  # noqa: ASYNC110 - a file has no event to wait for.
        await asyncio.sleep(0.01)


def ids_of(text):
    return list(map(ord, text))


def prompt_of(body):
    if "messages" not in body:
        return ids_of(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
    turns = "".join(f"<{each['role']}>{each['content']}" for each in body["messages"])
    return body.get("input_ids") or ids_of(turns + "<assistant>")


async def generate(body, ids):
    path = FOLDER / "fault.json"
    fault = json.loads(path.read_text()) if path.exists() else {}
    for count in range(body.get("max_tokens") or 16):
        if count == fault.get("at_token") and fault.get("unless") not in sys.argv:
            fail(fault.get("how", "error"))
        if count == body.get("gate_at_token") and not (FOLDER / "gate-open").exists():
            note("at the gate")
            await wait_while(lambda: not (FOLDER / "gate-open").exists())
        await asyncio.sleep(body.get("pace", 0))
        await wait_while(lambda: state["is_stuck"])
        ids.append(ord("abcdé 東"[zlib.crc32(repr(ids).encode()) % 7]))
        state["tokens"] += 1
        yield ids[-1]


@routes.post("/v1/completions")
@routes.post("/v1/chat/completions")
async def complete(request):
    body = await request.json()
    is_chat, prompt = "messages" in body, prompt_of(body)
    if is_chat and body.get("stream") and body.get("return_token_ids"):
        return web.json_response({"message": "return_token_ids is not supported"}, status=400)
    head, ids = {"id": uuid.uuid4().hex, "model": body.get("model", "default")}, list(prompt)
    if not body.get("stream"):
        async with only_slot:
            text = "".join([chr(token) async for token in generate(body, ids)])
        content = {"message": {"content": text}} if is_chat else {"text": text}
        return web.json_response(head | {"choices": [content | {"finish_reason": "length"}]})

    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)

    async def send(**fields):
        await response.write(f"data: {json.dumps(head | fields)}\n\n".encode())

    async def send_choice(text, **more):
        content = {"delta": {"content": text}} if is_chat else {"text": text}
        await send(choices=[{"index": 0, "finish_reason": None, **content, **more}])

    if is_chat:
        await send_choice("", delta={"role": "assistant", "content": ""})
    async for token in generate(body, ids):
        first = {"prompt_token_ids": prompt} if len(ids) == len(prompt) + 1 else {}
        more = {"token_ids": [token], **first} if body.get("return_token_ids") else {}
        await send_choice(chr(token), **more)
    await send_choice("", finish_reason="length")
    if body.get("stream_options", {}).get("include_usage"):
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids) - len(prompt)}
        await send(choices=[], usage=usage | {"total_tokens": len(ids)})
    await response.write(b"data: [DONE]\n\n")
    return response


@routes.post("/tokenize")
async def tokenize(request):
    return web.json_response({"tokens": prompt_of(await request.json())})


@routes.post("/detokenize")
async def detokenize(request):
    return web.json_response({"text": "".join(map(chr, (await request.json())["tokens"]))})


@routes.get("/ready")
@routes.get("/health")
async def ready(request):
    is_slow = request.path == "/health" and (state["is_stuck"] or only_slot.locked())
    return web.Response(status=200 if state["is_warm"] and not is_slow else 503)


@routes.get("/checkpoint/status")
async def checkpoint(_):
    is_prepared = (FOLDER / "checkpoint").exists()
    return web.json_response({"state": "prepared" if is_prepared else "running"})


@routes.get("/v1/models")
async def models(_):
    return web.json_response({"data": [{"id": sys.argv[2], "root": sys.argv[2]}]})


@routes.get("/v1/loads")
async def loads(_):
    load = {"dp_rank": 0, "num_running_reqs": int(only_slot.locked())}
    return web.json_response({"loads": [load | {"num_used_tokens": state["tokens"]}]})


@routes.get("/metrics")
async def metrics(_):
    state["iterations"] += 1
    page = f'sglang:realtime_tokens_total{{mode="decode"}} {state["tokens"]}\n'
    page += f"sglang:scheduler_iterations_total {state['iterations']}\n"
    return web.Response(text=page, status=200 if ARGS.enable_metrics else 404)


@web.middleware
async def guard(request, handler):
    is_open = request.path.startswith(("/health", "/ready", "/metrics")) or not ARGS.api_key
    if not is_open and request.headers.get("Authorization") != f"Bearer {ARGS.api_key}":
        return web.json_response({"error": "Unauthorized"}, status=401)
    return await handler(request)


def leave_files():
    segment = f"/dev/shm/sglang_loads_{uuid.uuid4().hex[:12]}.shm"
    os.open(segment, os.O_CREAT | os.O_RDWR, 0o600)
    folder = tempfile.mkdtemp(dir=os.environ.get("PROMETHEUS_MULTIPROC_DIR"))
    note(f"left {segment} {folder}")


async def main():
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, fail)
    loop.add_signal_handler(signal.SIGWINCH, fail, "hang")
    loop.add_signal_handler(signal.SIGTERM, os._exit, 0)
    leave_files()
    say("server_args={'model_path': 'fake', 'mem_fraction_static': 0.8, 'device': 'cuda'}")
    say("Load weight begin. avail mem=1.00 GB", " TP0 PID7")
    await wait_while((FOLDER / "loading").exists)
    if ARGS.node_rank == 0:
        app = web.Application(middlewares=[guard])
        app.add_routes(routes)
        await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
        await web.TCPSite(runner, ARGS.host, ARGS.port, backlog=4096).start()
        say("INFO:     Application startup complete.")
        await wait_while((FOLDER / "warming-up").exists)
        state["is_warm"] = True
        say("The server is fired up and ready to roll!")
    await asyncio.Event().wait()


asyncio.run(main())
