"""What the health checks are given by the daemon. It changes only with a reload."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from vllm_supervisor.core.group.state import Follower, Group, Leader
from vllm_supervisor.health.core.output import OutputCheck
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.model.records import Generation
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Target
from vllm_supervisor.process.activity import Footprint
from vllm_supervisor.util.client import Client


class ClientTraffic(Protocol):
    """What the proxy sees of the clients' requests."""

    delivered_at: float
    error_at: float
    longest_gap: float

    @property
    def has_unseen_work(self) -> bool: ...


class Reports(NamedTuple):
    """Where the health checks of one launch report what is not a fault."""

    output: Callable[[str | None], None]
    speed: Callable[[Generation], None]
    stall: Callable[[float], None]
    progress: Callable[[float], None]
    """It takes the length of the gap that has just ended."""
    alarms_outlived: Callable[[tuple[int, ...]], None]


@dataclass(frozen=True, kw_only=True)
class HealthContext:
    current_settings: Callable[[], Settings]
    target: Target
    probe_target: Target
    """The same engine. Behind the proxy, this path works even if the socket's file is removed."""
    footprint: Footprint
    listens_only_when_ready: bool
    new_prober: Callable[[Client, Target, float], Prober]
    traffic: ClientTraffic | None
    is_serving: Callable[[], bool]
    is_paused: Callable[[], bool]
    stall_timeout: Callable[[], float | None]
    longest_gap: Callable[[], float]
    group: Callable[[], Group | None] = lambda: None
    on_probe: Callable[[ProbeResult, float], None]
    on_probe_skipped: Callable[[], None]
    output_check: OutputCheck = field(default_factory=OutputCheck)

    @property
    def settings(self) -> Settings:
        """A reload can change them while the engine runs."""
        return self.current_settings()

    @property
    def follower(self) -> Follower | None:
        return group if isinstance(group := self.group(), Follower) else None

    @property
    def leader(self) -> Leader | None:
        return group if isinstance(group := self.group(), Leader) else None
