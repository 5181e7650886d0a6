"""Runs the real daemon in a process of its own, and watches it from outside."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.forked import Forked

SUPERVISOR = str(Path(sys.executable).with_name("vllm-supervisor"))
http = httpx.Client(trust_env=False, timeout=10, limits=httpx.Limits(max_keepalive_connections=0))

# Below the ephemeral range, and apart for each test process, so that nobody takes a port between
# our look at it and the engine's bind.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 20
_FIRST_PORT = 12000 + 2000 * (_WORKER // 2) + 500 * (_WORKER % 2)
_ports = itertools.cycle(range(_FIRST_PORT + os.getpid() % 5 * 80, _FIRST_PORT + 500))


def free_port():
    """A free port whose admin port, 1000 above it, is free too."""
    for port in itertools.islice(_ports, 1000):
        with suppress(OSError), socket.socket() as engine, socket.socket() as admin:
            engine.bind(("127.0.0.1", port))
            admin.bind(("127.0.0.1", port + 1000))
            return port
    raise RuntimeError("no free port")


def wait_for(condition, timeout=30, every=0.05):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(every)
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Supervisor:
    def __init__(self, folder, port, argv, environ, patience=60, fork=False, **options):
        self.host, self.port = "127.0.0.1", port
        self.patience = patience
        self.may_log_errors = False
        self.stdout, self.stderr = folder / "stdout", folder / "stderr"
        self._argv, self._fork = argv, fork
        self._place = {"env": environ, "cwd": folder}
        self.start(**options)

    def start(self, **options):
        for path in (self.stdout, self.stderr):  # An earlier supervisor may still write to them.
            path.unlink(missing_ok=True)
        with self.stdout.open("wb") as stdout, self.stderr.open("wb") as stderr:
            if self._fork and not options:
                files = {"stdout": self.stdout, "stderr": self.stderr}
                self.process = Forked(self._argv, **self._place, **files)
                return
            options = {"stdout": stdout, "stderr": stderr, "start_new_session": True} | options
            self.process = subprocess.Popen(self._argv, **self._place, **options)

    def command(self, *words):
        return subprocess.check_output(
            [SUPERVISOR, *words], **self._place, text=True, timeout=self.patience
        )

    def get(self, path):
        return http.get(f"http://{self.host}:{self.port + 1000}{path}")

    def status(self):
        try:
            return self.get("/status").json()
        except httpx.TransportError:
            assert self.process.poll() is None, f"exited with {self.process.returncode}"
            return {}

    def until(self, **expected):
        def reached():
            status = self.status()
            return status if expected.items() <= status.items() else None

        return wait_for(reached, self.patience, every=self.patience / 1000)

    def serving(self, restarts=0):
        return self.until(state="serving", restarts=restarts)

    def spare(self, state="ready"):
        return self._part_in_state("spare", state)

    def standby(self, state="ready"):
        return self._part_in_state("standby", state)

    def replicas(self, count):
        def are_ready():
            replicas = self.status().get("failover", {}).get("replicas", ())
            return sum(replica["ready"] for replica in replicas) == count

        wait_for(are_ready, self.patience, every=self.patience / 1000)

    def _part_in_state(self, name, state):
        def reached():
            part = self.status().get(name, {})
            return part if part.get("state") == state else None

        return wait_for(reached, self.patience, every=self.patience / 1000)

    def metric(self, name, **labels):
        lines = self.get("/metrics").text.splitlines()  # To parse them all would slow each poll.
        families = text_string_to_metric_families(
            "\n".join(line for line in lines if line.startswith(f"vllm_supervisor_{name}"))
        )
        samples = (sample for family in families for sample in family.samples)
        (value,) = (
            sample.value
            for sample in samples
            if sample.name == f"vllm_supervisor_{name}" and sample.labels == labels
        )
        return value

    def await_probes(self, count, outcome="passed"):
        """Let time pass by the supervisor's own measure."""
        goal = self.metric("probes_total", outcome=outcome) + count
        wait_for(lambda: self.metric("probes_total", outcome=outcome) >= goal, self.patience, 0.1)

    def events(self, name=None):
        lines = self.stderr.read_bytes().split(b"\n")[:-1]
        ours = [json.loads(x) for x in lines if x.startswith(b'{"logger": "vllm-supervisor"')]
        return [event for event in ours if name in {None, event["event"]}]

    def event(self, name):
        return wait_for(lambda: self.events(name), self.patience)[0]

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def exit_code(self):
        return self.process.wait(self.patience)

    def kill_with_shim(self):
        """The shim is frozen first, or it would clean up."""
        shims = psutil.Process(self.process.pid).children()
        for shim in shims:
            shim.suspend()
        self.process.kill()
        self.process.wait()
        for shim in shims:
            shim.kill()

    def close(self):
        """End it, whatever state a test left it in, and show its log should the test fail."""
        with suppress(psutil.NoSuchProcess):
            tree = self.descendants() if self.process.poll() is None else []
            self.process.kill()
            self.process.wait()
            wait_for(lambda: not any(is_alive(process.pid) for process in tree))
        for path in (self.stdout, self.stderr):
            print(path.read_bytes()[-8000:].decode(errors="replace"))
        assert self.may_log_errors or not self.events("internal_error")
