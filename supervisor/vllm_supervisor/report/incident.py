"""Records incidents.

An incident begins with a fault. It ends when the engine serves again, or when the supervisor gives
up or is stopped. If a standby takes over, the downtime ends then, but the incident goes on until
the failed engine is back.
"""

import re
import secrets
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timezone
from typing import TypeVar

from vllm_supervisor.logs.explain import without_secrets
from vllm_supervisor.model.names import Drill, Name, Reason, RequestOutcome, State
from vllm_supervisor.model.records import Diagnosis, Transition
from vllm_supervisor.model.text import lines_without_prompts, redact, without_prompts

T = TypeVar("T")

MOST_TIMELINE_ENTRIES = 100
MOST_FAULTS = 6


class IncidentOutcome(Name):
    RECOVERED = "recovered"
    GAVE_UP = "gave_up"
    STOPPED = "stopped"


@dataclass(frozen=True)
class TimelineEntry:
    at: str
    event: str
    detail: str


@dataclass(frozen=True)
class Evidence:
    """The diagnostics that were collected before the failed launch was ended."""

    exit_status: str | None = None
    log: tuple[str, ...] = ()
    stacks: Mapping[str, str] = field(default_factory=dict)
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Fault:
    at: str
    diagnosis: Diagnosis
    changes: tuple[str, ...]
    """How the launch that failed differed from the user's command."""
    evidence: Evidence
    response: str = ""


@dataclass(frozen=True)
class LaunchInfo:
    """The user's command, how one launch differs from it, and the versions in use."""

    command: str
    changes: tuple[str, ...]
    versions: Mapping[str, str | None]
    engine: str = "vLLM"


@dataclass(frozen=True)
class Incident:
    id: str
    began_at: str
    launch: LaunchInfo
    """The latest launch of the incident."""
    down_since: str | None = None
    """When the engine stopped serving. It is None if the engine never served, or still serves."""
    ended_at: str | None = None
    outcome: IncidentOutcome | None = None
    downtime_seconds: float = 0.0
    fault_count: int = 0
    faults: tuple[Fault, ...] = ()
    timeline: tuple[TimelineEntry, ...] = ()
    drill: Drill | None = None
    requests: Mapping[str, int] = field(default_factory=dict)
    """The number of requests with each outcome. It is empty without the proxy."""
    cure: tuple[str, ...] = ()
    """Sentences on which steps have cured the fault, and which did not help."""
    cost: str | None = None
    served_since: str | None = None
    """When a standby took over. It is None if none is serving."""
    served_seconds: float = 0.0
    """The time that a standby has served in the incident, apart from that since `served_since`."""

    def __post_init__(self) -> None:
        """Check the fields, because an incident may come from a file that someone has edited."""
        if not re.fullmatch(r"[\w-]{1,64}", self.id):  # The id is used as the file name.
            raise ValueError("the id is not a valid file name")
        for moment in filter(None, (self.down_since, self.served_since)):
            parse_time(moment)


def timestamp(ago: float = 0.0) -> str:
    moment = datetime.fromtimestamp(time.time() - ago, timezone.utc)
    return moment.isoformat(timespec="milliseconds")


def parse_time(text: str) -> datetime:
    """We store UTC, so a time without a zone is read as UTC."""
    moment = datetime.fromisoformat(text)
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)


def abandoned(incident: Incident) -> Incident:
    """Close an incident that an earlier supervisor left open, at the time of its last entry."""
    if incident.outcome:
        return incident
    last_entry_at = incident.timeline[-1].at if incident.timeline else incident.began_at
    return replace(incident, outcome=IncidentOutcome.STOPPED, ended_at=last_entry_at)


def still_down_at(incident: Incident, now: str) -> Incident:
    """Return the incident with its downtime counted up to this moment."""
    if not incident.down_since:
        return incident
    down = _seconds_between(incident.down_since, incident.served_since or now)
    return replace(incident, downtime_seconds=max(0.0, down - incident.served_seconds))


def _seconds_between(earlier: str, later: str) -> float:
    return max(0.0, (parse_time(later) - parse_time(earlier)).total_seconds())


class IncidentRecorder:
    """Builds incidents from the transitions of the state machine."""

    def __init__(
        self,
        unfinished: Incident | None,
        hidden: Collection[str],
        launch_info: Callable[[], LaunchInfo],
        evidence: Callable[[], Evidence],
        outcomes: Callable[[], Counter[RequestOutcome]],
        fit_advice: Callable[[Diagnosis], Diagnosis],
    ) -> None:
        self.current = unfinished
        """The incident in progress. It outlasts giving up, because a later launch may recover."""
        self._hidden = hidden
        self._launch_info = launch_info
        self._evidence = evidence
        self._outcomes = outcomes
        self._fit_advice = fit_advice
        self._outcomes_before: Counter[RequestOutcome] = Counter()
        self._is_serving = False
        self._served_until: str | None = None
        self._stall: tuple[int, Incident] | None = None
        """A launch that has stalled, and what its incident begins with should it have hung."""

    def record(self, transition: Transition, bad_output: bool) -> Incident | None:
        """Add the transition to its incident and return that, or None if it belongs to none."""
        symptom, incident = transition.symptom, self.current
        began = timestamp(symptom.unnoticed_for if symptom else 0)
        if self._is_serving:
            self._served_until = began
        self._is_serving = transition.state is State.SERVING
        if incident is None:
            incident = self._follow_stall(transition)
        if incident is None and (symptom or transition.new_fault):
            incident = Incident(_new_id(), began, self._launch_info(), drill=transition.drill)
            self._outcomes_before = self._outcomes()
        if incident is None:
            return None
        if not (self._is_serving or incident.down_since):
            incident = replace(incident, down_since=self._served_until)
        if transition.reason is Reason.FAILED_OVER and incident.down_since:
            incident = replace(incident, served_since=incident.served_since or timestamp())
        elif incident.served_since and not self._is_serving:
            served = incident.served_seconds + _seconds_between(incident.served_since, began)
            incident = replace(incident, served_since=None, served_seconds=served)
        incident = self._extended(incident, transition, bad_output)
        self.current = (
            None
            if incident.outcome in {IncidentOutcome.RECOVERED, IncidentOutcome.STOPPED}
            else incident
        )
        return incident

    def requests(self) -> dict[str, int]:
        """Return what has become of requests since the latest incident began."""
        since = self._outcomes() - self._outcomes_before
        return {str(outcome): count for outcome, count in since.items()}

    def _follow_stall(self, transition: Transition) -> Incident | None:
        """Return the beginning of an incident, if this is the fault of an engine that stalled."""
        if transition.stalled_for and not transition.is_of_standby and self._stall is None:
            began = timestamp(transition.stalled_for)
            draft = Incident(_new_id(), began, self._launch_info(), began, drill=transition.drill)
            self._stall, self._outcomes_before = (transition.launch, draft), self._outcomes()
        if self._stall is None:
            return None
        (launch, draft), self._stall = self._stall, None
        if transition.launch == launch and transition.symptom:
            return draft
        if transition.reason is Reason.FAILED_OVER:
            draft = replace(draft, served_since=draft.served_since or timestamp())
        if transition.reason in {Reason.STALLED, Reason.FAILED_OVER}:
            timeline = _bounded((*draft.timeline, self._entry(transition)), MOST_TIMELINE_ENTRIES)
            draft = replace(draft, timeline=timeline)
        is_over = transition.reason in {
            Reason.STALL_ENDED,
            Reason.RESTART_ASKED,
            Reason.RELOAD_ASKED,
            Reason.STANDBY_ENDED,
        }
        if not (transition.symptom or (is_over and transition.launch == launch)):
            self._stall = launch, draft
        return None

    def _entry(self, transition: Transition) -> TimelineEntry:
        return TimelineEntry(timestamp(), str(transition.reason), self._hide(transition.detail))

    def _extended(self, incident: Incident, transition: Transition, bad_output: bool) -> Incident:
        entry, launch = self._entry(transition), self._launch_info()
        now = entry.at
        timeline = _bounded((*incident.timeline, entry), MOST_TIMELINE_ENTRIES)
        incident = replace(incident, timeline=timeline, launch=launch, requests=self.requests())
        incident = still_down_at(incident, now)
        faults = tuple(replace(f, diagnosis=self._fit_advice(f.diagnosis)) for f in incident.faults)
        incident = replace(incident, faults=faults)
        if diagnosis := transition.new_fault:
            fault = Fault(
                now,
                without_secrets(diagnosis, self._hidden),
                launch.changes,
                self._redacted_evidence(),
                entry.detail,
            )
            faults = _bounded((*incident.faults, fault), MOST_FAULTS)
            if not incident.faults:  # A real fault can come in the middle of a drill.
                incident = replace(incident, drill=transition.drill)
            incident = replace(incident, faults=faults, fault_count=incident.fault_count + 1)
        ending = _ending(transition)
        is_premature = ending is IncidentOutcome.RECOVERED and bad_output
        if (
            ending is None
            or is_premature
            or (ending is IncidentOutcome.STOPPED and incident.outcome)
        ):
            return incident
        return replace(incident, outcome=ending, ended_at=now)

    def _redacted_evidence(self) -> Evidence:
        found = self._evidence()
        stacks = {name: self._hide(text) for name, text in found.stacks.items()}
        log = lines_without_prompts(redact(line, self._hidden) for line in found.log)
        return replace(found, log=tuple(log), stacks=stacks)

    def _hide(self, text: str) -> str:
        return without_prompts(redact(text, self._hidden))


def _ending(transition: Transition) -> IncidentOutcome | None:
    if transition.state is State.SERVING and not transition.is_recovering:
        return IncidentOutcome.RECOVERED
    if transition.reason is Reason.STOPPED:
        return IncidentOutcome.STOPPED
    return (
        IncidentOutcome.GAVE_UP if transition.reason in {Reason.GAVE_UP, Reason.SURVIVORS} else None
    )


def _new_id() -> str:
    """Return an id that sorts by time, and that differs between nodes that fail together."""
    now = datetime.now(timezone.utc)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{secrets.token_hex(2)}"


def _bounded(items: tuple[T, ...], most: int) -> tuple[T, ...]:
    """Drop items from the middle, because the first and the last ones explain the most."""
    return items if len(items) <= most else items[: most // 2] + items[-(most - most // 2) :]
