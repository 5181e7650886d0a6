"""Keeps the current values and running totals that /status and /metrics report."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from vllm_supervisor.core.group.state import Follower
from vllm_supervisor.core.machine.state import InstanceState, SubState
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Rejection
from vllm_supervisor.model.names import Drill, Phase, ProbeResult, Reason, StartupPhase, State
from vllm_supervisor.model.records import Diagnosis, ReplicaStatus, Transition
from vllm_supervisor.proxy.core.dispatcher import Traffic
from vllm_supervisor.report.incident import Evidence, Incident
from vllm_supervisor.report.reload import CommandStatus, Reloads
from vllm_supervisor.spare.stats import SpareStats

_RECENT_INCIDENTS = 20
_ENDS_OF_A_RESTART = {Reason.READY, Reason.SWITCHED_BACK, Reason.RELOAD_ASKED}


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass(frozen=True)
class EngineView:
    """A snapshot of the current launch."""

    pid: int | None = None
    version: str | None = None
    startup_phase: StartupPhase = StartupPhase.LAUNCHING
    phase_seconds: Mapping[StartupPhase, float] = field(default_factory=dict)
    probe_route: str | None = None
    probe_problem: str | None = None


@dataclass
class DrillResult:
    kind: Drill
    began_at: float
    outcome: str = "running"
    detected_after: float | None = None
    recovered_after: float | None = None

    def update(self, transition: Transition) -> None:
        elapsed = round(transition.at - self.began_at, 2)
        has_failed_over = transition.reason is Reason.FAILED_OVER
        if (transition.symptom or has_failed_over) and self.detected_after is None:
            self.detected_after = elapsed
        is_back = has_failed_over or transition.reason is Reason.READY
        if is_back and self.detected_after is not None:
            self.outcome, self.recovered_after = "recovered", elapsed
        elif transition.reason is Reason.DRILL_MISSED:
            self.outcome = "missed"
        elif transition.state is State.FAILED:
            self.outcome = "failed"
        elif transition.reason in {Reason.RESTART_ASKED, Reason.STOP_ASKED}:
            self.outcome = "interrupted"


class StatusStore:
    def __init__(
        self,
        first: Transition,
        service: ServiceState,
        clock: Callable[[], float],
        engine_in: Callable[[int], EngineView],
        dropped_bytes: Callable[[], int],
        store_errors: Callable[[], int],
        webhook_failures: Callable[[], int],
        hidden: Collection[str],
        step_names: Collection[str],
    ) -> None:
        self.service = service
        self.clock = clock
        self.engine_in = engine_in
        self.dropped_bytes = dropped_bytes
        self.store_errors = store_errors
        self.webhook_failures = webhook_failures
        self.hidden = hidden
        self.step_names = step_names
        self.latest = first
        self.state_since = first.at
        self.engine_name = ""
        self.model: str | None = None
        self.port: int | None = None
        self.incidents: dict[str, Incident] = {}
        """The latest incidents by id, the oldest first, each with only its last fault."""
        self.reloads = Reloads()
        self.command: Callable[[], CommandStatus] = CommandStatus
        self.holds_requests: Callable[[], bool] = bool
        self.is_restarting = False
        self.last_fault: Diagnosis | None = None
        self.faults: Counter[tuple[FaultKind, Phase | None]] = Counter()
        self.last_kind = service.history.last_kind or FaultKind.NONE
        """The kind of the last fault that was not a drill, even if an earlier supervisor saw it."""
        self.drill: DrillResult | None = None
        self.drills: Counter[Drill] = Counter()
        self.traffic: Callable[[], Traffic] = Traffic
        self.replicas: Callable[[], Sequence[ReplicaStatus]] = list
        self.missing_loras: Mapping[str, str] = {}
        """Why each LoRA adapter that could not be restored is missing, by name."""
        self.spares = SpareStats()
        self.reasons: Counter[Reason] = Counter()
        self.probes: Counter[ProbeResult] = Counter()
        self.skipped_probes = 0
        self.late_events = 0
        self.group_rejections: Counter[Rejection] = Counter()
        self.probe_seconds = Histogram(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
        self.recovery_seconds = Histogram(1, 5, 15, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200)
        self._down_since: float | None = None
        self._stalled_since: float | None = None
        # If this command has served before, the engine counts as down since the supervisor began.
        self._served_until = first.at if service.history.has_served else None

    @property
    def instance(self) -> InstanceState:
        """The engine that takes requests, or that is expected to take them next."""
        return self.service.current

    @property
    def is_follower(self) -> bool:
        return isinstance(self.service.group, Follower)

    def engine(self) -> EngineView:
        return self.engine_in(self.service.current_slot)

    @property
    def ready(self) -> bool:
        return self.latest.state is State.SERVING

    @property
    def is_cordoned(self) -> bool:
        return self.service.is_cordoned

    @property
    def is_accepting(self) -> bool:
        """True if a request that comes now will be answered, even if it has to wait."""
        return (self.ready or self.holds_requests()) and not self.is_cordoned

    @property
    def pause_left(self) -> float | None:
        deadline = self.service.paused_until
        return deadline and max(0.0, deadline - self.clock())

    @property
    def restarts(self) -> int:
        return self.reasons[Reason.RELAUNCHED]

    @property
    def failovers(self) -> int:
        return self.reasons[Reason.FAILED_OVER] + self.reasons[Reason.STANDBY_WAKING]

    @property
    def startup_phase(self) -> StartupPhase | None:
        return self.engine().startup_phase if self.latest.state is State.STARTING else None

    def startup_phase_in(self, slot: int) -> StartupPhase | None:
        is_starting = self.service.engines[slot].substate is SubState.STARTING
        return self.engine_in(slot).startup_phase if is_starting else None

    @property
    def downtime(self) -> float:
        """The total time from faults until the engine served again, without the first start."""
        ongoing = 0.0 if self._down_since is None else self.clock() - self._down_since
        return self.recovery_seconds.total + ongoing

    @property
    def unready_for(self) -> float:
        """The time since the engine last served, whatever stopped it. It is 0 if it never has."""
        return (
            0.0 if self.ready or self._served_until is None else self.clock() - self._served_until
        )

    @property
    def starting_for(self) -> float:
        return (
            self.clock() - self.instance.launched_at if self.latest.state is State.STARTING else 0.0
        )

    def record(self, transition: Transition) -> None:
        # This comes first, so that /readyz is right even if a later line fails.
        before, self.latest = self.latest, transition
        self.reloads.follow(transition)
        if before.state is State.SERVING:
            self._served_until = transition.at
        # A restart that an operator asked for counts as downtime only if its start fails.
        symptom = None if self.ready or transition.is_of_standby else transition.symptom
        if symptom and self._down_since is None and self._served_until is not None:
            self._down_since = self._served_until - symptom.unnoticed_for
        self._follow_stall(transition)
        if transition.state is State.SERVING and self._down_since is not None:
            self.recovery_seconds.observe(transition.at - self._down_since)
            self._down_since = None
        if fault := transition.new_fault:
            self.last_fault = fault
            if not (transition.drill or transition.reason is Reason.RELOAD_FAILED):
                self.last_kind = fault.kind
                self.faults[fault.kind, fault.phase] += not self.is_follower
        if transition.state is not before.state:
            self.state_since = transition.at
        self.reasons[transition.reason] += 1
        self._follow_restart(transition)
        self._follow_drill(transition)

    def note_incident(self, incident: Incident) -> None:
        faults = tuple(replace(fault, evidence=Evidence()) for fault in incident.faults[-1:])
        self.incidents[incident.id] = replace(incident, faults=faults, timeline=())
        self.incidents = dict(list(self.incidents.items())[-_RECENT_INCIDENTS:])

    def record_probe(self, outcome: ProbeResult, seconds: float) -> None:
        self.probes[outcome] += 1
        if outcome is not ProbeResult.REFUSED:
            self.probe_seconds.observe(seconds)

    def record_skipped_probe(self) -> None:
        self.skipped_probes += 1

    def _follow_stall(self, transition: Transition) -> None:
        """A stall counts as an outage once a standby has ended it, or a hang has been proven."""
        if transition.is_of_standby:
            return
        if transition.reason is Reason.FAILED_OVER and self._down_since is None:
            self._down_since = self._stalled_since
        if transition.stalled_for:
            self._stalled_since = transition.at - transition.stalled_for
        elif transition.reason in {Reason.FAILED_OVER, Reason.STALL_ENDED} or not self.ready:
            self._stalled_since = None

    def _follow_restart(self, transition: Transition) -> None:
        has_failed = transition.state is State.FAILED or (
            transition.symptom and transition.launch == self.service.primary.launch
        )
        if transition.reason is Reason.RESTART_ASKED:
            self.is_restarting = True
        elif has_failed or transition.reason in _ENDS_OF_A_RESTART:
            self.is_restarting = False

    def _follow_drill(self, transition: Transition) -> None:
        if transition.reason is Reason.DRILL_BEGUN and transition.drill:
            self.drill = DrillResult(transition.drill, transition.at)
            self.drills[transition.drill] += 1
        elif self.drill and self.drill.outcome == "running":
            self.drill.update(transition)
