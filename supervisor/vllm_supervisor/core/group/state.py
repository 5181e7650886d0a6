"""What the leader knows of its followers, and what a follower knows of its leader."""

import math
from dataclasses import dataclass, field, replace

from vllm_supervisor.core.group.messages import (
    Finding,
    GroupOrder,
    LaunchId,
    Report,
    Sender,
    Start,
    Verdict,
)
from vllm_supervisor.core.machine.events import Diagnosed
from vllm_supervisor.model.group import LEADER_RANK, NodeStatus, node_name

NOT_CONNECTED = "it has not connected yet"
LOST = "its supervisor does not answer"


@dataclass(frozen=True)
class Peer:
    """A follower, as the leader sees it."""

    rank: int
    report: Report | None = None
    heard_at: float = -math.inf
    is_connected: bool = False
    difference: str | None = None
    """How its command or its versions differ from the leader's."""
    member: str | None = None
    """The run of the supervisor that was ordered to make the current launch."""

    @property
    def name(self) -> str:
        return node_name(self.rank, self.host)

    @property
    def host(self) -> str | None:
        return self.report.sender.host if self.report else None

    @property
    def run(self) -> str | None:
        return self.report.sender.run if self.report else None

    @property
    def was_replaced(self) -> bool:
        return self.run not in {None, self.member}

    @property
    def problem(self) -> str | None:
        if self.report is None:
            return NOT_CONNECTED
        if self.report.is_leaving:
            return "its supervisor was stopped"
        return self.difference if self.is_connected else LOST

    @property
    def status(self) -> NodeStatus:
        state = self.report.state if self.report and self.is_connected else None
        return NodeStatus(self.rank, self.host, state, self.problem)

    def report_on(self, launch: LaunchId) -> Report | None:
        """Return the latest report, unless it is news of an earlier launch."""
        return self.report if self.report and self.report.launch == launch else None


@dataclass(frozen=True)
class Wait:
    """A wait for other nodes."""

    since: float
    announced: str = ""


@dataclass(frozen=True)
class Gathering:
    """The leader has its own diagnosis, and waits for those of the others."""

    own: Diagnosed
    since: float


@dataclass(frozen=True)
class Leader:
    me: Sender
    peers: tuple[Peer, ...]
    start: Start = field(default_factory=Start)
    has_used_spare: bool = False
    first_to_fail: int = LEADER_RANK
    gathering: Gathering | None = None
    verdict: Verdict | None = None
    alarms_outlived: tuple[int, ...] = ()
    """These six fields are about the current launch."""
    wait: Wait | None = None
    stops_all: bool = False
    """True after the operator's `stop`. After a signal, the followers wait for a new leader."""
    exits_at: float = math.inf
    """The leader exits at this time, even if some follower has not confirmed the last order."""

    @property
    def progress(self) -> int:
        return sum(peer.report.activity.progress for peer in self.peers if peer.report)

    @property
    def alarms(self) -> tuple[int, ...]:
        return tuple(peer.report.activity.alarms if peer.report else 0 for peer in self.peers)

    def peer(self, rank: int) -> Peer | None:
        return self.peers[rank - 1] if 0 < rank <= len(self.peers) else None

    def with_peer(self, peer: Peer) -> "Leader":
        return replace(self, peers=tuple(peer if p.rank == peer.rank else p for p in self.peers))


@dataclass(frozen=True)
class Follower:
    me: Sender
    size: int
    order: GroupOrder | None = None
    heard_at: float = -math.inf
    link_problem: str | None = NOT_CONNECTED
    is_launch_over: bool = True
    """True once this node has ended the launch of the latest order, or must not make it."""
    failure: str | None = None
    finding: Finding | None = None
    has_used_spare: bool = False
    """These three fields are about the launch of the latest order."""
    wait: Wait | None = None
    stop_signal: str | None = None
    """A stop that is put off, so that the leader can first let its requests finish."""
    stops_at: float = math.inf

    @property
    def is_connected(self) -> bool:
        return self.link_problem is None

    @property
    def group_serves(self) -> bool:
        is_over = self.is_launch_over or self.failure is not None
        return self.order is not None and self.order.is_serving and not is_over

    @property
    def alarms_outlived(self) -> int:
        counts = self.order.alarms_outlived if self.order else ()
        return counts[self.me.rank - 1] if self.me.rank <= len(counts) else 0

    @property
    def leader_times_start(self) -> bool:
        """A node may wait in silence for another, and only the leader sees the progress of all."""
        return self.is_connected and not self.group_serves

    @property
    def leader_name(self) -> str:
        nodes = self.order.nodes if self.order else ()
        return node_name(LEADER_RANK, nodes[LEADER_RANK].host if nodes else None)


Group = Leader | Follower


def first_state(me: Sender, size: int) -> Group:
    if me.rank == LEADER_RANK:
        return Leader(me, tuple(Peer(rank) for rank in range(1, size)))
    return Follower(me, size)
