"""The processes that a benchmark has started, however they were orphaned."""

import ctypes
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def descendants() -> list[psutil.Process]:
    return alive(psutil.Process().children(recursive=True))


def alive(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def kill(processes: Collection[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    while alive(processes):
        time.sleep(0.01)


def cpu_seconds(process: psutil.Process) -> float:
    """Of all its threads, and finer than the clock ticks of /proc/PID/stat."""
    return time.clock_gettime((~process.pid << 3) | 2)
