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
    replicas: int = 1
    """The others are alike, and listen on the next ports. Clients use only the first."""

    @property
    def is_ours(self) -> bool:
        return self.command[0] == SUPERVISOR

    @property
    def has_standby(self) -> bool:
        return "--supervisor-standby=awake" in self.command

    @property
    def fails_over(self) -> bool:
        return self.has_standby or self.replicas > 1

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
STANDBY = Contender(
    "With an awake standby",
    (SUPERVISOR, "serve", "--supervisor-proxy", "--supervisor-standby=awake"),
    detected=b'"event": "(stalled|exited|refused|unhealthy)"',
    launched=b'"event": "(re)?launched"',
)
_REPLICAS = ",".join(f"http://127.0.0.1:{PORT + number}" for number in range(3))
REPLICAS = STANDBY._replace(
    name="With three replicas",
    command=(SUPERVISOR, "serve", "--supervisor-proxy", f"--supervisor-failover={_REPLICAS}"),
    replicas=3,
)
STANDARD = Contender(
    "standard-supervisor",
    ("standard-supervisor", "vllm", "serve"),
    detected=b"exited: app",
    launched=b"spawned: 'app'",
)
GROUP = STANDBY._replace(
    name="vllm-supervisor, as a group",
    command=(SUPERVISOR, "serve", "--supervisor-proxy", f"--supervisor-group-secret={'b' * 16}"),
)
PAIR_OF_LOOPS = _loop("Restart=always on each node", "always")
FAILOVER = (STANDBY, REPLICAS, STANDARD)
ALL = (OURS, STANDARD, _loop("Restart=on-failure", "on-failure"), _loop("Liveness", "liveness"))
