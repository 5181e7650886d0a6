"""Builds the /status document, and formats it as the text of the `status` command."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from vllm_supervisor import __version__
from vllm_supervisor.core.remedy.history import changes_of
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import CureEvidence, ReloadState, RequestOutcome, SpareState
from vllm_supervisor.model.text import duration, printable, redact
from vllm_supervisor.report import cure, failover, group, reload
from vllm_supervisor.report.diagnosis import describe
from vllm_supervisor.report.incident import Incident, IncidentOutcome, still_down_at, timestamp
from vllm_supervisor.report.outlook import how_to_undo, outlook
from vllm_supervisor.report.store import StatusStore


def document(store: StatusStore, is_for_owner: bool = False) -> dict[str, Any]:
    """A command line may hold a secret that we cannot recognise, so only the owner gets one."""
    command = store.command()
    command = command if is_for_owner else replace(command, running=None, on_restart=None)
    engine, latest, instance = store.engine(), store.latest, store.instance
    in_state = store.clock() - store.state_since
    return {
        "model": store.model,
        "port": store.port,
        "state": latest.state,
        "ready": store.ready,
        "accepting": store.is_accepting,
        "cordoned": store.is_cordoned,
        "since": timestamp(ago=in_state),
        "seconds_in_state": round(in_state, 1),
        "reason": latest.reason,
        "detail": redact(latest.detail, store.hidden),
        "next": outlook(store.service),
        "startup_phase": store.startup_phase,
        "starting_seconds": round(store.starting_for, 1),
        "usual_start_seconds": instance.history.usual_start,
        "paused": instance.paused,
        "paused_until": None if store.pause_left is None else timestamp(ago=-store.pause_left),
        "observe_only": instance.settings.observe_only,
        "bad_output": instance.bad_output,
        "restarts": store.restarts,
        "is_restarting": store.is_restarting,
        "launch": instance.launch,
        "launches": instance.launches,
        "failures_in_a_row": instance.history.failures,
        "degraded": latest.steps,
        "next_steps": [change.name for change in changes_of(store.service.setup.history.rungs)],
        "changes": [redact(change, store.hidden) for change in instance.changes],
        "rungs": list(_rungs(store)),
        "cure": asdict(found) if (found := cure.cure_of(instance, store.hidden)) else None,
        "cost": asdict(cost) if (cost := cure.cost_of(instance)) else None,
        "pinned": instance.history.pinned,
        "withdrawn": [withdrawal.change.name for withdrawal in instance.history.withdrawn],
        "undo": how_to_undo(instance),
        "last_fault": asdict(store.last_fault) if store.last_fault else None,
        "incident": next(reversed(store.incidents), None),
        "recent_incidents": [
            _brief(each) for each in reversed(store.incidents.values()) if each.faults
        ],
        "reload": _reload(store),
        "command": asdict(command),
        "requests": {outcome: store.traffic().outcomes[outcome] for outcome in RequestOutcome}
        | {"waiting": store.traffic().held},
        "refusals": [
            {"request": refusal.shape, "seconds_left": round(refusal.ends_at - store.clock())}
            for refusal in store.traffic().refusals
        ],
        "missing_loras": [
            {"name": redact(name, store.hidden), "problem": redact(problem, store.hidden)}
            for name, problem in store.missing_loras.items()
        ],
        "spare": {
            "state": store.spares.state,
            "problem": store.spares.problem and redact(store.spares.problem, store.hidden),
        },
        "standby": failover.standby_document(store),
        "failover": failover.failover_document(store),
        "group": group.document(store),
        "drill": _drill(store),
        "downtime_seconds": round(store.downtime, 1),
        "probe": {"route": engine.probe_route, "problem": engine.probe_problem},
        "engine_pid": engine.pid,
        "engine": store.engine_name,
        "vllm_version": engine.version,
        "supervisor_pid": os.getpid(),
        "supervisor_version": __version__,
    }


def _brief(incident: Incident) -> dict[str, object]:
    is_open, (fault,) = incident.outcome in {None, IncidentOutcome.GAVE_UP}, incident.faults
    incident = still_down_at(incident, timestamp()) if is_open else incident
    shown = ("id", "began_at", "ended_at", "outcome", "fault_count", "drill")
    return {name: getattr(incident, name) for name in shown} | {
        "downtime_seconds": round(incident.downtime_seconds, 1),
        "kind": fault.diagnosis.kind,
        "root_cause": fault.diagnosis.root_cause,
        "response": fault.response,
    }


def _reload(store: StatusStore) -> dict[str, object] | None:
    if (latest := store.reloads.latest) is None:
        return None
    is_launching = latest.state is ReloadState.SWITCHING
    return asdict(latest) | {
        "detail": redact(latest.detail, store.hidden),
        "startup_phase": store.startup_phase_in(store.service.primary_slot)
        if is_launching
        else None,
    }


def _drill(store: StatusStore) -> dict[str, object] | None:
    shown = ("kind", "outcome", "detected_after", "recovered_after")
    return {name: getattr(store.drill, name) for name in shown} if store.drill else None


def _rungs(store: StatusStore) -> Iterator[dict[str, object]]:
    instance = store.instance
    for index, rung in enumerate(
        instance.running if instance.next_launch_differs else instance.history.rungs
    ):
        before, after = (
            instance.command_with(instance.running[:end]) for end in (index, index + 1)
        )
        yield {
            "steps": [change.name for change in rung.changes],
            "cause": rung.cause,
            "confirmed": rung.evidence is CureEvidence.REQUEST,
            "changes": [redact(change, store.hidden) for change in after.changes_from(before)],
        }


def summary(status: Mapping[str, Any]) -> str:
    lines = [f"{name:<12}{printable(value)}" for name, value in _rows(status)]
    if fault := status["last_fault"]:
        lines += ["", "The last fault:", *describe(fault)]
    return "\n".join(lines)


def _rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    notes = [status["startup_phase"]]
    flags = ("cordoned", "paused", "observe_only", "bad_output")
    notes += (name.replace("_", " ") for name in flags if status.get(name))
    state = status["state"] + "".join(f" ({note})" for note in notes if note)
    since = datetime.fromisoformat(status["since"]).astimezone()
    yield "State", f"{state} for {duration(status['seconds_in_state'])}, since {since:%F %T %Z}"
    if "model" in status:
        port = f", on port {status['port']}" if status["port"] else ""
        yield "Model", f"{status['model'] or 'not known'}{port}"
    yield "Last event", status["detail"]
    yield "Next", status["next"]
    if status.get("cordoned"):
        yield "Cordoned", "load balancers are told to stay away until `vllm-supervisor uncordon`"
    if until := status.get("paused_until"):
        yield "Paused", f"until {datetime.fromisoformat(until).astimezone():%F %T %Z}"
    yield from group.rows(status)
    yield from reload.rows(status)
    yield "Restarts", f"{status['restarts']}"
    yield "Downtime", f"{duration(status['downtime_seconds'])} in total"
    if not status["rungs"]:
        yield "Flags", "the engine was launched with your original flags"
    for rung in status["rungs"]:
        cause = "`pin`" if rung["cause"] == FaultKind.NONE else rung["cause"]
        yield "Degraded", f"{', '.join(rung['steps'])}, because of {cause}"
        yield from (("", f"  {change}") for change in rung["changes"])
    yield from _cure_rows(status)
    if status["withdrawn"]:
        yield "Withdrawn", ", ".join(status["withdrawn"])
    if status["undo"]:
        yield "To undo", status["undo"]
    if any(status["requests"].values()):
        yield "Requests", ", ".join(f"{count} {what}" for what, count in status["requests"].items())
    for refusal in status.get("refusals", ()):
        yield "Refusing", f"for {duration(refusal['seconds_left'])} more: {refusal['request']}"
    if status.get("refusals"):
        yield "To accept", "`vllm-supervisor reset --refusals`"
    for lora in status.get("missing_loras", ()):
        yield "Missing", f"the LoRA adapter {lora['name']} was not restored: {lora['problem']}"
    if (spare := status.get("spare")) and spare["state"] != SpareState.OFF:
        yield "Spare", ": ".join(filter(None, spare.values()))
    yield from failover.rows(status)
    unprobed = "left to the leader" if (status.get("group") or {}).get("rank") else "none"
    yield "Probe", status["probe"]["route"] or status["probe"]["problem"] or unprobed
    if status["incident"]:
        yield "Incident", f"`vllm-supervisor incidents {status['incident']}`"


def _cure_rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if found := status.get("cure"):
        yield from (("Cure", finding["detail"]) for finding in found["findings"])
        if found["did_not_help"]:
            yield "No help", f"the fault came back with {', '.join(found['did_not_help'])}"
    if cost := status.get("cost"):
        yield "Cost", cost["detail"]
    if found:
        yield "To keep", "make these changes to your own command, and the cure is permanent:"
        yield from (("", f"  {change}") for change in found["permanent"])
    if status.get("pinned"):
        yield "Pinned", ", ".join(status["pinned"])
