"""Reports the state of the service to systemd, with the sd_notify protocol."""

import asyncio
import os
import socket
from collections.abc import Mapping
from contextlib import suppress

from vllm_supervisor.model.text import printable, redact
from vllm_supervisor.report.store import StatusStore

VARIABLES = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")

_NOTIFY_INTERVAL = 2.0
_EXTENSION_USEC = 30 * 10**6
_LONGEST_STATUS = 300


class Notifier:
    def __init__(self, store: StatusStore, environ: Mapping[str, str]) -> None:
        self._store = store
        path = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + path[1:] if path.startswith("@") else path
        self._interval = _NOTIFY_INTERVAL
        if environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
            with suppress(KeyError, ValueError):
                self._interval = min(_NOTIFY_INTERVAL, int(environ["WATCHDOG_USEC"]) / 4e6 or 1)

    async def beat(self) -> None:
        """Notify systemd regularly. If the event loop blocks, systemd's watchdog will expire."""
        while self._address:
            self.tell()
            await asyncio.sleep(self._interval)

    def tell(self) -> None:
        if not self._address:
            return
        lines = ["WATCHDOG=1", f"STATUS={self._status()}"]
        # We keep extending systemd's timeouts, because our own can tell slow progress from a stall.
        if not self._store.ready or self._store.reloads.is_running:
            lines.append(f"EXTEND_TIMEOUT_USEC={_EXTENSION_USEC}")
        if self._store.ready:
            lines.append("READY=1")
        if self._store.instance.substate.is_stopping:
            lines.append("STOPPING=1")
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)

    def _status(self) -> str:
        store, latest = self._store, self._store.latest
        parts = [str(latest.state)]
        if phase := store.startup_phase:
            parts.append(phase.replace("_", " "))
        if store.instance.paused:
            parts.append("paused")
        if store.is_cordoned:
            parts.append("cordoned")
        if store.reloads.is_running:
            parts.append("reloading")
        if latest.steps:
            parts.append(f"degraded: {', '.join(latest.steps)}")
        if (fault := store.last_fault) and not store.ready:
            parts.append(f"{fault.kind}: {fault.root_cause}")
        return printable(redact("; ".join(parts), store.hidden))[:_LONGEST_STATUS]
