"""Measures `diagnose` on large logs beside two peers, and `check` on a large checkpoint.

The peers only count the lines that mention an error: grep, and the same search in plain Python.
"""

import json
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.contenders import SUPERVISOR

MB = 10**6
FAILURE = (Path(__file__).parents[1] / "tests/logs/cuda-fault.log").read_text()
SEARCH = "Error|Exception|Traceback|out of memory"
PLAIN_PYTHON = (
    f"import re, sys; s = re.compile({SEARCH.encode()!r}).search; "
    "print(sum(1 for line in open(sys.argv[1], 'rb') if s(line)))"
)
# A fresh parent, because a child's peak memory starts from its parent's.
MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


def traffic() -> str:
    """About 1 MB of a busy server: of 1,000 entries, 20 are warnings and 2 are tracebacks."""
    rng = random.Random(1)

    def header(level: str, source: str) -> str:
        return f"(APIServer pid=1) {level} 01-02 03:04:{rng.randrange(60):02} [{source}:71]"

    def entry(kind: str) -> str:
        if kind == "access":
            client = f"192.0.2.{rng.randrange(255)}:{rng.randrange(65535)}"
            return f'INFO:     {client} - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
        if kind == "request":
            return (
                f"{header('INFO', 'logger.py')} Received request chatcmpl-{rng.getrandbits(64):x}: "
                "params: SamplingParams(n=1, temperature=0.7, top_p=1.0, stop=[], max_tokens=512)\n"
            )
        if kind == "statistics":
            return (
                f"{header('INFO', 'loggers.py')} Engine 000: "
                "Avg prompt throughput: 812.4 tokens/s, "
                "Avg generation throughput: 95.1 tokens/s, Running: 9 reqs, Waiting: 0 reqs\n"
            )
        if kind == "warning":
            return f"{header('WARNING', 'protocol.py')} These fields were ignored: {{'store'}}\n"
        frames = ['  File "/lib/vllm/serving.py", line 9, in create', "    await preprocess()"] * 5
        lines = ["Error in preprocessing prompt inputs", "Traceback (most recent call last):"]
        lines += [*frames, "ValueError: This model's maximum context length is 8192 tokens."]
        return "".join(f"{header('ERROR', 'serving.py')} {line}\n" for line in lines)

    shares = {"access": 600, "request": 318, "statistics": 60, "warning": 20, "traceback": 2}
    return "".join(map(entry, rng.choices(list(shares), list(shares.values()), k=8000)))


def write_log(path: Path, filler: str, size: int) -> None:
    start, ready, end = FAILURE.partition("Application startup complete.\n")
    with path.open("w") as file:
        file.write(start + ready)
        for _ in range(size // len(filler)):
            file.write(filler)
        file.write("\n" + end)


def measure(*argv: str | Path) -> tuple[float, float, str]:
    """Seconds, peak MiB and output."""
    began = time.perf_counter()
    command = [sys.executable, "-S", "-c", MEASURE, *map(str, argv)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return time.perf_counter() - began, int(done.stderr) / 1024, done.stdout


def bench_logs(path: Path) -> None:
    ordinary = traffic()
    fillers = {
        "Ordinary": (ordinary, 200),
        "The same, on one line": (ordinary.replace("\n", " "), 10),
        "One line of `x`": ("x" * MB, 20),
    }
    print(
        "| Log | MB | Seconds | MB/s | Peak MiB | grep, MB/s | Python, MB/s |\n" + "|---" * 7 + "|"
    )
    for name, (filler, megabytes) in fillers.items():
        for size in (megabytes, 10 * megabytes):
            write_log(path, filler, size * MB)
            seconds, memory, output = measure(SUPERVISOR, "diagnose", "--json", path)
            if json.loads(output)["kind"] != "device_fault":
                sys.exit(f"wrong diagnosis: {output}")
            peers = (("grep", "-cE", SEARCH), (sys.executable, "-c", PLAIN_PYTHON))
            actual = path.stat().st_size / MB
            rates = " | ".join(f"{actual / measure(*peer, path)[0]:.0f}" for peer in peers)
            figures = f"{actual:.0f} | {seconds:.1f} | {actual / seconds:.0f} | {memory:.0f}"
            print(f"| {name} | {figures} | {rates} |", flush=True)


def bench_check(folder: Path, shards: int = 200, tensors: int = 500) -> None:
    weight_map: dict[str, str] = {}
    for shard in range(shards):
        name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        header = {
            f"model.layers.{shard}.mlp.experts.{n}.down_proj.weight": {
                "dtype": "BF16",
                "shape": [64, 64],
                "data_offsets": [8192 * n, 8192 * (n + 1)],
            }
            for n in range(tensors)
        }
        weight_map |= dict.fromkeys(header, name)
        data = json.dumps(header).encode()
        with (folder / name).open("wb") as file:
            file.write(struct.pack("<Q", len(data)) + data)
            file.truncate(file.tell() + 8192 * tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "qwen3_moe"}')
    seconds, memory, output = measure(SUPERVISOR, "check", folder)
    print(f"\ncheck, {len(weight_map)} tensors: {seconds:.2f} s, {memory:.0f} MiB. {output}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        bench_check(Path(scratch))
        bench_logs(Path(scratch, "log"))
