"""Tells systemd how the service is doing, by sd_notify's datagrams."""

import asyncio
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from vllm_supervisor.report.board import Board
from vllm_supervisor.text import printable, redact

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")

_BEAT_EVERY = 2.0
_EXTENSION_USEC = 30 * 10**6
_LONGEST_STATUS = 300


class Notifier:
    def __init__(self, board: Board, environ: Mapping[str, str]) -> None:
        self._board = board
        path = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + path[1:] if path.startswith("@") else path
        self._beat_every = _BEAT_EVERY
        if environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
            with suppress(KeyError, ValueError):
                self._beat_every = min(_BEAT_EVERY, int(environ["WATCHDOG_USEC"]) / 4e6 or 1)

    async def beat(self) -> None:
        """It runs on the event loop, so a loop that stands still starves the watchdog."""
        while self._address:
            self.tell()
            await asyncio.sleep(self._beat_every)

    def tell(self) -> None:
        if not self._address:
            return
        lines = ["WATCHDOG=1", f"STATUS={self._status()}"]
        # Our own clocks end a start that stalls and a stop that drags, and they know more.
        lines.append("READY=1" if self._board.ready else f"EXTEND_TIMEOUT_USEC={_EXTENSION_USEC}")
        if self._board.life.stage.is_leaving:
            lines.append("STOPPING=1")
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)

    def _status(self) -> str:
        board, latest = self._board, self._board.latest
        parts = [str(latest.state)]
        if phase := board.startup_phase:
            parts.append(phase.replace("_", " "))
        if board.life.paused:
            parts.append("paused")
        if latest.steps:
            parts.append(f"degraded: {', '.join(latest.steps)}")
        if (fault := board.last_fault) and not board.ready:
            parts.append(f"{fault.kind}: {fault.root_cause}")
        return printable(redact("; ".join(parts), board.hidden))[:_LONGEST_STATUS]
