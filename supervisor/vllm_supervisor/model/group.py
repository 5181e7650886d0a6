"""The nodes of a launch that spans several machines."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

from vllm_supervisor.model.names import Name, State
from vllm_supervisor.model.target import Address

LEADER_RANK = 0
MOST_NODES = 64
_GROUP_PORT_OFFSET = 1000


@dataclass(frozen=True)
class Membership:
    """What the engine's own flags say of this node."""

    rank: int
    size: int
    rendezvous: Address
    """Where the engine's other nodes connect to the first."""
    shared_arguments: Mapping[str, str]
    """The arguments that must be the same on all nodes, by their names."""

    @property
    def is_leader(self) -> bool:
        return self.rank == LEADER_RANK

    def leader_address(self, group_port: int | None) -> Address:
        host, port = self.rendezvous
        return Address(host, group_port or port + _GROUP_PORT_OFFSET)


class Rejection(Name):
    """Why the leader has not taken a message."""

    NOT_SIGNED = "not_signed"
    UNREADABLE = "unreadable"
    REPLAYED = "replayed"


class Relevance(IntEnum):
    """How likely one node's diagnosis is to show the first cause of a fault."""

    NONE = 0
    """The node has seen nothing wrong."""
    CONSEQUENCE = 1
    """Its error follows from the failure of another process, as a closed connection does."""
    VAGUE = 2
    """It has waited in vain, which any node can cause."""
    SILENCE = 3
    """Its supervisor does not answer."""
    FAILURE = 4
    """One of its processes has failed, for a reason that no rule knows."""
    CAUSE = 5
    HARDWARE = 6

    @property
    def blames_node(self) -> bool:
        return self >= Relevance.SILENCE


@dataclass(frozen=True)
class NodeStatus:
    rank: int
    host: str | None = None
    state: State | None = None
    """It is None while the node is not connected."""
    problem: str | None = None
    """Why the node could not take part in a launch now."""


def node_name(rank: int, host: str | None) -> str:
    return f"node {rank} ({host})" if host else f"node {rank}"
