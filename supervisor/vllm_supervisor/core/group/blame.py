"""Chooses, among the diagnoses of all nodes, the one that shows the first cause."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.core.group.messages import Finding
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import LEADER_RANK, Relevance, node_name
from vllm_supervisor.model.records import Diagnosis, plain_diagnosis

_NODE, _HOST = "node", "host"


class NodeFinding(NamedTuple):
    rank: int
    host: str | None
    finding: Finding


def first_cause(findings: Sequence[NodeFinding], first_to_fail: int) -> Finding:
    """The leader's finding comes first. Only the leader knows whether the engine was serving."""
    rank, host, finding = max(
        findings, key=lambda each: (each.finding.relevance, each.rank == first_to_fail)
    )
    fault = replace(finding.diagnosis, phase=findings[0].finding.diagnosis.phase)
    if finding.relevance.blames_node:
        return replace(finding, diagnosis=of_node(fault, rank, host))
    unknown = f"No node shows the first cause. This is what {node_name(rank, host)} saw."
    return replace(finding, diagnosis=replace(fault, explanation=f"{unknown} {fault.explanation}"))


def lost_node(cause: str, relevance: Relevance) -> Finding:
    """Return the finding for a node that cannot report one."""
    return Finding(plain_diagnosis(FaultKind.NODE_LOST, None, cause), relevance)


def of_node(fault: Diagnosis, rank: int, host: str | None) -> Diagnosis:
    return replace(fault, facts={**fault.facts, _NODE: rank, _HOST: host or ""})


def with_node_name(fault: Diagnosis) -> Diagnosis:
    """Return the fault as it is reported.

    The name is added only now, because one error that comes from two nodes must count as a repeat.
    """
    if not isinstance(rank := fault.facts.get(_NODE), int):
        return fault
    name, advice = node_name(rank, str(fault.facts.get(_HOST, ""))), fault.advice
    if fault.kind is FaultKind.HARDWARE_FAULT:
        advice = (f"Check {name}, and replace it if the fault recurs.", *advice)
    if rank != LEADER_RANK and fault.kind is not FaultKind.NODE_LOST:
        advice = (*advice, f"Read the log on {name}: `vllm-supervisor logs --previous`.")
    return replace(fault, root_cause=f"{name}: {fault.root_cause}", advice=advice)
