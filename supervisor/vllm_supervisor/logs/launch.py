"""Keeps track of what the log of one launch has shown so far."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from vllm_supervisor.logs import causes
from vllm_supervisor.logs.causes import Cause
from vllm_supervisor.logs.dialect import LogDialect
from vllm_supervisor.logs.errors import Chain, Error, Form, Tracebacks
from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.logs.records import Record
from vllm_supervisor.logs.rules.process import CAUSE_NOT_SHOWN, STALL
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Drill, Phase, StartupPhase
from vllm_supervisor.model.records import SiteRule, Symptom
from vllm_supervisor.model.text import without_numbers

_MOST_ERRORS = 128
_MOST_UNKNOWN_LINES = 16
_STALL_REPORTS_FOR_A_HANG = 3
_QUIET_LEVELS = {"DEBUG", "INFO", "WARNING"}
# These warnings have no header. `NCCL WARN` is left out, because NCCL reports errors with it.
_WARNING = re.compile(r"Warning: |^\[W\d* |\bWARNING\b|NCCL INFO|UCX +WARN")


class SiteMatch(NamedTuple):
    rule: SiteRule
    message: str
    line: int
    position: int


class LaunchLog:
    def __init__(
        self,
        dialect: LogDialect,
        site_rules: Sequence[SiteRule] = (),
        familiar: frozenset[str] = frozenset(),
    ) -> None:
        self.familiar = familiar
        """The errors that the last good start printed, without their numbers."""
        self._printed_at_start: set[str] = set()
        self._dialect = dialect
        self._markers = dialect.markers
        self._site_rules = site_rules
        self._site_matches: dict[str, SiteMatch] = {}
        self.facts: Facts = {}
        self.startup_phase = StartupPhase.LAUNCHING
        self.serving = False
        self.symptom: Symptom | None = None
        """The symptom is what a supervisor saw. Only a saved log with its events shows one."""
        self.symptom_line: int | None = None
        self.drill: Drill | None = None
        """The drill that a supervisor's events show to be in progress."""
        self._tracebacks = Tracebacks(dialect)
        self._errors: list[Error] = []
        self._fatal_notices: list[Error] = []
        self._unknown_lines: deque[Error] = deque(maxlen=_MOST_UNKNOWN_LINES)
        self._stall_reports: list[Error] = []
        self._last_work: dict[str | None, int] = {}
        self._filtered_up_to = 0
        self._stopped_at: int | None = None

    @property
    def alarmed(self) -> bool:
        """Say whether an error may be fatal, and the engine has not worked since that error."""
        return bool(self._errors or self._fatal_notices)

    @property
    def has_engine_error(self) -> bool:
        """A client can put text into the log of the frontend, but hardly into that of a worker."""
        return any(error.in_engine and not error.is_noise for error in self._errors)

    @property
    def has_collective_error(self) -> bool:
        rules = (error.find_rule() for error in self._errors if error.in_engine)
        return any(rule and rule.kind is FaultKind.COLLECTIVE_FAILURE for rule in rules)

    @property
    def can_skip_routine_lines(self) -> bool:
        """Say whether the engine serves, with nothing pending that a routine line could clear."""
        return self.serving and not (self.alarmed or self._stall_reports or self._stopped_at)

    @property
    def stopped_at(self) -> int | None:
        """Return the position at which the engine was told to stop, unless it has worked since."""
        return self._stopped_at

    @property
    def start_failed(self) -> bool:
        return not self.serving and self._has_notice(self._markers.start_failed)

    @property
    def site_match(self) -> SiteMatch | None:
        """Return the match of the first site rule that has matched since the engine last worked."""
        matches = (self._site_matches.get(rule.name) for rule in self._site_rules)
        return next(filter(None, matches), None)

    def read(self, stream: str, record: Record, line: int, position: int) -> bool:
        """Read one record, and say whether it looks fatal."""
        message, markers = record.message, self._markers
        # The error of one request says nothing about the launch.
        is_error = record.level == "ERROR" and not markers.request_source.search(record.source)
        if is_error or not self.serving:
            self._dialect.gather_facts(self.facts, message, record.source)
        if record.level in _QUIET_LEVELS or not record.level:
            self._follow_progress(record, line, position)
        if record.level in _QUIET_LEVELS and not markers.quiet_failure.search(message):
            return False
        for rule in self._site_rules:
            if rule.pattern.search(message):
                self._site_matches[rule.name] = SiteMatch(rule, message, line, position)

        if markers.call_failed.match(message) and not self._has_notice(markers.serving_failed):
            self.forget_before(position)
        found = self._tracebacks.feed(stream, record, line, position)
        if isinstance(found, Error):
            return self._keep_error(stream, found)
        alone = self._line_error(record, line, position)
        if markers.fatal_notice.match(message):
            return _keep(self._fatal_notices, alone)
        if found or markers.state_dump.match(message) or _WARNING.search(message, 0, 300):
            return False
        if self._keep_error(stream, alone):
            return True
        if not self._has_begun:
            self._unknown_lines.append(alone)
        return False

    def mark_serving(self) -> None:
        if not self.serving:
            self.familiar = frozenset(self._printed_at_start)
        self.serving = True
        self.facts.pop("capture_mode", None)

    def note_stop(self, position: int) -> None:
        self._stopped_at = self._stopped_at or position

    def forget_before(self, position: int) -> None:
        """Forget the errors up to this position, because the engine has worked since."""
        for errors in (self._errors, self._fatal_notices, self._stall_reports):
            errors[:] = [error for error in errors if error.position > position]
        self._site_matches = {n: m for n, m in self._site_matches.items() if m.position > position}
        if self._stopped_at is not None and self._stopped_at <= position:
            self._stopped_at = None

    def cause(self, has_failed: bool) -> Cause | None:
        """Return the cause of the failure, or None if the log shows no failure.

        `has_failed` is evidence from outside the log. With it, an error counts even if it follows
        a request to stop, because the two output streams may arrive out of order.
        """
        cause = causes.choose(self._errors)
        if cause and not cause.is_consequence:
            # A shutdown closes resources that threads still use, so some of them log errors.
            is_late = self._stopped_at is not None and cause.error.position > self._stopped_at
            if has_failed or not (is_late and (self.serving or cause.rule is None)):
                return cause
        if len(self._stall_reports) >= _STALL_REPORTS_FOR_A_HANG:
            return Cause(self._stall_reports[0], STALL)
        if self._stopped_at is not None and not self._died_before(self._stopped_at):
            return None
        notices = (e for e in self._fatal_notices if e.record.level or e.record.begins_message)
        cause = cause or next((Cause(error, CAUSE_NOT_SHOWN) for error in notices), None)
        if cause or self._has_begun:
            return cause
        return causes.message_without_class(
            [e for e in self._unknown_lines if not self._is_harmless(e)]
        )

    def phase(self, cause: Cause | None) -> Phase | None:
        return self._phase_of(cause.error.frames if cause else ())

    def is_followed_by_another(self, record: Record) -> bool:
        """Say whether this record must be from a later launch, because this one has failed.

        A paste may have several failures with no first line of a launch between them.
        """
        message, markers = record.message, self._markers
        if not self._fatal_notices:
            return False
        if self.start_failed and markers.serving_failed.match(message):
            return True
        if self.phase(None) is Phase.SERVING:
            phases = markers.startup_phases.values()
            if any(marker.match(message) for marker in (markers.start_failed, *phases)):
                return True
        elif self.start_failed and markers.serving.match(message):
            return True
        if not markers.dies_once.match(message):
            return False
        notices = (notice.record for notice in self._fatal_notices)
        earlier = [each for each in notices if markers.dies_once.match(each.message)]
        if not (record.process or record.level):  # The person has removed the prefixes.
            return any(not (each.process or each.level) for each in earlier)
        name = record.process.partition(" pid=")[0]
        return any(each.process.startswith(f"{name} ") for each in earlier)

    def _phase_of(self, frames: Sequence[str]) -> Phase | None:
        markers = self._markers
        if self.serving or self._has_notice(markers.serving_failed):
            return Phase.SERVING
        if self._has_begun or self.start_failed or any(map(markers.startup_frame.search, frames)):
            return Phase.STARTUP
        return Phase.SERVING if any(map(markers.serving_frame.search, frames)) else None

    @property
    def _has_begun(self) -> bool:
        return self.serving or self.startup_phase is not StartupPhase.LAUNCHING

    def _line_error(self, record: Record, line: int, position: int) -> Error:
        return Error(self._dialect, record, line, position, Chain(), Form.LINE)

    def _died_before(self, position: int) -> bool:
        return any(error.position < position for error in self._fatal_notices)

    def _has_notice(self, pattern: re.Pattern[str]) -> bool:
        return any(pattern.match(error.record.message) for error in self._fatal_notices)

    def _keep_error(self, stream: str, error: Error) -> bool:
        if self._markers.signalled.match(error.record.message):
            self.note_stop(error.position)
            self._errors[:] = [other for other in self._errors if other.chain is not error.chain]
            return False
        if self._is_harmless(error) or not (error.is_exception or error.find_rule()):
            return False
        signature = without_numbers(error.record.message)
        error.is_familiar = signature in self.familiar
        error.was_serving = self._phase_of(error.frames) is Phase.SERVING
        if not self.serving and len(self._printed_at_start) < _MOST_ERRORS:
            self._printed_at_start.add(signature)
        self._tracebacks.note_error(stream, error)
        return _keep(self._errors, error)

    def _is_harmless(self, error: Error) -> bool:
        """Say whether the process continues after this error, as it does after a failed request."""
        record, markers = error.record, self._markers
        if markers.engine_dead.match(record.message):
            return False
        has_harmless_frame = any(map(markers.harmless_frame.search, error.frames))
        in_frontend = markers.frontend_process.search(record.process)
        ends_frontend = any(map(markers.fatal_frontend_frame.search, error.frames))
        return bool(
            markers.harmless_lead.match(error.chain.lead or record.message)
            or markers.request_source.search(record.source)
            or (has_harmless_frame and not error.in_engine)
            or (in_frontend and self.serving and not ends_frontend)
        )

    def _follow_progress(self, record: Record, line: int, position: int) -> None:
        message, markers = record.message, self._markers
        if statistics := markers.statistics.match(message):
            self._begin_serving(position)
            figures = statistics.groupdict()
            if float(figures.get("prompt", 0)) or float(figures["generation"]):
                self._note_work(figures.get("engine"), position)
            elif float(figures.get("running") or 0):
                self._note_stall(record, line, position)
        elif markers.waiting_for_workers.match(message):
            # While the engine serves, one long wait is as strong a sign as two idle reports.
            self._note_stall(record, line, position, times=2 if self.serving else 1)
        elif markers.serving.match(message):
            self._begin_serving(position)
            if markers.request_succeeded.match(message):
                self._forget_frontend_errors(position)
        elif markers.signalled.match(message) or (
            markers.shutting_down.match(message)
            and self.phase(None) is not Phase.STARTUP
            and not self.alarmed
        ):
            self.note_stop(position)
        elif not self.serving:
            self._follow_start(record)

    def _follow_start(self, record: Record) -> None:
        if record.level == "INFO":
            self._stall_reports.clear()
        phases = self._markers.startup_phases.items()
        phase = next((phase for phase, marker in phases if marker.match(record.message)), None)
        if phase and phase.rank > self.startup_phase.rank:
            self.startup_phase = phase
            # This progress shows that earlier errors were not fatal. An error in another process
            # of the engine is kept, because that process may have died on its own.
            if record.level and not self._fatal_notices:
                self._errors[:] = [
                    e for e in self._errors if e.in_engine and e.record.process != record.process
                ]

    def _begin_serving(self, position: int) -> None:
        if not self.serving and self.startup_phase is not StartupPhase.LAUNCHING:
            self.forget_before(position)
        self.mark_serving()

    def _note_work(self, engine: str | None, position: int) -> None:
        # A statistics line covers the whole time since that engine's previous one. It therefore
        # clears only the errors that are older than that one.
        self.forget_before(self._last_work.get(engine, 0))
        self._forget_frontend_errors(position)
        self._stall_reports.clear()
        self._last_work[engine] = position

    def _forget_frontend_errors(self, position: int) -> None:
        """Forget the caught exceptions, and the errors outside the engine that match no rule.

        The other errors stay, because a stream's status 200 is logged before the engine works.
        """

        def may_be_fatal(error: Error) -> bool:
            if error.position < self._filtered_up_to:
                return True
            return not error.was_caught and (error.in_engine or bool(error.find_rule()))

        if (
            self._errors
            and not self._fatal_notices
            and self._errors[-1].position >= self._filtered_up_to
        ):
            self._errors[:] = filter(may_be_fatal, self._errors)
            self._filtered_up_to = position

    def _note_stall(self, record: Record, line: int, position: int, times: int = 1) -> None:
        # A long prefill also reports no tokens, but its cache usage changes between the reports.
        alike = (e.record for e in self._stall_reports if e.record.source == record.source)
        if any(other.message != record.message for other in alike):
            self._stall_reports.clear()
        if len(self._stall_reports) < _STALL_REPORTS_FOR_A_HANG:
            self._stall_reports += [self._line_error(record, line, position)] * times


def _keep(errors: list[Error], error: Error) -> bool:
    errors.append(error)
    if len(errors) > _MOST_ERRORS:
        del errors[_MOST_ERRORS // 2]  # The first and the last errors explain the most.
    return True
