"""Follows the log of one launch, and keeps what may explain its failure."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from vllm_supervisor.diagnosis.lines import LineSplitter, Record, parse_line
from vllm_supervisor.diagnosis.novelty import Novelty
from vllm_supervisor.diagnosis.rules import STARTUP_MARKER, VERSION, Role, role_of
from vllm_supervisor.text import redact
from vllm_supervisor.vocabulary import Diagnosis, Kind, Phase, Reason, StartupPhase, Symptom

LONGEST_CAUSE = 500
_CLUES_PER_ROLE = 64
_STARTUP_ORDER = list(StartupPhase)
_STANDSTILLS = {Reason.HUNG, Reason.STARTUP_STALLED, Reason.STARTUP_TIMEOUT}

_EXPLANATIONS = {
    Kind.DEVICE_FAULT: (
        "A kernel faulted on the device, which no process can recover from. The usual cause is a "
        "bug that shows only with CUDA graphs, async scheduling or speculative decoding.",
        ("If it recurs with --enforce-eager, try another attention backend or vLLM build.",),
    ),
    Kind.ENGINE_HANG: (
        "The engine's processes were alive, but made no progress.",
        ("If it was only slow, raise hang-timeout, startup-timeout or startup-stall-timeout.",),
    ),
    Kind.ENGINE_CRASH: (
        "The engine ended, and its log shows no device fault.",
        ("Read the engine's log at the root cause, or the kernel's log if there is none.",),
    ),
}


class Clue(NamedTuple):
    position: int
    line: int
    record: Record


class LogReader:
    def __init__(self, secrets: Collection[str] = ()) -> None:
        self.startup_phase = StartupPhase.LAUNCHING
        self.version: str | None = None
        self.novelty = Novelty()
        self.position = 0
        """Grows with each record; a bookmark for `forget_before`."""
        self._secrets = secrets
        self._serving = False
        self._line = 1
        self._splitters: defaultdict[str, LineSplitter] = defaultdict(LineSplitter)
        self._clues: dict[Role, list[Clue]] = {role: [] for role in Role}

    @property
    def alarmed(self) -> bool:
        """Whether the log has shown something fatal that the engine has not outlived."""
        return any(clues for role, clues in self._clues.items() if role is not Role.EXCEPTION)

    @property
    def start_failed(self) -> bool:
        return not self._serving and bool(self._clues[Role.START_FAILED])

    def feed(self, stream: str, chunk: bytes) -> bool:
        """Read on, and say whether the chunk held a fatal-looking line."""
        return self._read(self._splitters[stream].feed(chunk))

    def mark_serving(self) -> None:
        self._serving = True

    def forget_before(self, position: int) -> None:
        """The engine has worked since this point, so nothing before it was fatal."""
        for clues in self._clues.values():
            clues[:] = [clue for clue in clues if clue.position > position]

    def diagnose(self, symptom: Symptom) -> Diagnosis:
        for splitter in self._splitters.values():
            self._read(splitter.flush())
        kind, clue = self._cause(symptom)
        cause = redact(clue.record.message.strip() if clue else symptom.detail, self._secrets)
        phase = Phase.SERVING if self._serving else Phase.STARTUP
        line = clue.line if clue else None
        return Diagnosis(kind, phase, cause[:LONGEST_CAUSE], line, *_EXPLANATIONS[kind])

    def _cause(self, symptom: Symptom) -> tuple[Kind, Clue | None]:
        if faults := self._clues[Role.DEVICE_FAULT]:
            return Kind.DEVICE_FAULT, faults[0]
        # A worker's exception is the cause. The API server's may belong to a single request.
        exceptions = self._clues[Role.EXCEPTION]
        in_engine = [c for c in exceptions if c.record.process.startswith(("Worker", "Engine"))]
        if fatal := in_engine + self._clues[Role.DEATH]:
            return Kind.ENGINE_CRASH, min(fatal)
        if symptom.reason in _STANDSTILLS:
            return Kind.ENGINE_HANG, None
        return Kind.ENGINE_CRASH, exceptions[-1] if exceptions and not self._serving else None

    def _read(self, lines: list[tuple[bytes, bool]]) -> bool:
        fatal = False
        for line, ended in lines:
            for record in parse_line(line):
                self.position += 1
                if not self._serving:
                    self._follow_start(record.message)
                if role := role_of(record):
                    self._keep(role, Clue(self.position, self._line, record))
                    fatal |= role is not Role.EXCEPTION
            self._line += ended
        return fatal

    def _keep(self, role: Role, clue: Clue) -> None:
        clues = self._clues[role]
        clues.append(clue)
        if len(clues) > _CLUES_PER_ROLE:
            del clues[_CLUES_PER_ROLE // 2]  # The first and the last ones explain the most.

    def _follow_start(self, message: str) -> None:
        self.novelty.see(message)
        if version := VERSION.match(message):
            self.version = version[1]
        if (marker := STARTUP_MARKER.match(message)) and marker.lastgroup:
            phase = StartupPhase[marker.lastgroup]
            if _STARTUP_ORDER.index(phase) > _STARTUP_ORDER.index(self.startup_phase):
                self.startup_phase = phase
