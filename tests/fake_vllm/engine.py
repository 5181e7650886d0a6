"""A scripted stand-in for `vllm serve`, with real child processes, sockets and shared memory.

$FAKE_VLLM names a folder. `script.json` there lists the traits of each launch, and the last entry
repeats. Each launch writes `launch-N.json`, logs its requests to `requests-N`, and takes its mode
from `mode-N` as it runs.
"""

import argparse
import json
import os
import signal
import socket
import socketserver
import ssl
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler
from pathlib import Path

FOLDER = Path(os.environ["FAKE_VLLM"])
NUMBER = 1 + len(list(FOLDER.glob("launch-*.json")))
MODE_FILE = FOLDER / f"mode-{NUMBER}"
SCRIPT = json.loads((FOLDER / "script.json").read_text())
TRAITS = SCRIPT[min(NUMBER, len(SCRIPT)) - 1]
CUDA_ERROR = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
# In these modes a request that needs the engine gets no answer.
WAITING = {"frozen", "queue", "prefill", "compiler", "cache", "finishing", "turning"}
WAITING |= {"checkpoint_preparing"}
SCALING = {
    "scaling": "The model is currently scaling. Please try again later.",
    "retired": "This data-parallel rank has been retired and is awaiting shutdown.",
}

parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
for flag in ("--uds", "--api-key", "--config", "--ssl-certfile", "--ssl-keyfile", "--ssl-ca-certs"):
    parser.add_argument(flag)
parser.add_argument("--port", type=int, default=int(os.environ.get("FAKE_PORT", 0)))
parser.add_argument("--served-model-name", default="fake")
parser.add_argument("--headless", action="store_true")
ARGS, _ = parser.parse_known_args()


def mode():
    if TRAITS.get("needs_worker"):
        worker = json.loads((FOLDER / f"launch-{NUMBER}.json").read_text())["pids"]["worker"]
        if (state := state_of(worker)) in "TZ":
            return "frozen" if state == "T" else "dead"
    return MODE_FILE.read_text() if MODE_FILE.exists() else TRAITS.get("mode", "ok")


def engines():
    """How many take requests, and how many are in /metrics, which keeps those that were removed."""
    path, at_start = FOLDER / "engines", TRAITS.get("engines", 1)
    now = int(path.read_text()) if path.exists() else at_start
    return now, max(now, at_start)


def await_mode(condition):
    while not condition(now := mode()):
        time.sleep(0.025)
    return now


def say(message, level="INFO", process="EngineCore"):
    print(f"({process} pid={os.getpid()}) {level} 01-02 03:04:05 [core.py:1] {message}")


def say_traceback(marker, exception):
    say(marker, "ERROR")
    say("Traceback (most recent call last):", "ERROR")
    time.sleep(0.05)  # The cause comes a little after the alarm, as it does from a real engine.
    say(exception, "ERROR")


def fork(title, detach=False):
    """A child that ignores SIGTERM, never notices its parent's death, and keeps our pipes open."""
    read_end, write_end = os.pipe()
    if (child := os.fork()) == 0:
        if detach:
            os.setsid()
            if os.fork():
                os._exit(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path("/proc/self/comm").write_text(title)
        os.write(write_end, str(os.getpid()).encode())
        time.sleep(300)
        os._exit(0)
    if detach:
        os.waitpid(child, 0)
    return int(os.read(read_end, 16))


def state_of(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def is_alive(pid):
    return state_of(pid) != "Z"


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=""):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        with open(self.connection.fileno(), "wb", closefd=False) as plain:
            # uvloop uses write(), which, unlike send(), counts as the process's I/O.
            (self.wfile if ARGS.ssl_certfile else plain).write(data)

    def admit(self):
        with (FOLDER / f"requests-{NUMBER}").open("a") as file:
            file.write(self.path + "\n")
        # A test may change the mode at any moment, so one answer must come from one reading.
        self.mode = await_mode("captured".__ne__)
        is_exempt = self.path == "/health" and TRAITS.get("health_while_scaling")
        if (error := SCALING.get(self.mode)) and not is_exempt:
            self.reply(503, {"error": error})
            return False
        key = TRAITS.get("api_key") or ARGS.api_key or os.environ.get("VLLM_API_KEY")
        if key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {key}":
            self.reply(401, {"error": "Unauthorized"})
            return False
        return True

    def do_GET(self):
        if not self.admit():
            return
        if self.path == "/health":
            self.reply(503 if self.mode in {"device_fault", "dead", "loading"} else 200)
        elif self.path == "/v1/models":
            self.reply(200, {"data": [{"id": ARGS.served_model_name}, {"id": "an-adapter"}]})
        elif self.path == "/metrics":
            self.reply(200, metrics())
        elif self.path == "/is_sleeping" and TRAITS.get("dev_mode"):
            self.reply(200, {"is_sleeping": self.mode == "asleep"})
        elif self.path == "/health_generate" and TRAITS.get("health_generate"):
            if self.mode.startswith("checkpoint_"):
                self.reply(503, {"status": "not_ready", "reason": "sleeping"})
            else:
                self.reply(503 if self.mode == "frozen" else 200)
        elif self.path == "/checkpoint/status" and "--enable-sleep-mode" in sys.argv:
            now = await_mode(lambda now: now not in {"frozen", "captured", "checkpoint_restoring"})
            state = now.partition("checkpoint_")[2] or "running"
            self.reply({"prepared": 200, "failed": 500}.get(state, 503), {"state": state})
        else:
            self.reply(404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.admit():
            return
        if self.path not in TRAITS.get("routes", ["/v1/chat/completions", "/v1/completions"]):
            self.reply(TRAITS.get("unsupported_status", 404), {"error": {"code": 400}})
        elif body.get("model") != ARGS.served_model_name:
            self.reply(404, {"error": {"code": 404}})
        elif "P2pNcclConnector" in " ".join(sys.argv):
            os._exit(1)
        elif TRAITS.get("diffusion") and body.get("temperature", 1) != 1:
            print("refused a temperature")
            self.reply(400, {"error": {"message": "The temperature is not yet supported"}})
        elif int((rank := self.headers["X-data-parallel-rank"]) or 0) >= engines()[0]:
            self.reply(400, {"error": {"message": f"data_parallel_rank {rank} is out of range"}})
        else:
            now = await_mode(lambda now: now not in {*WAITING, "captured", f"frozen_{rank}"})
            statuses = {
                "device_fault": 500,
                "dead": 500,
                "errors": 500,
                "no_chat": 400,
                "limited": 429,
            }
            statuses |= {"overloaded": 503, "rejecting": 503, "loading": 503}
            statuses |= {f"checkpoint_{end}": 503 for end in ("prepared", "restoring", "failed")}
            is_spared = now == "no_chat" and "chat" not in self.path
            status = 200 if is_spared else statuses.get(now, 200)
            text = "!" * body.get("max_tokens", 1) if now == "garbage" else " Tuesday and Wednesday"
            self.reply(status, {"choices": [{"finish_reason": "length", "text": text}]})
            (FOLDER / f"did-{NUMBER}-answer").touch()


def metrics():
    def moving(*modes):
        return time.monotonic() if mode() in modes else 0.0

    http = 'http_requests_total{handler="/v1/completions",method="POST",status="2xx"}'
    page = f"{http} {moving('finishing')}\n"
    if "--disable-log-stats" in sys.argv:
        return page
    series = {
        "generation_tokens_total": moving("queue", "overloaded"),
        "kv_cache_usage_perc": moving("prefill"),
        "num_requests_running": float(TRAITS.get("running", 0) if mode() == "queue" else 0),
        "corrupted_requests_total": 3.0 if mode() == "corrupting" else 0.0,
    }
    serving, listed = engines()
    for rank in range(listed):
        figures = series if rank < serving else {"num_requests_running": 1.0}
        page += "".join(f'vllm:{name}{{engine="{rank}"}} {n}\n' for name, n in figures.items())
    return page + "#" * TRAITS.get("metrics_padding", 0)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    address_family = socket.AF_UNIX if ARGS.uds else socket.AF_INET
    request_queue_size = 64

    def handle_error(self, *_):
        pass


def listen():
    server = Server(ARGS.uds or ("127.0.0.1", ARGS.port), Handler)
    if ARGS.ssl_certfile:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(ARGS.ssl_certfile, ARGS.ssl_keyfile)
        if ARGS.ssl_ca_certs:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(ARGS.ssl_ca_certs)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
    return server


def record_launch():
    segment = Path(f"/dev/shm/psm_{uuid.uuid4().hex[:8]}")
    os.open(segment, os.O_CREAT | os.O_RDWR, 0o600)
    rpc_path, rpc = FOLDER / f"rpc-{NUMBER}", socket.socket(socket.AF_UNIX)
    rpc.bind(str(rpc_path))
    rpc.detach()
    earlier = [json.loads(path.read_text()) for path in FOLDER.glob("launch-*.json")]
    record = {
        "argv": sys.argv[1:],
        "environ": dict(os.environ),
        "config": ARGS.config and Path(ARGS.config).read_text(),
        "files": [str(segment), str(rpc_path)],
        "alive_from_before": [p for old in earlier for p in old["pids"].values() if is_alive(p)],
        "pids": {
            "api": os.getpid(),
            "worker": fork("VLLM::Worker"),
            "daemonised": fork("helper", detach=True),
        },
        "at": time.monotonic(),
    }
    draft = FOLDER / "draft"
    draft.write_text(json.dumps(record))
    draft.rename(FOLDER / f"launch-{NUMBER}.json")


def is_cured():
    given = " ".join([*sys.argv, *map("=".join, os.environ.items())])
    return "cured_by" in TRAITS and TRAITS["cured_by"] in given


def start_up():
    say(f"Initializing a V1 LLM engine (v{TRAITS.get('version', '0.32.0')}) with config: ...")
    say("Starting to load model fake...")
    if tokens := TRAITS.get("cache_tokens"):
        say(f"GPU KV cache size: {tokens:,} tokens")
    shard = 0
    while (now := mode()) in {"held", "reading", "loading_shards", "repeating"}:
        shard += 1
        if now == "reading":
            with Path("/dev/zero").open("rb") as zeros:
                zeros.read(2**20)
        elif now == "loading_shards":
            print(f"\rLoading shards: 1% | {shard}/999 [00:01, 9.1it/s]", end="", file=sys.stderr)
        elif now == "repeating":
            say(f"Still waiting after {shard} seconds")
        time.sleep(0.02)
    if TRAITS.get("replay") and not is_cured():
        sys.exit(os.write(1, Path(TRAITS["replay"]).read_bytes()) and 1)
    if (error := TRAITS.get("start_error")) and not is_cured():
        say_traceback("EngineCore failed to start.", CUDA_ERROR if error == "cuda" else error)
        if not TRAITS.get("lingers"):
            sys.exit(1)
        time.sleep(300)


def act(now, server):
    if now == "exit":
        os._exit(0)
    elif now in {"device_fault", "forged", "scaling"}:
        say_traceback("EngineCore encountered a fatal error.", CUDA_ERROR)
    elif now == "dead" and TRAITS.get("last_words"):
        os.write(1, Path(TRAITS["last_words"]).read_bytes())
    elif now == "deaf":
        server.shutdown()
        server.server_close()
    elif now == "compiler":
        fork("ptxas")
    elif now == "emit":
        for name, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            stream.buffer.write((FOLDER / f"emit-{name}").read_bytes())
            stream.flush()
    while mode() == now == "cache":
        Path(os.environ["TRITON_CACHE_DIR"], uuid.uuid4().hex).mkdir(parents=True)
        time.sleep(0.05)
    (FOLDER / f"did-{NUMBER}-{now}").touch()


def on_sigterm(*_):
    (FOLDER / f"did-{NUMBER}-sigterm").touch()
    if not TRAITS.get("ignores_sigterm"):
        say_traceback("AsyncLLM output_handler failed.", "EngineDeadError: a clean stop says this")
        os._exit(0)


def main():
    if "--help" in sys.argv:
        sys.exit(print("usage: vllm serve [model_tag] --tensor-parallel-size N"))
    signal.signal(signal.SIGTERM, on_sigterm)
    record_launch()
    start_up()
    if ARGS.headless:
        say("init engine (profile, create kv cache, warmup model) took 0.01 seconds")
    server = None if ARGS.headless else listen()
    if "lives_for" in TRAITS:  # After its first answer.
        await_mode(lambda _: (FOLDER / f"did-{NUMBER}-answer").exists())
        time.sleep(TRAITS["lives_for"])
        os._exit(0)
    while True:
        now = mode()
        act(now, server)
        await_mode(now.__ne__)


main()
