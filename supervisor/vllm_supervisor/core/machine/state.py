"""The state of one engine process and its restarts, and the result of one transition."""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.events import Effect
from vllm_supervisor.core.remedy.choose import Remedy
from vllm_supervisor.core.remedy.gap import stall_timeout
from vllm_supervisor.core.remedy.history import History, Rung, changes_of
from vllm_supervisor.core.remedy.plans import Failure, has_step_left
from vllm_supervisor.core.remedy.speed import Cost
from vllm_supervisor.core.setup import FIRST_REVISION, Setup
from vllm_supervisor.model.names import Drill, Reason, State
from vllm_supervisor.model.records import Diagnosis, PoisonRequest, Symptom
from vllm_supervisor.model.settings import Settings


class SubState(Enum):
    """The public states, split by what the machine waits for."""

    STARTING = auto()
    CHECKING_SPARE = auto()
    """A start from the spare has failed, and the diagnosis will show if the spare is to blame."""
    DISCARDING_SPARE = auto()
    """The failed spare is being killed, so that the same launch can be made again cold."""
    ASLEEP = auto()
    SERVING = auto()
    """The engine works. With a standby, that does not mean that it is the one with the requests."""
    DIAGNOSING = auto()
    OBSERVING = auto()
    """The engine has failed and is still alive, and the supervisor may not end it."""
    TERMINATING = auto()
    """The processes of a failed engine are being killed."""
    BACKOFF = auto()
    PAUSED = auto()
    """The engine is down, and stays down until the operator resumes."""
    DOWN = auto()
    """The engine has no processes, and its launch depends on the other engine or on other nodes."""
    RESTARTING = auto()
    """The engine is being stopped for a planned restart."""
    DRAINING = auto()
    KILLING = auto()
    STOPPED = auto()
    FAILED = auto()

    @property
    def state(self) -> State:
        return _PUBLIC_STATES[self]

    @property
    def is_stopping(self) -> bool:
        """True if the supervisor itself was asked to stop."""
        return self in {SubState.DRAINING, SubState.KILLING, SubState.STOPPED}


_PUBLIC_STATES = {
    SubState.STARTING: State.STARTING,
    SubState.CHECKING_SPARE: State.STARTING,
    SubState.DISCARDING_SPARE: State.STARTING,
    SubState.ASLEEP: State.STARTING,
    SubState.SERVING: State.SERVING,
    SubState.DIAGNOSING: State.STOPPING,
    SubState.OBSERVING: State.BACKOFF,
    SubState.TERMINATING: State.STOPPING,
    SubState.BACKOFF: State.BACKOFF,
    SubState.PAUSED: State.BACKOFF,
    SubState.DOWN: State.BACKOFF,
    SubState.RESTARTING: State.STOPPING,
    SubState.DRAINING: State.STOPPING,
    SubState.KILLING: State.STOPPING,
    SubState.STOPPED: State.STOPPING,
    SubState.FAILED: State.FAILED,
}


_ENDS_OF_A_GROUP = {Reason.NODE_MISSING, Reason.LEADER_GAVE_UP}


class Role(NamedTuple):
    """What the service wants of this engine. The defaults describe one that is alone."""

    is_secondary: bool = False
    may_launch: bool = True
    may_give_up: bool = True
    sleeps: bool = False
    """True if its next launch is to be put to sleep."""
    waits_for_nodes: bool = False
    """True in a group, where every launch needs an order."""
    setup: Setup | None = None
    """The setup of its next launch, if that is another than it has."""
    is_reloading: bool = False
    """True if a failed start leads back to the last good setup, and not to a remedy."""


@dataclass(frozen=True)
class InstanceState:
    settings: Settings
    command: Command
    """The operator's own command. The command of each launch is derived from it."""
    history: History = field(default_factory=History)
    revision: int = FIRST_REVISION
    """These four fields are the engine's `setup`."""
    model: str = ""
    """Two launches have the same text here only if one may continue an answer of the other."""
    substate: SubState = SubState.STARTING
    launch: int = 1
    """The number of the current launch. It is 0 before the first."""
    launches: int = 1
    """The highest number that a launch of either engine has had."""
    role: Role = field(default_factory=Role)
    running: tuple[Rung, ...] = ()
    """The rungs of the current launch. The rungs in the history are for the next launch."""
    launched_at: float = 0.0
    ready_at: float | None = None
    counted_until: float = 0.0
    """The time served up to this moment has been added to the history's `stable_for`."""
    failed_at: float = 0.0
    backoffs: int = 0
    """The number of backoffs with the current flags, in this run of failures."""
    paused: bool = False
    is_stalled: bool = False
    gap_aged_at: float = 0.0
    bad_output: bool = False
    """True from a bad answer until a good one, even if that comes from a later launch."""
    history_at_fault: History = field(default_factory=History)
    """The history to return to if a failed engine recovers by itself."""
    drill: Drill | None = None
    """The drill, from its injection until the engine serves again or has a real fault."""
    rungs_by_launch: tuple[tuple[int, Rung], ...] = ()
    """The latest rungs, each with the launch whose failure it answered."""
    remedy: Remedy | None = None
    """The remedy that is being applied. It is cleared when the engine serves."""
    spare_symptom: Symptom | None = None
    spare_failure: str | None = None
    """These two describe a failed start from the spare, until the machine has dealt with it."""
    cold_retry: str | None = None
    """In a group, how the launch that is to be made again has failed from a spare."""

    @property
    def setup(self) -> Setup:
        return Setup(self.settings, self.command, self.history, self.revision)

    def with_setup(self, setup: Setup) -> "InstanceState":
        """Call this between two launches. All that was learned of the old setup stays with it."""
        adopted = replace(self, **vars(setup), history_at_fault=setup.history)
        return replace(adopted, running=(), rungs_by_launch=(), backoffs=0, bad_output=False)

    @property
    def is_serving(self) -> bool:
        return self.substate is SubState.SERVING

    @property
    def fault(self) -> Diagnosis | None:
        """The fault that the engine is recovering from."""
        return self.remedy.fault if self.remedy else None

    @property
    def steps(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(change.step for change in changes_of(self.running)))

    @property
    def is_passive(self) -> bool:
        """True if the supervisor may only report a fault."""
        return self.paused or self.settings.observe_only

    @property
    def stays(self) -> bool:
        """True if the supervisor keeps running after it gives up. Other nodes need it to exit."""
        must_exit = self.settings.observe_only or self.command.needs_orchestrator(self.settings)
        must_exit |= self.remedy is not None and self.remedy.reason in _ENDS_OF_A_GROUP
        return self.settings.on_give_up == "stay" and not must_exit

    @property
    def has_given_up(self) -> bool:
        """True if recovery failed. False if we exit so that an orchestrator can restart us."""
        if self.substate is not SubState.FAILED:
            return False
        reason = self.remedy.reason if self.remedy else None
        no_budget = reason is Reason.OUT_OF_RESTARTS and self.settings.max_restarts == 0
        return not (no_budget or reason in {Reason.MULTI_NODE, Reason.OBSERVED, *_ENDS_OF_A_GROUP})

    @property
    def next_launch_differs(self) -> bool:
        return changes_of(self.running) != changes_of(self.history.rungs)

    @property
    def changes(self) -> tuple[str, ...]:
        """The flags and variables in which the current launch differs from the command."""
        return self.command_with(self.running).changes_from(self.command)

    @property
    def cost(self) -> Cost | None:
        """What the steps of the current launch cost. It is None without steps or traffic."""
        return self.history.speeds.cost_of(changes_of(self.running))

    @property
    def longest_gap(self) -> float:
        return self.history.gap.seconds_with(changes_of(self.running))

    @property
    def stall_timeout(self) -> float | None:
        """The time without progress after which the engine counts as stalled, if it ever does."""
        return stall_timeout(self.settings, self.longest_gap)

    def is_safest_for(self, fault: Diagnosis) -> bool:
        """True if the current launch has every allowed step that could cure this fault."""
        failure = Failure(fault, self.command, self.settings, self.history)
        return not (self.next_launch_differs or has_step_left(failure))

    def command_with(self, rungs: tuple[Rung, ...]) -> Command:
        return self.command.with_changes(changes_of(rungs), self.settings.rules)


class Update(NamedTuple):
    """What a handler returns: the next state, an effect, and what to record."""

    instance: InstanceState
    effect: Effect | None = None
    reason: Reason | None = None
    """Without a reason, the update leaves no record."""
    detail: str = ""
    symptom: Symptom | None = None
    diagnosis: Diagnosis | None = None
    poison_request: PoisonRequest | None = None
