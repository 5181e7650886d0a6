"""Stand-ins for systemd and the kubelet: `loops.py on-failure|always|liveness PORT COMMAND…`.

Each kills whatever a launch leaves, as a cgroup does. Neither backs off, which favours its times.
"""

import http.client
import subprocess
import sys
from contextlib import closing, suppress

from bench import processes

PERIOD, FAILURE_THRESHOLD, TIMEOUT, GRACE = 10, 3, 1, 30


def on_failure(port: int, argv: list[str]) -> None:
    while True:
        print("loop: launched", flush=True)
        code = subprocess.call(argv)
        processes.kill(processes.descendants())
        if code == 0:
            return
        print("loop: detected", flush=True)


def always(port: int, argv: list[str]) -> None:
    while True:
        on_failure(port, argv)


def liveness(port: int, argv: list[str]) -> None:
    """restartPolicy Always, with a startup probe that waits for as long as it takes."""
    while True:
        print("loop: launched", flush=True)
        server, has_started, failures = subprocess.Popen(argv), False, 0
        while failures < FAILURE_THRESHOLD and not _exits_within(PERIOD, server):
            is_healthy = _is_healthy(port)
            has_started |= is_healthy
            failures = failures + 1 if has_started and not is_healthy else 0
        print("loop: detected", flush=True)
        server.terminate()
        _exits_within(GRACE, server)
        processes.kill(processes.descendants())


def _exits_within(seconds: float, process: subprocess.Popen[bytes]) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _is_healthy(port: int) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    return False


if __name__ == "__main__":
    processes.adopt_orphans()
    loops = {"on-failure": on_failure, "always": always, "liveness": liveness}
    loops[sys.argv[1]](int(sys.argv[2]), sys.argv[3:])
