"""Reads a live or a saved log, and diagnoses each launch in it."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

from vllm_supervisor.logs.dialect import LogDialect
from vllm_supervisor.logs.explain import diagnose
from vllm_supervisor.logs.launch import LaunchLog
from vllm_supervisor.logs.lines import LineSplitter, split_joined
from vllm_supervisor.logs.recent import Novelty, Transcript
from vllm_supervisor.logs.records import LONGEST_MESSAGE, SUPERVISOR, Record, RecordParser
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import FAULT_REASONS, Drill, Reason, StartupPhase
from vllm_supervisor.model.records import Diagnosis, SiteRule, Symptom
from vllm_supervisor.model.text import holds_prompt

MOST_FAILURES = 100
_PARSED_WHOLE = 2**20


class LogReader:
    def __init__(
        self,
        dialect: LogDialect,
        secrets: Collection[str] = (),
        one_launch: bool = False,
        site_rules: Sequence[SiteRule] = (),
        familiar: frozenset[str] = frozenset(),
    ) -> None:
        """The daemon passes `one_launch`, so that no line of the log can begin another launch."""
        self._dialect = dialect
        self._parser = RecordParser(dialect.line_format)
        self._site_rules = site_rules
        self.transcript = Transcript() if one_launch else None
        self.launch = LaunchLog(self._dialect, self._site_rules, familiar)
        self.novelty = Novelty() if one_launch else None
        """The caller sets this to None when the start is over."""
        self.position = 0
        """The position counts the records read so far. `LaunchLog.forget_before` takes one."""
        self.failures: deque[Diagnosis] = deque(maxlen=MOST_FAILURES)
        """These are the latest failures of earlier launches."""
        self.failure_count = 0
        self.saw_engine = False
        """This becomes true once any line has had a process tag, a level or a header."""
        self._secrets = secrets
        self._one_launch = one_launch
        self._line = 1
        self._bytes_in_long_lines = 0
        self._splitters = defaultdict[str, LineSplitter](lambda: LineSplitter(dialect.line_format))
        self._streams_in_prompt: set[str] = set()

    def feed(self, stream: str, chunk: bytes) -> bool:
        """Read the next chunk, and say whether a line in it looks fatal."""
        return self._read(stream, self._splitters[stream].feed(chunk))

    def skip(self, chunk: bytes) -> None:
        """Count the lines of a chunk without reading them, so that line numbers stay valid."""
        self._line += chunk.count(b"\n")

    def diagnose(self, symptom: Symptom | None = None) -> Diagnosis:
        """Diagnose the current launch. A symptom is the proof that it failed."""
        for stream, splitter in self._splitters.items():
            self._read(stream, splitter.flush())
        return diagnose(self.launch, symptom, self._secrets)

    def _read(self, stream: str, lines: list[bytes]) -> bool:
        fatal, is_routine = False, self._dialect.is_routine
        can_skip = self.launch.can_skip_routine_lines and not self.novelty
        read = self._without_prompt_tails(stream, lines) if self._one_launch else self._split(lines)
        for line in read:
            if self.transcript:
                self.transcript.add(self._line, line)
            # A long line may be many lines that have lost their newlines, so it is never skipped.
            # Latin-1 decodes any bytes quickly, and a str is faster to search than bytes.
            if not (
                can_skip and len(line) <= LONGEST_MESSAGE and is_routine(line.decode("latin-1"))
            ):
                for record in self._parser.parse(line):
                    fatal |= self._take(stream, record)
                can_skip = self.launch.can_skip_routine_lines and not self.novelty
            if line[-1:] == b"\n":
                self._line += 1
        return fatal

    def _split(self, lines: list[bytes]) -> Iterator[bytes]:
        """Split the long lines of a large saved log, so that their routine parts can be skipped."""
        for line in lines:
            if len(line) > LONGEST_MESSAGE:
                self._bytes_in_long_lines += len(line)
                if self._bytes_in_long_lines > _PARSED_WHOLE and self.launch.serving:
                    yield from split_joined(line)
                    continue
            yield line

    def _without_prompt_tails(self, stream: str, lines: list[bytes]) -> Iterator[bytes]:
        """Drop the later pieces of a very long line if its first piece quotes a prompt."""
        for line in lines:
            is_last_piece = line[-1:] == b"\n"
            if stream not in self._streams_in_prompt:
                is_long = not is_last_piece and len(line) > LONGEST_MESSAGE
                if is_long and holds_prompt(line.decode(errors="replace")):
                    self._streams_in_prompt.add(stream)
                yield line
            elif is_last_piece:
                self._streams_in_prompt.remove(stream)
                yield b"\n"

    def _take(self, stream: str, record: Record) -> bool:
        self.position += 1
        self.saw_engine |= bool(record.process or record.level or record.begins_message)
        if record.process == SUPERVISOR:
            if not self._one_launch:
                self._take_event(record)
            return False
        if self.novelty:
            self.novelty.see(record.message)
        if not self._one_launch and self._begins_another_launch(record):
            self._next_launch()
        return self.launch.read(stream, record, self._line, self.position)

    def _take_event(self, record: Record) -> None:
        """Read a supervisor's event in a saved log. The engine itself does not log a hang."""
        launch, event = self.launch, record.source
        if event in FAULT_REASONS:
            launch.symptom, launch.symptom_line = Symptom(Reason(event), record.message), self._line
        elif event in {Reason.LAUNCHED, Reason.RELAUNCHED}:
            self._next_launch()
        elif event == Reason.READY:
            launch.mark_serving()
            launch.forget_before(self.position)
        elif event == Reason.DRILL_BEGUN:
            launch.drill = next((drill for drill in Drill if drill in record.message), None)
        elif event == Reason.DRILL_MISSED:
            launch.drill = None
        elif event == Reason.STOP_ASKED:
            launch.note_stop(self.position)

    def _begins_another_launch(self, record: Record) -> bool:
        launch = self.launch
        if not self._dialect.markers.new_launch.match(record.message):
            return launch.is_followed_by_another(record)
        early = {StartupPhase.LAUNCHING, StartupPhase.CONFIGURING}
        return launch.alarmed or launch.serving or launch.startup_phase not in early

    def _next_launch(self) -> None:
        diagnosis = diagnose(self.launch, None, self._secrets)
        if diagnosis.kind is not FaultKind.NONE:
            self.failures.append(diagnosis)
            self.failure_count += 1
        self.launch = LaunchLog(self._dialect, self._site_rules, self.launch.familiar)
