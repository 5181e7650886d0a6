"""Measures what an idle supervisor costs, beside AWS's standard-supervisor, on real vLLM.

Each wraps the same server in turn. Its own processes are all those that are not vLLM's.
"""

import argparse
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
START_TIMEOUT = 600
SETTLE = 10


def measure(name: str, wrapper: list[str], seconds: float) -> None:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    flags = f"{MODEL} --host 127.0.0.1 --port {port} --max-model-len 1024 -O0".split()
    top = psutil.Popen([*wrapper, *flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        server = await_server(top, port)
        time.sleep(SETTLE)
        own = {top, *top.children(recursive=True)} - {server, *server.children(recursive=True)}
        cpu_before = cpu_seconds(own)
        time.sleep(seconds)
        cpu = (cpu_seconds(own) - cpu_before) / seconds
        memory = [process.memory_full_info() for process in own]
        rss, pss = sum(m.rss for m in memory) / MIB, sum(m.pss for m in memory) / MIB
        print(f"| {name} | {len(own)} | {rss:.1f} MiB | {pss:.1f} MiB | {cpu:.2%} |", flush=True)
    finally:
        stop(top)


def await_server(top: psutil.Process, port: int) -> psutil.Process:
    for _ in range(START_TIMEOUT):
        time.sleep(1)
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (port,):
                return psutil.Process(connection.pid)
        if top.status() == psutil.STATUS_ZOMBIE:
            break
    sys.exit("vLLM did not start; `make run` shows why")


def cpu_seconds(processes: set[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def stop(top: psutil.Process) -> None:
    processes = [top, *top.children(recursive=True)]
    top.terminate()
    for process in psutil.wait_procs(processes, timeout=30)[1]:
        process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120, help="how long to measure each")
    ours = str(Path(sys.executable).with_name("vllm-supervisor"))
    parser.add_argument("--supervisor", default=ours, help="which installation of ours to run")
    options = parser.parse_args()
    peer = shutil.which("standard-supervisor") or sys.exit("standard-supervisor is not on PATH")

    print("| Supervisor | Processes | RSS | PSS | CPU, of one core |\n|---|---|---|---|---|")
    measure("vllm-supervisor", [options.supervisor, "serve"], options.seconds)
    measure("standard-supervisor", [peer, "vllm", "serve"], options.seconds)


if __name__ == "__main__":
    main()
