"""One node of a scripted engine that spans several. The first node goes on as `streaming.py`.

The nodes meet once, as vLLM's do. If one is lost, the first logs gloo's error and hangs, and if one
falls silent, it hangs without a word. A headless node never exits because another has.

On a headless node, SIGUSR1 makes the worker log a CUDA error and stop working. After SIGUSR2 it
logs that error and works on. `fault.json` in
$FAKE_VLLM has it log an `error` soon `after` each meeting and exit, `unless` a flag is there.
The first node appends the arguments and variables of all nodes to the file `meetings`.
"""

import argparse
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
import time
from pathlib import Path

parser = argparse.ArgumentParser(allow_abbrev=False)
for flag in ("--nnodes", "--node-rank", "--master-port"):
    parser.add_argument(flag, type=int, default=0)
parser.add_argument("--master-addr")
ARGS, _ = parser.parse_known_args()
ADDRESS = (ARGS.master_addr, ARGS.master_port)
FOLDER = Path(os.environ["FAKE_VLLM"])
ME = {"rank": ARGS.node_rank, "pid": os.getpid(), "argv": sys.argv, "environ": dict(os.environ)}
CUDA_ERROR = "torch.AcceleratorError: CUDA error: an illegal memory access was encountered"
LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
SILENT_AFTER = 2


def say(message, level="INFO"):
    print(
        f"(Worker_PP{ARGS.node_rank} pid={os.getpid()}) {level} 01-02 03:04:05 [w.py:1] {message}"
    )


def say_exception(exception):
    for line in ("WorkerProc hit an exception.", "Traceback (most recent call last):", exception):
        say(line, "ERROR")


def lead():
    with socket.create_server(ADDRESS) as server:
        others = [server.accept()[0] for _ in range(ARGS.nnodes - 1)]
    nodes = [ME, *(json.loads(other.makefile().readline()) for other in others)]
    with (FOLDER / "meetings").open("a") as file:
        file.write(json.dumps(sorted(nodes, key=lambda node: node["rank"])) + "\n")
    for other in others:
        other.sendall(b"!")
    threading.Thread(target=watch, args=(others,), daemon=True).start()
    runpy.run_path(str(Path(__file__).with_name("streaming.py")))


def watch(others):
    heard_at = dict.fromkeys(others, time.monotonic())
    while time.monotonic() - min(heard_at.values()) < SILENT_AFTER:
        for other in select.select(others, [], [], 0.1)[0]:
            signs = other.recv(4096)
            heard_at[other] = time.monotonic() if signs.endswith(b".") else -SILENT_AFTER
            if not signs:
                say_exception(LOST_PEER)
    while True:  # The server may not have set its handler yet.
        os.kill(os.getpid(), signal.SIGWINCH)
        time.sleep(0.1)


def follow():
    def stop_working(*_):
        first.sendall(b"!")
        say_exception(CUDA_ERROR)
        time.sleep(3600)

    signal.signal(signal.SIGUSR1, stop_working)
    signal.signal(signal.SIGUSR2, lambda *_: say_exception(CUDA_ERROR))
    while (first := socket.socket()).connect_ex(ADDRESS):
        time.sleep(0.02)
    first.sendall(json.dumps(ME).encode() + b"\n")
    first.recv(1)
    say("Starting to load model fake...")
    file, began = FOLDER / "fault.json", time.monotonic()
    fault = json.loads(file.read_text()) if file.exists() else {}
    while not select.select([first], [], [], 0.1)[0]:
        first.sendall(b".")
        is_due = fault and time.monotonic() - began >= fault.get("after", 0)
        if is_due and fault.get("unless") not in sys.argv:
            sys.exit(say_exception(fault.get("error", CUDA_ERROR)))
    say_exception(LOST_PEER)
    time.sleep(3600)


follow() if ARGS.node_rank else lead()
