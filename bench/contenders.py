"""The supervisors that are compared, and the lines by which each tells what it does."""

import sys
from pathlib import Path
from typing import NamedTuple

PORT = 18400
SUPERVISOR = str(Path(sys.executable).with_name("vllm-supervisor"))


class Contender(NamedTuple):
    name: str
    command: tuple[str, ...]
    """What stands in the place of `vllm serve`."""
    detected: bytes
    launched: bytes
    is_stand_in: bool = False

    @property
    def has_spare(self) -> bool:
        return "--supervisor-spare" in self.command


def _loop(name: str, policy: str) -> Contender:
    command = (sys.executable, "-m", "bench.loops", policy, str(PORT), "vllm", "serve")
    return Contender(name, command, b"loop: detected", b"loop: launched", is_stand_in=True)


OURS = Contender(
    "vllm-supervisor",
    (SUPERVISOR, "serve", "--supervisor-spare", "--supervisor-proxy"),
    detected=b'"state": "stopping"',
    launched=b'"event": "(launched|spare_used|cold_start)"',
)
STANDARD = Contender(
    "standard-supervisor",
    ("standard-supervisor", "vllm", "serve"),
    detected=b"exited: app",
    launched=b"spawned: 'app'",
)
ALL = (OURS, STANDARD, _loop("Restart=on-failure", "on-failure"), _loop("Liveness", "liveness"))
