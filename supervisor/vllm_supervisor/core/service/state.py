"""The state of the service."""

from dataclasses import dataclass, field, replace

from vllm_supervisor.core.group.state import Group
from vllm_supervisor.core.machine.state import InstanceState, SubState
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service.events import TrafficSeen
from vllm_supervisor.core.setup import Setup
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.names import StandbyState, State
from vllm_supervisor.model.settings import Settings


@dataclass(frozen=True)
class Reload:
    old: Setup
    new: Setup
    has_swapped: bool
    """True if the idle engine was made the primary for it."""
    has_failed: bool = False
    """True from the failure of the new launch, or a cancellation, until the old one is launched."""


@dataclass(frozen=True)
class ServiceState:
    engines: tuple[InstanceState, ...]
    """One for each slot. Those with the primary's revision have its history."""
    primary_slot: int = 0
    active_slot: int | None = None
    active_since: float = 0.0
    traffic: TrafficSeen = field(default_factory=TrafficSeen)
    fault_may_return_for: float = 0.0
    """How long the active engine must serve before a recent fault counts as over."""
    renew_at: float = 0.0
    """The secondary is not launched before this time."""
    standby_failures: int = 0
    standby_problem: str | None = None
    """Why there is no standby, if there is a lasting reason."""
    is_restarting_both: bool = False
    """True from the operator's `restart` until the secondary's old launch is being ended."""
    needs_sleeper: bool = False
    """True if the primary's launch is to become the sleeping standby."""
    reload: Reload | None = None
    is_cordoned: bool = False
    paused_until: float | None = None
    exit_code: ExitCode | None = None
    """Once this is set, the supervisor exits as soon as no engine has processes."""
    group: Group | None = None
    may_exit: bool = True
    """The leader of a group may exit only once it has told the other nodes."""

    @property
    def settings(self) -> Settings:
        return self.primary.settings

    @property
    def history(self) -> History:
        return self.primary.history

    @property
    def setup(self) -> Setup:
        """The last good setup. That of a reload counts only once it has started."""
        return self.reload.old if self.reload else self.primary.setup

    @property
    def primary(self) -> InstanceState:
        return self.engines[self.primary_slot]

    @property
    def secondary_slot(self) -> int:
        return 1 - self.primary_slot

    @property
    def secondary(self) -> InstanceState:
        """Only a service with a standby has one."""
        return self.engines[self.secondary_slot]

    @property
    def has_standby(self) -> bool:
        return len(self.engines) > 1

    @property
    def active(self) -> InstanceState | None:
        return None if self.active_slot is None else self.engines[self.active_slot]

    @property
    def current_slot(self) -> int:
        """The slot of the engine that takes requests, or that is expected to take them next."""
        if self.active_slot is not None:
            return self.active_slot
        is_next = self.has_standby and (
            is_waking(self.secondary) or self.primary.substate is SubState.STOPPED
        )
        return self.secondary_slot if is_next else self.primary_slot

    @property
    def current(self) -> InstanceState:
        return self.engines[self.current_slot]

    @property
    def standby(self) -> InstanceState | None:
        return self.engines[1 - self.current_slot] if self.has_standby else None

    @property
    def state(self) -> State:
        if self.is_stopping:
            return State.STOPPING
        state = self.current.substate.state
        return State.STOPPING if state is State.SERVING and not self.active else state

    @property
    def is_stopping(self) -> bool:
        return any(engine.substate.is_stopping for engine in self.engines)

    @property
    def is_recovering(self) -> bool:
        """True while a failed engine is being diagnosed, or the primary is on its way back."""
        if any(engine.substate is SubState.DIAGNOSING for engine in self.engines):
            return True
        return self.primary.remedy is not None and self.primary.substate is not SubState.DOWN

    @property
    def standby_state(self) -> StandbyState:
        if (standby := self.standby) is None:
            return StandbyState.OFF
        if standby.substate is SubState.ASLEEP or can_take_over(standby):
            return StandbyState.READY
        is_starting = standby.substate.state is State.STARTING
        return StandbyState.STARTING if is_starting else StandbyState.NONE

    def with_engine(self, slot: int, engine: InstanceState) -> "ServiceState":
        """Replace one engine. What it has learned holds for both, but only if it is the primary."""
        engines = [engine if index == slot else old for index, old in enumerate(self.engines)]
        revision, history = engines[self.primary_slot].revision, engines[self.primary_slot].history
        if engine.revision == revision and not engine.next_launch_differs:
            history = replace(history, gap=engine.history.gap)  # Either engine may have seen it.
        shared = (replace(e, history=history) if e.revision == revision else e for e in engines)
        return replace(self, engines=tuple(replace(e, launches=engine.launches) for e in shared))


def can_take_over(engine: InstanceState) -> bool:
    return engine.is_serving and not (engine.is_stalled or engine.bad_output or engine.drill)


def is_waking(engine: InstanceState) -> bool:
    return engine.substate is SubState.STARTING and engine.ready_at is not None
