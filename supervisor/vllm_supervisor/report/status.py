"""The /status document, and its form for people."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from vllm_supervisor import __version__
from vllm_supervisor.report.board import Board
from vllm_supervisor.report.diagnosis import describe
from vllm_supervisor.text import duration, printable


def document(board: Board) -> dict[str, Any]:
    engine, latest = board.engine(), board.latest
    return {
        "state": latest.state,
        "ready": board.ready,
        "seconds_in_state": round(board.clock() - board.state_since, 1),
        "reason": latest.reason,
        "detail": latest.detail,
        "startup_phase": board.startup_phase,
        "restarts": board.restarts,
        "degraded": latest.steps,
        "changes": engine.changes,
        "last_fault": asdict(board.last_fault) if board.last_fault else None,
        "downtime_seconds": round(board.downtime, 1),
        "probe": {"route": engine.probe_route, "problem": engine.probe_problem},
        "engine_pid": engine.pid,
        "vllm_version": engine.version,
        "supervisor_version": __version__,
    }


def summary(status: Mapping[str, Any]) -> str:
    phase = f" ({status['startup_phase']})" if status["startup_phase"] else ""
    probe = status["probe"]
    rows = [
        ("State", f"{status['state']}{phase} for {duration(status['seconds_in_state'])}"),
        ("Last step", status["detail"]),
        ("Restarts", f"{status['restarts']}"),
        ("Downtime", f"{duration(status['downtime_seconds'])} in all"),
        ("Degraded", ", ".join(status["degraded"]) or "no"),
        *(("", change) for change in status["changes"]),
        ("Probe", probe["route"] or probe["problem"] or "none"),
    ]
    lines = [f"{name:<12}{printable(value)}" for name, value in rows]
    if fault := status["last_fault"]:
        lines += ["", "The last fault:", *describe(fault)]
    return "\n".join(lines)
