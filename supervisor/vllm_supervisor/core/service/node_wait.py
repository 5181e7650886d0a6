"""The wait of any node for the others that its launch needs."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.core.group import blame
from vllm_supervisor.core.group.state import Group, Wait
from vllm_supervisor.core.machine.events import GiveUpOrdered
from vllm_supervisor.core.remedy.choose import Remedy
from vllm_supervisor.core.service.turn import Turn
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import NodeStatus, node_name
from vllm_supervisor.model.names import Action, Phase, Reason
from vllm_supervisor.model.records import plain_diagnosis
from vllm_supervisor.model.text import duration

_ANNOUNCE_AFTER = 1.0
"""Every relaunch has a shorter wait, which is not worth a line in the log."""


def follow(turn: Turn, group: Group, missing: Sequence[NodeStatus], has_limit: bool) -> bool:
    """Begin, announce or end the wait. Return False if there is nothing to do."""
    wait = group.wait
    if not missing or wait is None:
        turn.set_group(replace(group, wait=Wait(turn.now) if missing else None))
        return bool(missing) or wait is not None
    detail = f"waiting for {'; '.join(map(_describe, missing))}"
    if detail != wait.announced and turn.now - wait.since >= _ANNOUNCE_AFTER:
        turn.set_group(replace(group, wait=replace(wait, announced=detail)))
        turn.record(0, Reason.WAITING_FOR_NODES, detail)
        return True
    if not has_limit:
        turn.set_group(replace(group, wait=replace(wait, since=turn.now - _ANNOUNCE_AFTER)))
    elif turn.now - wait.since >= turn.service.settings.group_timeout:
        turn.send(0, GiveUpOrdered(_leave_to_orchestrator(turn, missing[0])))
        return True
    return False


def _describe(node: NodeStatus) -> str:
    return f"{node_name(node.rank, node.host)}: {node.problem}"


def _leave_to_orchestrator(turn: Turn, node: NodeStatus) -> Remedy:
    service = turn.service
    fault = plain_diagnosis(FaultKind.NODE_LOST, Phase.STARTUP, node.problem)
    fault = replace(blame.of_node(fault, node.rank, node.host), action=Action.STOP)
    detail = (
        f"leaving the restart to the orchestrator: {node_name(node.rank, node.host)} "
        f"has been missing for {duration(service.settings.group_timeout)}, the group-timeout"
    )
    return Remedy(Action.STOP, Reason.NODE_MISSING, detail, fault, service.history)
