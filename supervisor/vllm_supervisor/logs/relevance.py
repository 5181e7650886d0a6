"""Judges whether the log of one node shows the first cause of a fault, or only its consequence."""

from vllm_supervisor.logs.causes import Cause
from vllm_supervisor.logs.rules.rule import Weight
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Relevance
from vllm_supervisor.model.names import STALLS, Reason
from vllm_supervisor.model.records import Diagnosis, Symptom

_WAITS = {FaultKind.COLLECTIVE_FAILURE, FaultKind.ENGINE_HANG}


def relevance_of(found: Diagnosis, cause: Cause | None, symptom: Symptom) -> Relevance:
    if cause and cause.error.dialect.markers.quotes_worker.match(cause.error.record.message):
        return Relevance.CONSEQUENCE
    if found.kind is FaultKind.HARDWARE_FAULT:
        return Relevance.HARDWARE
    if "site_rule" in found.facts or found.kind not in {*_WAITS, FaultKind.ENGINE_CRASH}:
        return Relevance.CAUSE
    if cause is None or cause.error.is_noise:
        return _without_error(symptom)
    if cause.weight is Weight.CAUSE:
        return Relevance.CAUSE
    if cause.weight is Weight.WRAPPER:
        return Relevance.CONSEQUENCE
    if found.kind in _WAITS:
        return Relevance.CONSEQUENCE if cause.is_consequence else Relevance.VAGUE
    return Relevance.FAILURE


def _without_error(symptom: Symptom) -> Relevance:
    if symptom.reason is Reason.NODE_FAILED:
        return Relevance.NONE
    if symptom.reason is Reason.EXITED:
        return Relevance.FAILURE
    return Relevance.VAGUE if symptom.reason in STALLS else Relevance.CONSEQUENCE
