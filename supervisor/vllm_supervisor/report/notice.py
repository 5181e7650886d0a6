"""Builds the webhook's notices: JSON for programs, with a `text` field for chat services."""

import re
from typing import Any, NamedTuple

from vllm_supervisor.model.names import Action, Reason
from vllm_supervisor.model.text import duration, printable
from vllm_supervisor.report.incident import Incident, IncidentOutcome

VERSION = 1
_LONGEST_CAUSE = 300


class Server(NamedTuple):
    host: str
    port: str
    model: str | None
    engine: str


class Notices:
    """Makes a notice when an incident opens, and each time that its outcome changes."""

    def __init__(self, server: Server, unfinished: Incident | None) -> None:
        self.server = server
        self._last_notified: tuple[str, IncidentOutcome | None] | None = None
        if unfinished and unfinished.faults:
            self._last_notified = (unfinished.id, unfinished.outcome)

    def of(self, incident: Incident, serving: bool) -> dict[str, Any] | None:
        # The first notice waits for the diagnosis, so that it can name the cause.
        if not incident.faults or self._last_notified == (incident.id, incident.outcome):
            return None
        self._last_notified = (incident.id, incident.outcome)
        return _notice(incident, self.server, serving)


def _notice(incident: Incident, server: Server, serving: bool) -> dict[str, Any]:
    fault = incident.faults[-1]
    notice = {
        "version": VERSION,
        "event": "ended" if incident.outcome else "opened",
        "incident": incident.id,
        "drill": incident.drill,
        **server._asdict(),
        "serving": serving,
        "outcome": incident.outcome,
        "kind": fault.diagnosis.kind,
        "root_cause": fault.diagnosis.root_cause,
        "response": fault.response,
        "changes": incident.launch.changes,
        "fault_count": incident.fault_count,
        "began_at": incident.began_at,
        "downtime_seconds": round(incident.downtime_seconds, 1),
        "requests": incident.requests,
        "advice": fault.diagnosis.advice,
    }
    return notice | {"text": _text(incident, server, serving)}


def _text(incident: Incident, server: Server, serving: bool) -> str:
    fault = incident.faults[-1]
    where = f"{server.host}:{server.port}" + (f" ({server.model})" if server.model else "")
    cause = (fault.diagnosis.root_cause or "")[:_LONGEST_CAUSE]
    lines = [
        f"{'[DRILL] ' * bool(incident.drill)}{server.engine} {_headline(incident, serving)}: "
        + _escape(where),
        f"Cause: {fault.diagnosis.kind}, `{_escape(cause)}`",
        f"Response: {_escape(fault.response)}",
    ]
    if incident.outcome is IncidentOutcome.RECOVERED and incident.launch.changes:
        lines.append(f"Running with: `{_escape('; '.join(incident.launch.changes))}`")
    if incident.outcome and incident.down_since:
        lines.append(f"Down: {duration(incident.downtime_seconds)}" + " so far" * (not serving))
    if incident.requests:
        lines.append(
            f"Requests: {', '.join(f'{n} {outcome}' for outcome, n in incident.requests.items())}"
        )
    lines.append(f"To do: {_escape(_to_do(incident))}")
    return "\n".join([*lines, f"More: `vllm-supervisor incidents {incident.id}`"])


def _headline(incident: Incident, serving: bool) -> str:
    has_rolled_back = incident.faults[-1].diagnosis.action is Action.ROLL_BACK
    match incident.outcome:
        case None | IncidentOutcome.RECOVERED if serving and has_rolled_back:
            return "is serving as before, because a reload has failed"
        case None if serving and incident.faults[-1].diagnosis.action is not Action.NONE:
            return "is serving from its standby"
        case IncidentOutcome.RECOVERED if incident.timeline[-1].event == Reason.STANDBY_FAILED:
            return "is serving, but its standby has failed"
        case None:
            return "is SERVING BAD OUTPUT" if serving else "is NOT SERVING"
        case IncidentOutcome.RECOVERED:
            return "is serving again, degraded" if incident.launch.changes else "is serving again"
        case IncidentOutcome.GAVE_UP:
            return "is NOT SERVING, and the supervisor has stopped trying"
    return "is NOT SERVING: it was stopped"


def _to_do(incident: Incident) -> str:
    diagnosis = incident.faults[-1].diagnosis
    if (
        incident.drill
        and incident.fault_count == 1
        and incident.outcome is not IncidentOutcome.GAVE_UP
    ):
        return "You need not act, because this is a drill."
    if incident.outcome is IncidentOutcome.RECOVERED:
        return "Nothing is urgent. Read the incident when you have time."
    if incident.outcome is None and diagnosis.action in {"restart", "degrade"}:
        return "You need not act yet. Another notice will come when the incident ends."
    return diagnosis.advice[0] if diagnosis.advice else "Read the incident."


def _escape(text: str) -> str:
    """Escape the text for Slack, so that it cannot end a code span, link or mention anyone."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"@|\](?=\()", "\\g<0>\u200b", text.replace("`", "'"))
