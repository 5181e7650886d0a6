"""Writes the diagram in docs/architecture.md from the table of transitions."""

import re
from collections import defaultdict
from pathlib import Path

from vllm_supervisor.core.machine.events import RelaunchOrdered, RestartAsked, StopAsked
from vllm_supervisor.core.machine.table import TABLE

PAGE = Path(__file__).parents[1] / "docs/architecture.md"
# Nearly every state takes these three, and their arrows would hide the others.
_LEFT_OUT = {RestartAsked, RelaunchOrdered, StopAsked}


def diagram() -> str:
    events = defaultdict(list)
    for source, rows in TABLE.items():
        for event, row in rows.items():
            for target in () if event in _LEFT_OUT else row.targets:
                events[source.name.lower(), target.name.lower()].append(event.__name__)
    arrows = (f"    {a} --> {b}: {', '.join(names)}" for (a, b), names in events.items())
    return "\n".join(["```mermaid", "stateDiagram-v2", "    [*] --> starting", *arrows, "```"])


if __name__ == "__main__":
    old = re.compile(r"```mermaid\nstateDiagram.*?```", re.DOTALL)
    PAGE.write_text(old.sub(diagram(), PAGE.read_text()))
