"""What happens to the lifecycle (events), and what it asks for in return (effects)."""

from dataclasses import dataclass

from vllm_supervisor.command.recognise import Command
from vllm_supervisor.vocabulary import Diagnosis, ExitCode, Symptom


@dataclass(frozen=True)
class Report:
    """News of one launch. It names its attempt, so that late news cannot hurt the next one."""

    attempt: int


@dataclass(frozen=True)
class Ready(Report):
    pass


@dataclass(frozen=True)
class Faulted(Report):
    symptom: Symptom


@dataclass(frozen=True)
class Diagnosed(Report):
    diagnosis: Diagnosis
    vllm_version: str | None = None


@dataclass(frozen=True)
class Cleared(Report):
    survivors: tuple[str, ...] = ()


@dataclass(frozen=True)
class BackoffOver(Report):
    pass


@dataclass(frozen=True)
class StopAsked:
    signal: str


Event = Ready | Faulted | Diagnosed | Cleared | BackoffOver | StopAsked


@dataclass(frozen=True)
class Launch:
    """Answered by Ready or Faulted."""

    command: Command
    changes: tuple[str, ...]


@dataclass(frozen=True)
class Diagnose:
    """Answered by Diagnosed."""

    symptom: Symptom


@dataclass(frozen=True)
class Clear:
    """End every process of the launch. Answered by Cleared."""

    gently: bool = False
    """Ask first, and give the engine time to comply."""
    leaving: bool = False
    """No launch follows, so a process that will not die is not worth a long wait."""


@dataclass(frozen=True)
class Wait:
    """Answered by BackoffOver."""

    seconds: float


@dataclass(frozen=True)
class Exit:
    code: ExitCode


Effect = Launch | Diagnose | Clear | Wait | Exit
