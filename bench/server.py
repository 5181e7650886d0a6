"""One contender with a real vLLM under it, seen from outside."""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from bench import processes
from bench.contenders import PORT, Contender
from tests.real_vllm.broken_models import MODEL

URL = f"http://127.0.0.1:{PORT}"
_FLAGS = "--host 127.0.0.1 --max-model-len 1024 -O0"
_WORKER = "--worker-cls faulty_worker.FaultyWorker"
_START_TIMEOUT, _STOP_TIMEOUT = 600, 15
_FIRST_CHECK_TAKES = 8
"""A new engine is asked for one answer, to check its output. That would slow the others."""


class Cost(NamedTuple):
    processes: int
    rss_mib: float
    pss_mib: float
    cpu_share: float


class Server:
    def __init__(self, contender: Contender, model: str = MODEL, dtype: str = "auto") -> None:
        self.contender = contender
        self._folder = tempfile.TemporaryDirectory(prefix="bench-")
        self.cuda_fault = Path(self._folder.name, "armed")
        self._segments: set[Path] = set()
        self._last_lines: deque[bytes] = deque(maxlen=40)
        # The moments at which its output told of each.
        self.detections: list[float] = []
        self.launches: list[float] = []
        self.spares: list[float] = []

        environ = os.environ | {
            "PYTHONPATH": str(Path(__file__).parents[1] / "tests/real_vllm"),
            "FAULT_SWITCH": str(self.cuda_fault),
            "TMPDIR": self._folder.name,
            "VLLM_SUPERVISOR_STATE_DIR": self._folder.name,
        }
        processes.adopt_orphans()
        argv = [*contender.command, model, *_FLAGS.split(), *_WORKER.split(), "--dtype", dtype]
        self._top, *self._others = (
            subprocess.Popen(
                [*argv, "--port", str(PORT + number)],
                env=environ,
                stdout=subprocess.DEVNULL if number else subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            for number in range(contender.replicas)
        )
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def pid(self) -> int:
        return self._top.pid

    @property
    def has_stopped(self) -> bool:
        return self._top.poll() is not None

    def await_ready(self) -> float | None:
        """Returns how long after the engine its spare was ready, if it keeps one."""
        self._await(_is_healthy)
        if self.contender.fails_over:
            self._await(self._can_fail_over)
            time.sleep(_FIRST_CHECK_TAKES)
        if not self.contender.has_spare:
            return None
        healthy = time.monotonic()
        self._await(lambda: max(self.spares, default=0) > self.launches[-1])
        return self.spares[-1] - healthy

    def engine(self) -> list[psutil.Process]:
        """The API server, and then its descendants."""
        cores = [p for p in processes.descendants() if p.name().startswith("VLLM::Engine")]
        api = psutil.Process(
            _status()["engine_pid"] if self.contender.fails_over else cores[0].ppid()
        )
        found = [api, *api.children(recursive=True)]
        mapped = {area.path for process in processes.alive(found) for area in process.memory_maps()}
        self._segments |= {Path(path) for path in mapped if path.startswith("/dev/shm/psm_")}
        return found

    def idle_costs(self, seconds: float) -> dict[str, Cost]:
        """Of the supervisor's own processes, which are all that are not vLLM's, and of a spare."""
        rest = set(processes.descendants()) - set(self.engine())
        spare = {
            p for p in rest if p.ppid() != self._top.pid and "child.program" in str(p.cmdline())
        }
        groups = {self.contender.name: rest - spare, "Its spare": spare}
        before = {name: _cpu_seconds(group) for name, group in groups.items()}
        time.sleep(seconds)
        return {
            name: Cost(
                len(group),
                sum(process.memory_full_info().rss for process in group) / 2**20,
                sum(process.memory_full_info().pss for process in group) / 2**20,
                (_cpu_seconds(group) - before[name]) / seconds,
            )
            for name, group in groups.items()
            if group
        }

    def close(self) -> None:
        with suppress(IndexError, httpx.TransportError, psutil.Error):
            self.engine()
        tops = (self._top, *self._others)
        for top in tops:
            top.terminate()
        for top in tops:
            with suppress(subprocess.TimeoutExpired):
                top.wait(_STOP_TIMEOUT)
        while left := processes.descendants():
            processes.kill(left)
        self._top.wait()
        for segment in self._segments:
            segment.unlink(missing_ok=True)
        self._folder.cleanup()

    def _can_fail_over(self) -> bool:
        status = _status()
        if self.contender.has_standby:
            return bool(status["standby"]["state"] == "ready")
        ready = sum(replica["ready"] for replica in status["failover"]["replicas"])
        return bool(ready == self.contender.replicas - 1)

    def _await(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not condition():
            if self.has_stopped or time.monotonic() > deadline:
                said = b"".join(self._last_lines).decode(errors="replace")
                sys.exit(f"{said}\n{self.contender.name} did not get ready")
            time.sleep(0.25)

    def _listen(self) -> None:
        assert self._top.stdout
        signs = (
            (self.contender.detected, self.detections),
            (self.contender.launched, self.launches),
            (b'"event": "spare_ready"', self.spares),
        )
        for line in self._top.stdout:
            self._last_lines.append(line)
            for pattern, moments in signs:
                if re.search(pattern, line):
                    moments.append(time.monotonic())


def _status() -> Any:
    return httpx.get(f"http://127.0.0.1:{PORT + 1000}/status", trust_env=False, verify=False).json()


def _is_healthy() -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{URL}/health", trust_env=False, verify=False).is_success
    return False


def _cpu_seconds(group: Collection[psutil.Process]) -> float:
    return sum(map(processes.cpu_seconds, group))
