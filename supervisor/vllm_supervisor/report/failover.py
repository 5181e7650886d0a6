"""Describes the standby and the replicas, in /status and in the `status` command."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import StandbyState
from vllm_supervisor.model.text import duration, redact, without_prompts
from vllm_supervisor.report.store import StatusStore


def standby_document(store: StatusStore) -> dict[str, object]:
    service = store.service
    standby, problem = service.standby, _why_missing(service)
    return {
        "mode": service.settings.standby,
        "state": service.standby_state,
        "pid": store.engine_in(1 - service.current_slot).pid if standby else None,
        "degraded": standby.steps if standby else (),
        "problem": problem and without_prompts(redact(problem, store.hidden)),
        "failovers": store.failovers,
    }


def failover_document(store: StatusStore) -> dict[str, object]:
    instance = store.instance
    return {
        "after_seconds": instance.stall_timeout,
        "longest_gap_seconds": instance.longest_gap,
        "stalled": instance.is_serving and instance.is_stalled,
        "replicas": [asdict(replica) for replica in store.replicas()],
    }


def rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A supervisor of an earlier release sends neither part."""
    standby, failover = status.get("standby"), status.get("failover")
    if not (standby and failover):
        return
    has_standby = standby["state"] != StandbyState.OFF
    if has_standby:
        count = standby["failovers"]
        text = f"{standby['state']} ({standby['mode']})" + f"; failovers so far: {count}" * bool(
            count
        )
        yield "Standby", text
        yield from [("", f"  {standby['problem']}")] * bool(standby["problem"])
    for replica in failover["replicas"]:
        yield (
            "Replica",
            f"{replica['url']} is "
            + ("ready" if replica["ready"] else f"not used: {replica['problem']}"),
        )
    if failover["stalled"]:
        yield "Stalled", "the engine makes no progress, and may be hung"
    if (after := failover["after_seconds"]) and (has_standby or failover["replicas"]):
        yield "Failover", f"requests move at a fault, or after {duration(after)} without progress"


def _why_missing(service: ServiceState) -> str | None:
    standby = service.standby
    if standby is None or service.standby_state is not StandbyState.NONE or service.is_stopping:
        return None
    if standby.is_serving:
        return "it gives bad output" if standby.bad_output else "it makes no progress"
    if standby.substate is not SubState.DOWN:
        return "its last launch is being ended"
    why = service.standby_problem
    if why and service.settings.standby == "asleep":
        return f"{why}. The spare stands in until `vllm-supervisor restart` renews the standby"
    return (
        why or "it will be launched once the engine serves, and the latest fault seems to be over"
    )
