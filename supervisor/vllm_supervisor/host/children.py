"""Starts child processes and reaps all of them, as PID 1 must.

asyncio's own subprocess support waits for single PIDs and would race with reaping orphans, so
every child of the daemon is started here.
"""

import asyncio
import os
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Child:
    process: "subprocess.Popen[bytes]"
    exited: asyncio.Event = field(default_factory=asyncio.Event)

    def send_signal(self, number: int) -> None:
        # Until we reap it, the PID cannot belong to anyone else.
        if not self.exited.is_set():
            os.kill(self.process.pid, number)


class Children:
    def __init__(self) -> None:
        self._running: dict[int, Child] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)
        self._reap()  # An entrypoint script may have left us some.

    def spawn(self, argv: Sequence[str], **options: Any) -> Child:
        child = Child(subprocess.Popen(argv, **options))
        self._running[child.process.pid] = child
        return child

    def _reap(self) -> None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return
            if pid == 0:
                return
            if child := self._running.pop(pid, None):
                child.process.returncode = os.waitstatus_to_exitcode(status)
                child.exited.set()
