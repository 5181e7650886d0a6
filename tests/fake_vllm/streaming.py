"""A fast scripted `vllm serve` that generates, for the proxy's tests and benchmark.

SIGUSR1 kills its engine, as a CUDA error does. SIGUSR2 and SIGTERM have it abort its requests and
exit. SIGWINCH hangs the engine behind a server that still answers. `pace` in a request is the time
per token. A request with `gate_at_token` stops at that token of its answer, until the engine fails
or the file `gate-open` exists in $FAKE_VLLM.

`fault` in a request, or `fault.json` in $FAKE_VLLM for all requests, describes a fault:

    after         seconds from the request's start
    at_token      the token of the answer at which it strikes
    after_launch  seconds from the start of serving, whatever the traffic; only in the file
    how           "error" (the default), "exit" or "hang"
    unless        a flag that cures it
"""

import argparse
import asyncio
import hashlib
import json
import os
import resource
import signal
import sys
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import generation
import protocols
from aiohttp import web

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--uds", "--api-key", "--ssl-certfile"):
    parser.add_argument(flag)
parser.add_argument("--lora-modules", nargs="*", default=[])
parser.add_argument("--port", type=int)
parser.add_argument("--device-gib", type=int)
parser.add_argument("--with-worker", action="store_true")
parser.add_argument("--with-metrics", action="store_true")
parser.add_argument("--shutdown-timeout", type=int, default=0)
ARGS, _ = parser.parse_known_args()
ERROR = {"error": {"message": "EngineCore encountered an issue.", "code": 500}}
SHUTDOWN = "[shutdown] API server: shutdown triggered"
routes, dev_routes = web.RouteTableDef(), web.RouteTableDef()
only_slot = asyncio.Lock()
has_fate = asyncio.Event()
fate = None
counters = Counter()
loras = set(ARGS.lora_modules)


def die(how):
    global fate
    fate = how
    has_fate.set()
    if how == "error":
        cause = "RuntimeError: CUDA error: an illegal memory access was encountered"
        print(f"(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] {cause}")
    elif how == "exit":
        os._exit(0)
    elif how == "abort":
        asyncio.get_running_loop().call_later(0.3, os._exit, 0)


def stop():
    """Like vLLM, it goes on generating for --shutdown-timeout before it aborts the rest."""
    print("(APIServer pid=1) INFO 01-02 03:04:05 [launcher.py:1] " + SHUTDOWN)
    counters["stopping"] = True
    asyncio.get_running_loop().call_later(ARGS.shutdown_timeout, die, "abort")


def fault_of(body):
    path = Path(os.environ["FAKE_VLLM"], "fault.json")
    fault = body.get("fault") or (json.loads(path.read_text()) if path.exists() else {})
    return {} if fault.get("unless") in sys.argv else fault


def strike(fault):
    if not fate:
        die(fault.get("how", "error"))


def schedule(fault, moment):
    if moment in fault:
        return asyncio.get_running_loop().call_later(fault[moment], strike, fault)
    return None


async def compute(seconds):
    """Wait for the engine. A dead one answers at once, and a hung one never."""
    if seconds > 0.1:
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(has_fate.wait(), seconds)
    else:
        await asyncio.sleep(seconds)
    if fate == "hang":
        await asyncio.Event().wait()


async def pass_gate(body, token):
    is_open = Path(os.environ["FAKE_VLLM"], "gate-open").exists
    if token < body.get("gate_at_token", token + 1) or fate or is_open():
        return
    if "tag" not in body:
        note("at the gate")
    while not (fate or is_open()):
        await compute(0.01)


def note(what):
    with Path(os.environ["FAKE_VLLM"], "notes").open("a") as file:
        file.write(what + "\n")


@web.middleware
async def guard(request, handler):
    key = f"Bearer {ARGS.api_key}"
    if (
        ARGS.api_key
        and request.method != "OPTIONS"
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
    cards = [{"id": "fake", "root": sys.argv[2]}, *({"id": name} for name in sorted(loras))]
    return web.json_response({"data": cards})


@dev_routes.post("/{action:sleep|wake_up}")
async def change_sleep(request):
    action = request.match_info["action"]
    if Path(os.environ["FAKE_VLLM"], f"cannot-{action}").exists():  # noqa: ASYNC240
        return web.json_response(ERROR, status=500)
    note(action)
    counters["asleep"] = action == "sleep"
    hold_device_memory()
    return web.json_response({})


@dev_routes.get("/is_sleeping")
async def is_sleeping(request):
    return web.json_response({"is_sleeping": bool(counters["asleep"])})


def hold_device_memory():
    """The scripted NVML counts this against the first device, for as long as we are alive."""
    if ARGS.device_gib:
        draft = Path(os.environ["FAKE_VLLM"], f"draft-{os.getpid()}")
        draft.write_text(str(2 if counters["asleep"] else ARGS.device_gib))
        draft.rename(draft.with_name(f"holds-{os.getpid()}"))


@routes.get("/metrics")
async def metrics(request):
    if not ARGS.with_metrics:
        raise web.HTTPNotFound
    names = ("generation_tokens_total", "num_requests_running")
    return web.Response(text="".join(f"vllm:{name} {counters[name]}\n" for name in names))


@routes.options("/v1/completions")
async def preflight(request):
    return web.Response(headers={"Access-Control-Allow-Origin": "*"})


@routes.post("/tokenize")
@routes.post("/detokenize")
async def tokenize(request):
    data = await request.content.read()
    is_ours = data.startswith((b'{"model"', b'{"tokens"', b'{"messages"'))
    if not (is_ours or data.endswith(b'"add_special_tokens":false}')):
        return web.json_response({"count": len(data)})
    if (refusal := unknown_model(body := json.loads(data))) is not None:
        return refusal
    return web.json_response(protocols.whole_answer(request.path, body))


def unknown_model(body):
    if (name := body.get("model") or "").startswith("lora") and name not in loras:
        error = {"message": f"The model `{name}` does not exist."}
        return web.json_response({"error": error}, status=404)
    return None


def weights_in(name):
    path = Path(os.environ["FAKE_VLLM"], name)
    return path.is_file() and path.read_text()


@routes.post("/v1/{action:load|unload}_lora_adapter")
async def change_lora(request):
    """An adapter is a file, which may say that it kills the engine."""
    body, action = await request.json(), request.match_info["action"]
    note(f"{action} {body['lora_name']}")
    weights = weights_in(body.get("lora_path", ""))
    if action == "unload" and body["lora_name"] in loras:
        loras.remove(body["lora_name"])
    elif action == "load" and weights:
        await pass_gate({"gate_at_token": 0} if weights == "slow" else {}, 0)
        if weights == "deadly":
            die("exit")
        loras.add(body["lora_name"])
    else:
        return web.json_response({"error": {"message": "No adapter was found."}}, status=404)
    return web.Response(text="Success")


@routes.post("/v1/completions")
@routes.post("/v1/chat/completions")
@routes.post("/v1/messages")
@routes.post("/v1/responses")
async def generate(request):
    body = json.loads(await request.content.read())
    if counters["stopping"] or counters["asleep"]:
        return web.json_response(ERROR, status=503)
    if "tag" in body:
        note(f"began {body['tag']}")
    if body.get("previous_response_id"):
        await pass_gate(body, 0)
        return web.json_response({"error": {"message": "not found"}}, status=500 if fate else 404)
    if (refusal := unknown_model(body)) is not None:
        return refusal
    timer = schedule(fault_of(body), "after")
    counters["num_requests_running"] += 1
    reply = stream if body.get("stream") else answer
    try:
        if body.get("starves_others") or only_slot.locked():
            async with only_slot:
                return await reply(request, body)
        return await reply(request, body)
    except asyncio.CancelledError:
        if "tag" in body:
            note(f"cancelled {body['tag']}")
        raise
    finally:
        counters["num_requests_running"] -= 1
        if timer:
            timer.cancel()


async def answer(request, body):
    fault, length = fault_of(body), protocols.as_chat(request.path, body)["max_tokens"]
    tokens = min(length, fault.get("at_token", length))
    await pass_gate(body, tokens - 1)
    for _ in range(tokens if ARGS.with_metrics else 1):
        await compute(body.get("pace", 0) * (1 if ARGS.with_metrics else tokens))
        counters["generation_tokens_total"] += 1
    if tokens < length:
        strike(fault)
        await compute(0)
    if fate == "error":
        return web.json_response(ERROR, status=500)
    whole = protocols.whole_answer(request.path, body)
    if fate:  # As on vLLM, only a chat or a completion says that it was aborted.
        whole |= {"choices": [{"finish_reason": fate}]} if "choices" in whole else {"text": ""}
    return web.Response(body=generation.sse(whole)[6:], content_type="application/json")


async def stream(request, body):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    route, fault = request.path, fault_of(body)
    has_choices = route.endswith("completions")
    first_token = generation.tokens_given(generation.prompts_of(protocols.as_chat(route, body))[0])
    events = protocols.events(route, body, uuid.uuid4().hex, lambda: fate == "abort")
    if route == protocols.RESPONSES:  # These come before the engine has the request.
        await response.write(next(events) + next(events))
    for token, event in enumerate(events, first_token):
        if token >= fault.get("at_token", token + 1):
            strike(fault)
        await pass_gate(body, token)
        await compute(0 if token == first_token or fate == "abort" else body.get("pace", 0))
        counters["generation_tokens_total"] += 1
        if fate and has_choices:
            aborted = {"choices": [{"index": 0, "delta": {}, "text": "", "finish_reason": "abort"}]}
            await response.write(generation.sse(ERROR if fate == "error" else aborted))
            await response.write(b"data: [DONE]\n\n")
            break
        if fate == "error":
            if route == protocols.MESSAGES:
                await response.write(b"event: error\n" + generation.sse(ERROR | {"type": "error"}))
            break
        await response.write(event)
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


@routes.route("*", "/v1/{rest:audio/transcriptions|mirror.*}")
async def mirror(request):
    note(f"began {request.path}")
    digest = hashlib.sha256(await request.content.read()).hexdigest()
    await asyncio.sleep(float(request.headers.get("X-Delay", 0)))
    seen = {"target": request.raw_path, "method": request.method, "sha256": digest}
    seen |= {"headers": dict(request.headers), "tls": ARGS.ssl_certfile}
    return web.json_response(seen, status=207, headers=[("X-Twice", "a"), ("X-Twice", "b")])


async def main():
    for number, how in ((signal.SIGUSR1, "error"), (signal.SIGWINCH, "hang")):
        asyncio.get_running_loop().add_signal_handler(number, die, how)
    for number in (signal.SIGUSR2, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    app = web.Application(middlewares=[guard])
    app.add_routes([*routes, *(dev_routes if "VLLM_SERVER_DEV_MODE" in os.environ else ())])
    hold_device_memory()
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, auto_decompress=False)
    await runner.setup()
    while Path(os.environ["FAKE_VLLM"], "loading").exists():  # noqa: ASYNC110, ASYNC240
        await asyncio.sleep(0.01)
    address = ("127.0.0.1", ARGS.port)
    site = (
        web.UnixSite(runner, ARGS.uds, backlog=2048) if ARGS.uds else web.TCPSite(runner, *address)
    )
    await site.start()
    schedule(fault_of({}), "after_launch")
    await asyncio.Event().wait()


if "--cannot-load" in sys.argv:
    sys.exit("ValueError: Model architectures ['NewForCausalLM'] are not supported for now.")
if ARGS.with_worker:  # As vLLM's do, it outlives the server.
    os.posix_spawnp("sleep", ["VLLM::Worker", "3600"], os.environ, setsid=True)
soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
Path(os.environ["FAKE_VLLM"], "descriptor-limit").write_text(str(soft_limit))
resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # vLLM raises its own too.
if (version := Path(os.environ["FAKE_VLLM"], "version")).exists():
    begins = f"Initializing a V1 LLM engine (v{version.read_text()}) with config: ..."
    print(f"(EngineCore pid=1) INFO 01-02 03:04:05 [core.py:1] {begins}")
asyncio.run(main())
