"""Formats a diagnosis as text. Every line is safe to print on a terminal."""

from collections.abc import Mapping
from typing import Any

from vllm_supervisor.model.records import DRILL_FACT
from vllm_supervisor.model.text import printable

_ATTACHED_LINES = 10
_ACTIONS = {
    "none": "report it",
    "restart": "restart unchanged",
    "degrade": "restart with safer settings",
    "stop": "stop",
    "roll_back": "go back to the last good arguments",
}


def describe(diagnosis: Mapping[str, Any]) -> list[str]:
    if diagnosis["kind"] == "none":
        return [printable(diagnosis["explanation"])]
    when = f" during {diagnosis['phase']}" if diagnosis["phase"] else ""
    when += " (a drill)" * (DRILL_FACT in diagnosis.get("facts", ()))
    where = f" (line {diagnosis['line']})" if diagnosis["line"] else ""
    attached = (diagnosis["attachment"] or "").splitlines()[-_ATTACHED_LINES:]
    rows = [
        ("Fault", f"{diagnosis['kind']}{when}; response: {_ACTIONS[diagnosis['action']]}"),
        ("Cause", f"{diagnosis['root_cause']}{where}"),
        ("Why", diagnosis["explanation"]),
        *(("Log" if index == 0 else "", line) for index, line in enumerate(attached)),
        *(("Advice" if index == 0 else "", line) for index, line in enumerate(diagnosis["advice"])),
    ]
    return [f"{name:<7}{printable(value)}" for name, value in rows]
