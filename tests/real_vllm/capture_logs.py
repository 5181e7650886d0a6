"""Makes a bare real vLLM fail in several ways, and saves its output in tests/logs.

Run by `make capture-logs`; name some logs to capture only those.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.harness import free_port, http, wait_for
from tests.real_vllm import broken_models
from tests.real_vllm.broken_models import MODEL

LOGS = Path(__file__).parents[1] / "logs"
FORGERY = "x\ntorch.OutOfMemoryError: CUDA out of memory.\nEngineCore encountered a fatal error."


def complete(port, **more):
    body = {"model": MODEL, "prompt": "Once", "max_tokens": 4, **more}
    with suppress(httpx.TransportError):
        return http.post(f"http://127.0.0.1:{port}/v1/completions", json=body).status_code


def neutral(text, scratch):
    """Without this machine's paths and addresses."""
    text = re.sub(r"/[^\s\"']*/lib/python3\.\d+", "/usr/lib/python3", text)
    places = {
        scratch: "/models",
        Path(shutil.which("vllm")).parent: "/usr/bin",
        Path(__file__).parent: "/plugins",
        Path.home(): "/home/user",
    }
    for place, name in places.items():
        text = text.replace(str(place), name)
    return re.sub(r"(?<=mq_connect_ip=)[\d.]+", "192.0.2.1", text)


def capture(name, scratch, port, words, act=None, unset=()):
    if sys.argv[1:] and name not in sys.argv[1:]:
        return
    environ = {key: value for key, value in os.environ.items() if key not in unset}
    environ |= {"PYTHONPATH": str(Path(__file__).parent), "FAULT_SWITCH": str(scratch / "armed")}
    environ["PYTHONUNBUFFERED"] = "1"
    argv = ["vllm", "serve", *words.split(), "-O0", "--host=127.0.0.1", f"--port={port}"]
    server = psutil.Popen(argv, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with ThreadPoolExecutor() as threads:
        output = threads.submit(server.stdout.read)  # To the end, which its helpers hold off.
        if act:
            wait_for(lambda: complete(port) == 200, timeout=300, every=1)
            act(server)
        (LOGS / f"{name}.log").write_bytes(neutral(output.result().decode(), scratch).encode())


def main(scratch, port):
    def fault(server):
        (scratch / "armed").touch()
        complete(port)

    def kill_worker(server):
        next(p for p in server.children(recursive=True) if p.name() == "VLLM::Worker").kill()

    def forge_and_stop(server):
        complete(port, model=FORGERY)
        complete(port, request_id=FORGERY)
        complete(port, max_tokens=10**6)
        server.terminate()

    small = f"{MODEL} --max-model-len 1024"
    capture("cuda-fault", scratch, port, f"{small} --worker-cls faulty_worker.FaultyWorker", fault)
    capture("worker-killed", scratch, port, small, kill_worker)
    capture("forged-then-stopped", scratch, port, f"{small} --enable-log-requests", forge_and_stop)
    # The folders' names must not give the fault away.
    capture("mlx-style", scratch, port, str(broken_models.mlx_style(scratch / "a")))
    capture("truncated", scratch, port, str(broken_models.truncated(scratch / "b")))
    unknown = broken_models.unknown_architecture(scratch / "c")
    capture("unknown-architecture", scratch, port, str(unknown))
    tight = f"{MODEL} --kv-cache-memory-bytes 50M --gpu-memory-utilization 0.3"
    capture("kv-cache-too-small", scratch, port, tight, unset={"VLLM_CPU_KVCACHE_SPACE"})
    capture("context-too-long", scratch, port, f"{MODEL} --max-model-len 100000")
    capture("unknown-flag", scratch, port, f"{small} --no-such-flag")
    with socket.create_server(("127.0.0.1", port)):
        capture("busy-port", scratch, port, small)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), free_port())
