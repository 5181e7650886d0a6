"""Kills the worker of the second of two real nodes, under a group and under two restart loops.

The nodes are data parallel. In that mode both ends exit by themselves, which favours the loops.
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import psutil

from bench import processes, report
from bench.clients import Clients
from bench.contenders import GROUP, PAIR_OF_LOOPS, PORT, Contender
from tests.real_vllm import two_nodes
from vllm_supervisor.util.waiting import until

_RPC_PORT = PORT + 10
_START_TIMEOUT, _STOP_TIMEOUT, _TOKENS_BEFORE_THE_FAULT = 600, 30, 40


class Trial(NamedTuple):
    relaunched: float | None
    next_token: float | None
    lost: int


class Pair:
    def __init__(self, contender: Contender) -> None:
        self._launched = contender.launched
        self._folder = tempfile.TemporaryDirectory(prefix="bench-")
        self._launches: tuple[list[float], ...] = ([], [])
        processes.adopt_orphans()
        self._nodes = [self._start(contender, rank) for rank in (0, 1)]

    async def kill_worker(self, window: float) -> Trial:
        clients = Clients()
        if not await until(lambda: len(clients.tokens) >= _TOKENS_BEFORE_THE_FAULT, _START_TIMEOUT):
            sys.exit("the two nodes do not answer")
        second = psutil.Process(self._nodes[1].pid).children(recursive=True)
        worker = next(process for process in second if process.name().startswith("VLLM::Worker"))
        lost_before, began = clients.lost, time.monotonic()
        worker.kill()

        def relaunched() -> float | None:
            latest = [moments[-1] - began for moments in self._launches]
            return max(latest) if min(latest) > 0 else None

        seconds = await until(relaunched, window)

        def next_token() -> float | None:
            since = (moment - began for moment in clients.tokens)
            return next((each for each in since if seconds and each > seconds), None)

        token = await until(next_token, window)
        await clients.finish(window if token else 0)
        return Trial(seconds, token, clients.lost - lost_before)

    def close(self) -> None:
        for node in self._nodes:
            node.terminate()
        psutil.wait_procs([psutil.Process(node.pid) for node in self._nodes], _STOP_TIMEOUT)
        while left := processes.descendants():
            processes.kill(left)
        self._folder.cleanup()

    def _start(self, contender: Contender, rank: int) -> subprocess.Popen[bytes]:
        environ = {
            **os.environ,
            **two_nodes.ENVIRON,
            "PYTHONPATH": str(Path(two_nodes.__file__).parent),
            "TMPDIR": self._folder.name,
            "VLLM_SUPERVISOR_STATE_DIR": self._folder.name,
        }
        argv = [*contender.command, two_nodes.MODELS["data"], "-O0", "--max-model-len=1024"]
        argv += [
            "--host=127.0.0.1",
            f"--port={PORT + rank}",
            *two_nodes.flags("data", rank, _RPC_PORT),
        ]
        node = subprocess.Popen(argv, env=environ, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        threading.Thread(target=self._listen, args=(node, rank), daemon=True).start()
        return node

    def _listen(self, node: subprocess.Popen[bytes], rank: int) -> None:
        assert node.stdout
        for line in node.stdout:
            if re.search(self._launched, line):
                self._launches[rank].append(time.monotonic())


def table(repeats: int, window: float) -> Iterator[str]:
    yield report.head("Two nodes", "Both relaunched, s", "Next token, s", "Requests lost")
    for contender in (GROUP, PAIR_OF_LOOPS):
        trials = []
        for _ in range(repeats):  # A new pair each time, since ours remembers faults.
            with closing(Pair(contender)) as pair:
                trials.append(asyncio.run(pair.kill_worker(window)))
            print(f"{contender.name}: {trials[-1]}", file=sys.stderr)
        relaunched, next_token, lost = zip(*trials, strict=True)
        figures = (report.spread(relaunched, 2), report.spread(next_token), report.spread(lost, 0))
        yield report.row(contender.name, *figures)
