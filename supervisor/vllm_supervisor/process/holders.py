"""Finds the processes that hold a port or a device. These calls may block, so use a thread."""

import re
from contextlib import suppress
from pathlib import Path

import psutil

from vllm_supervisor.model.target import Target
from vllm_supervisor.process import tree

_ACCELERATOR = re.compile(r"/dev/(?:(?:nvidia|neuron|davinci|accel(?:/accel)?|vfio/)\d+|kfd)")
_HOSTS_OWN_NAMESPACE = "pid:[4026531836]"
MOST_HOLDERS = 8


def of_address(target: Target) -> list[str]:
    """Name the processes that listen on the target's port or socket."""
    with suppress(psutil.Error, OSError):
        if target.uds:
            found = [c for c in psutil.net_connections("unix") if str(c.laddr) == target.uds]
        else:
            found = [
                c
                for c in psutil.net_connections("tcp")
                if c.laddr[1:] == (target.address.port,) and c.status == psutil.CONN_LISTEN
            ]
        unseen = "a process of another user or container"
        return sorted({_name(c.pid) if c.pid else unseen for c in found})[:MOST_HOLDERS]
    return []


def of_accelerators() -> list[str]:
    """Name the processes that have an accelerator open, among those that we may inspect."""
    return [_name(pid) for pid in psutil.pids() if _holds_accelerator(pid)][:MOST_HOLDERS]


def has_accelerator(shim: int) -> bool:
    """Say whether a process of this launch has an accelerator open."""
    return any(_holds_accelerator(process.pid) for process in tree.members(shim))


def name_of_host_pid(pid: int) -> str:
    """Name a process by a PID that a driver has reported.

    A driver reports the host's PIDs. In a container, the same number is a different process.
    """
    with suppress(OSError):
        if str(Path("/proc/self/ns/pid").readlink()) == _HOSTS_OWN_NAMESPACE:
            return _name(pid)
    return f"pid {pid} on the host"


def _holds_accelerator(pid: int) -> bool:
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if _ACCELERATOR.fullmatch(str(link.readlink())):
                    return True
    return False


def _name(pid: int) -> str:
    try:
        return f"{psutil.Process(pid).name()} (pid {pid})"
    except psutil.Error:
        return f"pid {pid}"
