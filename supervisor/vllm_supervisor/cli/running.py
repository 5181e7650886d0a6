"""Follows one running supervisor for as long as a command waits on it."""

import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from vllm_supervisor.cli.finding import fetch, target_at
from vllm_supervisor.util.client import Reply

Status = dict[str, Any]
_TIMEOUT = 2.0
_CREDENTIALS = struct.Struct("3i")


class Running:
    """The process is watched too, because its socket closes before it exits.

    A new supervisor may also take the same socket at once, as it does under systemd.
    """

    def __init__(self, control_socket: Path) -> None:
        self.socket = control_socket
        self._process = _listener(control_socket)

    @property
    def pid(self) -> int | None:
        """It is None if the supervisor is in a PID namespace that we cannot see."""
        return self._process.pid if self._process else None

    def status(self) -> Status | None:
        """Return None if the supervisor does not answer."""
        reply = self._ask()
        return reply.json() if reply.ok else None

    def is_closed(self) -> bool:
        return self._ask().refused

    def has_exited(self) -> bool:
        if self._process is None:
            return self.is_closed()
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _ask(self) -> Reply:
        return fetch(target_at(self.socket), "/status", timeout=_TIMEOUT)


def _listener(path: Path) -> psutil.Process | None:
    """Ask the kernel, whose answer holds in our PID namespace and for any release."""
    with suppress(OSError, psutil.Error), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(1)
        connection.connect(str(path))
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if pid := _CREDENTIALS.unpack(peer)[0]:
            return psutil.Process(pid)
    return None
