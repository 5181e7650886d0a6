"""The events that the state machine takes, and the effects that it asks for in return."""

from dataclasses import dataclass
from enum import Enum, auto

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.remedy.choose import Remedy
from vllm_supervisor.core.remedy.history import Rung
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.group import Relevance
from vllm_supervisor.model.names import Drill, Reason, StartupPhase
from vllm_supervisor.model.records import Diagnosis, Generation, PoisonRequest, Symptom


@dataclass(frozen=True)
class LaunchEvent:
    """An event of one launch. It names that launch, so that it cannot affect the next one."""

    launch: int


class Observation(LaunchEvent):
    """Something that a watcher saw. It can arrive at any time."""


class Answer(LaunchEvent):
    """The end of an effect. It arrives only while the machine waits for it."""


class StartMode(Enum):
    COLD = auto()
    FROM_SPARE = auto()
    COLD_AGAIN = auto()
    """The same launch had failed from the spare."""


@dataclass(frozen=True)
class Ready(Observation):
    version: str | None = None
    start: StartMode = StartMode.COLD
    model: str = ""


@dataclass(frozen=True)
class FellAsleep(Observation):
    """The engine has passed a probe, and has then been put to sleep."""

    version: str | None = None
    start: StartMode = StartMode.COLD


@dataclass(frozen=True)
class Stalled(Observation):
    """The engine has made no progress for longer than is normal. That does not prove a hang."""

    seconds: float


@dataclass(frozen=True)
class Progressed(Observation):
    """The engine works again, after this many seconds without progress."""

    gap: float


@dataclass(frozen=True)
class Faulted(Observation):
    symptom: Symptom
    from_spare: bool = False


@dataclass(frozen=True)
class OutputChecked(Observation):
    problem: str | None
    """What is wrong with the engine's answers, if anything is."""


class CureConfirmed(Observation):
    """The requests that crashed earlier launches repeatedly have completed on this one."""


@dataclass(frozen=True)
class SpeedMeasured(Observation):
    generation: Generation


class DrillMissed(Observation):
    """The fault that a drill injected was not detected in time."""


@dataclass(frozen=True)
class Diagnosed(Answer):
    diagnosis: Diagnosis
    version: str | None = None
    reached: StartupPhase = StartupPhase.STARTING_SERVER
    has_exited: bool = False
    suspect: PoisonRequest | None = None
    """The request that ran alone when the engine failed, if one did."""
    relevance: Relevance = Relevance.CAUSE


@dataclass(frozen=True)
class Terminated(Answer):
    survivors: tuple[str, ...] = ()
    """The processes that outlived SIGKILL."""


class BackoffOver(Answer):
    pass


@dataclass(frozen=True)
class Tick:
    in_retry_window: bool = False


@dataclass(frozen=True)
class StopAsked:
    signal: str
    is_command: bool = False


@dataclass(frozen=True)
class AdminCommand:
    """A command from the operator, who is told whether it was carried out."""


class RestartAsked(AdminCommand):
    pass


@dataclass(frozen=True)
class PauseAsked(AdminCommand):
    seconds: float | None = None
    """The pause ends by itself after this time."""


class ResumeAsked(AdminCommand):
    pass


class ResetAsked(AdminCommand):
    pass


class LiftRefusalsAsked(AdminCommand):
    pass


@dataclass(frozen=True)
class PinAsked(AdminCommand):
    step: str


@dataclass(frozen=True)
class UnpinAsked(AdminCommand):
    step: str


@dataclass(frozen=True)
class DrillAsked(AdminCommand):
    drill: Drill


@dataclass(frozen=True)
class Order:
    """What `core.service` asks of one engine, for the sake of the other, a reload or a group."""


class LaunchOrdered(Order):
    pass


class WakeOrdered(Order):
    pass


@dataclass(frozen=True)
class EndOrdered(Order):
    why: str


@dataclass(frozen=True)
class RelaunchOrdered(Order):
    """End the launch, if there is one. The engine's role names the setup of the next."""

    reason: Reason
    detail: str


@dataclass(frozen=True)
class JoinOrdered(Order):
    """Make a follower's part of the launch that has this number in the group."""

    number: int
    rungs: tuple[Rung, ...]
    version: str | None = None
    may_use_spare: bool = False
    spare_failure: str | None = None


class ObserveOrdered(Order):
    """A follower has its diagnosis, and leaves the remedy to the leader."""


@dataclass(frozen=True)
class CleanUpOrdered(Order):
    """Kill a follower's part of the launch."""

    detail: str
    fault: Diagnosis | None = None


@dataclass(frozen=True)
class GiveUpOrdered(Order):
    remedy: Remedy
    is_new_fault: bool = True


Event = LaunchEvent | AdminCommand | Order | Tick | StopAsked


@dataclass(frozen=True)
class Launch:
    """Start the engine and watch it. Ready and Faulted report what happens."""

    command: Command
    may_use_spare: bool = False
    spare_failure: str | None = None
    """How the same launch has just failed from the spare, if it has."""
    sleeps: bool = False
    """Put the engine to sleep once it works. FellAsleep then takes the place of Ready."""


@dataclass(frozen=True)
class Diagnose:
    """Find the cause of a fault. The answer is Diagnosed."""

    symptom: Symptom


@dataclass(frozen=True)
class Observe:
    """Leave a failed engine alive. Ready reports that it recovered, and Faulted that it exited."""


@dataclass(frozen=True)
class Terminate:
    """End every process of the launch. The answer is Terminated."""

    drain: bool = False
    """First let the requests in flight finish."""
    graceful: bool = False
    """Ask the engine to stop, and give it time to comply, before killing it."""
    is_final: bool = False
    """No launch follows, so a process that does not die is not worth a long wait."""


@dataclass(frozen=True)
class Wait:
    """Let time pass. The answer is BackoffOver."""

    seconds: float


@dataclass(frozen=True)
class Inject:
    """Break the engine for a drill. The effect that is in progress goes on."""

    drill: Drill


@dataclass(frozen=True)
class Wake:
    """Wake the engine. Its Launch goes on, and reports Ready or Faulted."""


@dataclass(frozen=True)
class Exit:
    code: ExitCode


Task = Launch | Diagnose | Observe | Terminate | Wait
"""An effect that takes time. Each one cancels the one before it."""
Effect = Task | Inject | Wake | Exit
