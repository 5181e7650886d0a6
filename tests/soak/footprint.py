"""What the daemon holds at one moment."""

from contextlib import suppress
from typing import NamedTuple

import psutil


class Footprint(NamedTuple):
    memory_mib: float
    descriptors: int
    threads: int
    disk_kib: int

    @classmethod
    def of(cls, supervisor, state):
        daemon, stored = psutil.Process(supervisor.process.pid), 0
        for path in state.rglob("*"):
            with suppress(FileNotFoundError):
                stored += path.stat().st_size
        memory = round(daemon.memory_info().rss / 2**20, 1)
        return cls(memory, daemon.num_fds(), daemon.num_threads(), stored >> 10)

    @classmethod
    def least(cls, footprints):
        """Open requests come and go. A leak raises the floor."""
        return cls(*map(min, zip(*footprints, strict=True)))

    def assert_is_level_with(self, earlier):
        assert self.memory_mib <= earlier.memory_mib + 4
        assert self.descriptors <= earlier.descriptors + 8
        assert self.threads <= earlier.threads + 2
        assert self.disk_kib <= earlier.disk_kib * 1.25
