"""Describes the standby and the replicas, in /status and in the `status` command."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import StandbyState
from vllm_supervisor.model.text import duration, redact, without_prompts
from vllm_supervisor.report.store import StatusStore

BEING_RESTARTED = "it is being restarted"
"""`restart --wait` goes on waiting while this is the standby's problem."""


def standby_document(store: StatusStore) -> dict[str, object]:
    service = store.service
    standby, problem = service.standby, _why_missing(service, store.clock())
    return {
        "mode": service.settings.standby,
        "state": service.standby_state,
        "pid": store.engine_in(1 - service.current_slot).pid if standby else None,
        "startup_phase": store.startup_phase_in(1 - service.current_slot) if standby else None,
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


def _why_missing(service: ServiceState, now: float) -> str | None:
    standby = service.standby
    if standby is None or service.standby_state is not StandbyState.NONE or service.is_stopping:
        return None
    if standby.is_serving:
        return "it gives bad output" if standby.bad_output else "it makes no progress"
    if standby.paused:
        return "nothing is launched until you run `vllm-supervisor resume`"
    if standby.substate is not SubState.DOWN:
        return BEING_RESTARTED
    return "; ".join(filter(None, (service.standby_problem, _when_renewed(service, now))))


def _when_renewed(service: ServiceState, now: float) -> str:
    if service.renew_at == math.inf:
        return "its old processes cannot be ended, so it is not launched again"
    if service.active is None or service.traffic.has_interrupted:
        return "it waits until the engine serves, and the interrupted requests have ended"
    if (wait := service.active_since + service.fault_may_return_for - now) > 0:
        return f"it waits for {duration(wait)} more, to see whether the latest fault returns"
    again = f"it is tried again in {duration(max(0.0, service.renew_at - now))}"
    if service.settings.standby == "asleep":
        return f"{again}. The spare stands in, and `vllm-supervisor restart` makes room for it"
    return again
