"""Formats an incident as a bug report in Markdown.

Text from a log or a client is put in code spans or blocks, so that it is never read as markup.
"""

import re
from collections.abc import Iterable, Iterator

from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import STALLS
from vllm_supervisor.model.records import DRILL_FACT
from vllm_supervisor.model.text import duration, printable
from vllm_supervisor.report.incident import Fault, Incident
from vllm_supervisor.report.problem import Problem

_CODE_SPAN = re.compile(r"(?<!`)`([^`]+)`(?!`)")


def report(incident: Incident, problem: Problem | None = None) -> str:
    return "\n\n".join(_blocks(incident, problem))


def _blocks(incident: Incident, problem: Problem | None) -> Iterator[str]:
    first = incident.faults[0].diagnosis if incident.faults else None
    launch = incident.launch
    what = f"{first.kind} during {first.phase}" if first else "a fault that was not diagnosed"
    yield f"# {_plain(launch.engine)}: {what}"
    if incident.drill:
        yield f"**This was a drill:** the supervisor itself caused the {incident.drill}."
    rows = {
        "Incident": _code(incident.id),
        "Began": _code(incident.began_at),
        "Outcome": incident.outcome or "still open",
        "Downtime": duration(incident.downtime_seconds) if incident.down_since else "none",
        "Faults": incident.fault_count,
    }
    if incident.cure:
        rows["Cure"] = _plain("; ".join(incident.cure))
    if incident.cost:
        rows["Cost of the steps"] = _plain(incident.cost)
    rows |= {f"Requests {_plain(outcome)}": count for outcome, count in incident.requests.items()}
    rows |= {_plain(name): _code(value) for name, value in launch.versions.items() if value}
    yield "\n".join(f"- **{name}:** {value}" for name, value in rows.items())
    if problem and len(problem.incidents) > 1:
        yield from _problem(problem, incident)
    yield "## Command"
    yield _fenced([launch.command])
    if launch.changes:
        yield "The last launch had these changes to the command:"
        yield _fenced(launch.changes)
    yield "## Timeline"
    yield _fenced(f"{m.at[:19]}Z  {m.event:<16} {m.detail}" for m in incident.timeline)
    for fault in incident.faults:
        yield from _fault(fault, hung=any(m.event in STALLS for m in incident.timeline))


def _problem(problem: Problem, incident: Incident) -> Iterator[str]:
    number = [each.id for each in problem.incidents].index(incident.id) + 1
    yield "## The whole problem"
    yield (
        f"This is incident {number} of {len(problem.incidents)} with the same fault. Together they "
        f"have {problem.fault_count} faults and {duration(problem.downtime_seconds)} of downtime."
    )
    yield _fenced(f"{r.at[:19]}Z  {r.incident}  {r.kind}: {r.response}" for r in problem.timeline)
    latest = problem.latest
    outcome = f"ended as `{latest.outcome}`" if latest.outcome else "is still open"
    changes = latest.launch.changes
    launch = "these changes to the command:" if changes else "the original command."
    yield f"The latest incident {outcome}. Its last launch had {launch}"
    if changes:
        yield _fenced(changes)


def _fault(fault: Fault, hung: bool) -> Iterator[str]:
    found, evidence = fault.diagnosis, fault.evidence
    yield f"## {found.kind} during {found.phase}, at {_plain(fault.at[11:19])} UTC"
    yield _fenced([found.root_cause or ""])
    yield _sentence(found.explanation)
    facts = ", ".join(f"{name}={value}" for name, value in found.facts.items())
    rows = [
        ("Exit status", evidence.exit_status or "none: the engine was still running"),
        *(("Launched with", change) for change in fault.changes),
        *(("Device", device) for device in evidence.devices),
        *([("Facts", facts)] if facts else []),
    ]
    advice = [f"- **Advice:** {_sentence(step)}" for step in found.advice]
    yield "\n".join([*(f"- **{name}:** {_code(value)}" for name, value in rows), *advice])
    yield from _folded("The log around the cause", evidence.log)
    yield from _folded("The compiler's log", (found.attachment or "").splitlines())
    for process, stack in evidence.stacks.items():
        yield from _folded("A stack", [process, *stack.splitlines()])
    is_real_hang = hung and found.kind is FaultKind.ENGINE_HANG and DRILL_FACT not in found.facts
    if is_real_hang and not evidence.stacks:
        yield "No stack traces were taken. To get them, install py-spy: `pip install py-spy`."


def _folded(title: str, lines: Iterable[str]) -> Iterator[str]:
    if lines := list(lines):
        yield f"<details><summary>{title}</summary>\n\n{_fenced(lines)}\n\n</details>"


def _fenced(lines: Iterable[str]) -> str:
    text = "\n".join(printable(line.expandtabs(4)) for line in lines)
    fence = _backticks(text, at_least=3)
    return f"{fence}text\n{text}\n{fence}"


def _code(text: str) -> str:
    fence, space = _backticks(text, at_least=1), " " * ("`" in text)
    return f"{fence}{space}{printable(text)}{space}{fence}"


def _backticks(text: str, at_least: int) -> str:
    return "`" * max([at_least, *(len(run) + 1 for run in re.findall("`+", text))])


def _sentence(text: str) -> str:
    """Keep the code spans of one of our own sentences, and escape all else."""
    parts = _CODE_SPAN.split(text)
    return "".join(_code(part) if index % 2 else _plain(part) for index, part in enumerate(parts))


def _plain(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>#|~&@!$]|\b_|_\b|:(?=//)", r"\\\g<0>", printable(text))
