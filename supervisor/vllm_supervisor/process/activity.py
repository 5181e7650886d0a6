"""Asks the operating system what a launch is doing. These calls may block, so use a thread."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from vllm_supervisor.model.records import Usage
from vllm_supervisor.model.target import Target
from vllm_supervisor.process import tree
from vllm_supervisor.process.leftovers import bound_sockets

_COMPILER = re.compile(
    r"nvcc|cicc|cudafe\+\+|ptxas.*|fatbinary|nvlink|tileiras|ninja|cc1(?:plus)?|[gc]\+\+|g?cc|l?ld"
    r"|ld\.\w+|hipcc.*|(?:amd)?clang.*|neuronx-cc|walrus_driver|bisheng.*|ccec|icpx|ocloc"
)
_CACHE_VARIABLES = ("DG_JIT_CACHE_DIR", "CUDA_CACHE_PATH")
_HOME_CACHES = (".triton", ".cache/flashinfer", ".deep_gemm", ".aiter", ".nv")
_FOLDERS_PER_CACHE = 2000


class Footprint(NamedTuple):
    """How an engine family shows on the machine."""

    title_prefix: str
    """The titles of its engine cores and workers begin with this."""
    cache_variables: tuple[str, ...]
    """The variables that name its compile caches."""
    home_caches: tuple[str, ...]
    """Its default compile caches, relative to the home folder."""


def usage(shim: int, disk_only: bool = False) -> Usage:
    """Once a server answers requests, ours too, only its disk reads show that it is loading."""
    io_bytes = memory_bytes = 0
    compiler_running = False
    for process in tree.members(shim):
        with suppress(psutil.Error, OSError, ValueError, AttributeError):
            compiler_running |= bool(
                _COMPILER.fullmatch(process.name()) and process.status() != psutil.STATUS_STOPPED
            )
            memory_bytes += process.memory_info().rss
            # Last, because sandboxed kernels have no I/O accounting.
            io = process.io_counters()
            io_bytes += io.read_bytes + (0 if disk_only else io.read_chars + io.write_chars)
    return Usage(io_bytes, memory_bytes, compiler_running)


def private_memory(shim: int) -> int:
    """Return the bytes that a second launch would need too. It can share the mapped files."""
    total = 0
    for process in tree.members(shim):
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


def compile_cache_stamp(footprint: Footprint, environ: Mapping[str, str]) -> float:
    """Return a number that changes when a compiler inside the engine adds to its cache."""
    variables = (*footprint.cache_variables, *_CACHE_VARIABLES)
    roots = [Path(environ[name]) for name in variables if environ.get(name)]
    with suppress(RuntimeError, OSError):  # No home folder, or no temporary one.
        roots += Path(tempfile.gettempdir()).glob("torchinductor_*")
        roots += [Path.home() / cache for cache in (*footprint.home_caches, *_HOME_CACHES)]
    return max((t for root in roots for t in islice(_mtimes(root), _FOLDERS_PER_CACHE)), default=0)


def engine_processes(shim: int, footprint: Footprint) -> dict[int, str]:
    """Return the titles of the launch's engine cores and workers, by process id."""
    found = {}
    for process in tree.members(shim):
        with suppress(psutil.Error):
            if (name := process.name()).startswith(footprint.title_prefix):
                found[process.pid] = name
    return found


def stopped_process(shim: int) -> str | None:
    for process in tree.members(shim):
        with suppress(psutil.Error):
            if process.status() in {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}:
                return f"{process.name()} (pid {process.pid})"
    return None


def drill_targets(shim: int, footprint: Footprint) -> list[psutil.Process]:
    """Return one worker, or else one engine core, or else every process of the launch."""
    titled = engine_processes(shim, footprint)
    chosen = min(titled, key=lambda pid: ("Worker" not in titled[pid], pid), default=None)
    return [process for process in tree.members(shim) if chosen in {None, process.pid}]


def is_listening(shim: int, target: Target) -> bool:
    return any(target.uds or c.status == psutil.CONN_LISTEN for c in _connections(shim, target))


def has_other_clients(shim: int, target: Target) -> bool:
    if target.uds:
        # A Unix socket does not show who is at its other end, so our own probes count too.
        return len(bound_sockets().get(Path(target.uds), ())) > 1
    ours = {connection.laddr[1] for connection in psutil.Process().net_connections("tcp")}
    return any(
        connection.status == psutil.CONN_ESTABLISHED and connection.raddr[1] not in ours
        for connection in _connections(shim, target)
    )


def _connections(shim: int, target: Target) -> Iterator[Any]:
    """Yield the launch's sockets at the target's address."""
    for process in tree.members(shim):
        with suppress(psutil.Error, OSError):
            if target.uds:
                yield from (
                    c for c in process.net_connections("unix") if str(c.laddr) == target.uds
                )
            else:
                port = target.address.port
                yield from (c for c in process.net_connections("tcp") if c.laddr[1] == port)


def _mtimes(root: Path) -> Iterator[float]:
    """Yield the times of the folders, newest branch first. A new file changes only its folder."""
    folders = [(0.0, str(root))]
    with suppress(OSError):
        yield root.stat().st_mtime
    while folders:
        _, folder = folders.pop()
        with suppress(OSError), os.scandir(folder) as entries:
            inside = (e for e in islice(entries, _FOLDERS_PER_CACHE) if e.is_dir())
            found = sorted((entry.stat().st_mtime, entry.path) for entry in inside)
            folders += found
            yield from (mtime for mtime, _ in reversed(found))
