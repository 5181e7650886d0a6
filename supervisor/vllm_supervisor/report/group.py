"""Shows the nodes of a group, in /status and in the text of `status`."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from vllm_supervisor.core.group.state import Follower, Leader
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.service import following, leading
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.group import LEADER_RANK, NodeStatus
from vllm_supervisor.model.text import duration
from vllm_supervisor.report.store import StatusStore


def nodes_of(service: ServiceState) -> tuple[NodeStatus, ...]:
    match service.group:
        case Leader() as leader:
            return leading.nodes_of(service, leader)
        case Follower() as follower:
            return following.nodes_of(service, follower)
    return ()


def document(store: StatusStore) -> dict[str, object] | None:
    if (group := store.service.group) is None:
        return None
    return {"rank": group.me.rank, "nodes": [asdict(node) for node in nodes_of(store.service)]}


def rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if not (group := status.get("group")):
        return
    for node in group["nodes"]:
        rank = node["rank"]
        roles = ["leader"] * (rank == LEADER_RANK) + ["this node"] * (rank == group["rank"])
        name = ", ".join(filter(None, [node["host"], *roles]))
        condition = "; ".join(filter(None, [node["state"], node["problem"]])) or "not known"
        yield f"Node {rank}", f"{name}: {condition}" if name else condition


def outlook(service: ServiceState) -> str | None:
    """Return the `Next` line, unless it is the same as without a group."""
    group, engine = service.group, service.primary
    if group is None or service.is_stopping or service.exit_code is not None:
        return None
    if engine.substate is SubState.DOWN and group.wait and not engine.paused:
        limit = duration(service.settings.group_timeout)
        return f"the engine will be launched when every node is ready; the wait ends after {limit}"
    if isinstance(group, Follower):
        return f"{group.leader_name} decides for the whole group, and keeps its incidents"
    return None
