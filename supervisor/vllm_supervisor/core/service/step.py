"""Takes one event for the service, and returns all that follows from it.

The event goes to the state machine of the engine that it concerns. Then the rules in `_Turn` run
until none applies, and each may give an engine an order. These always hold:

- Two engines never start at the same time.
- A sleeping standby is woken only when the other engine's processes are gone.
- The supervisor does not give up while an engine serves, and it exits only when both are gone.
"""

import math
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine import commands, table
from vllm_supervisor.core.machine.events import (
    DrillAsked,
    Effect,
    EndOrdered,
    Event,
    Exit,
    LaunchEvent,
    LaunchOrdered,
    PauseAsked,
    PinAsked,
    ReloadOrdered,
    ResetAsked,
    RestartAsked,
    ResumeAsked,
    Stalled,
    StopAsked,
    Terminated,
    UnpinAsked,
    WakeOrdered,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.service import reloading, renewal, roles
from vllm_supervisor.core.service.events import (
    CancelReloadAsked,
    CheckRoom,
    CordonAsked,
    PauseOver,
    ReloadAsked,
    RoomChecked,
    ServiceEvent,
    TrafficSeen,
)
from vllm_supervisor.core.service.roles import has_old_setup
from vllm_supervisor.core.service.state import ServiceState, can_take_over, is_waking
from vllm_supervisor.model.names import Reason, State
from vllm_supervisor.model.records import Transition
from vllm_supervisor.model.settings import Settings

_RESTART_ASKED = "the operator has asked for a restart"
_NOT_IN_A_RELOAD = (RestartAsked, DrillAsked, ResetAsked, PinAsked, UnpinAsked)
_WITHOUT_PROCESSES = {SubState.DOWN, SubState.STOPPED, SubState.FAILED}


class Decision(NamedTuple):
    service: ServiceState
    slot: int
    """The slot of the engine that the effect and the transition concern."""
    effect: Effect | CheckRoom | None = None
    transition: Transition | None = None


def begin(settings: Settings, command: Command, history: History, now: float) -> Decision:
    first, effect, transition = table.begin(settings, command, history, now)
    second = replace(first, substate=SubState.DOWN, launch=0)
    engines = (first,) if settings.standby == "off" else (first, second)
    return Decision(ServiceState(engines, needs_sleeper=first.role.sleeps), 0, effect, transition)


def step(service: ServiceState, event: ServiceEvent, now: float) -> list[Decision] | Dropped:
    """The last decision has the next state."""
    turn = _Turn(service, now)
    if dropped := turn.take(event):
        return dropped
    while turn.follow_a_rule():
        pass
    return turn.finish()


class _Turn:
    def __init__(self, service: ServiceState, now: float) -> None:
        self._service = service
        self._now = now
        self._decisions: list[Decision] = []
        self._is_exit_new = False
        self._has_survivors_in: int | None = None

    def take(self, event: ServiceEvent) -> Dropped | None:
        service = self._service
        if service.reload and isinstance(event, _NOT_IN_A_RELOAD):
            return Dropped(Drop.REJECTED, reloading.IN_PROGRESS)
        match event:
            case TrafficSeen():
                self._service = renewal.with_traffic(service, event, self._now)
                return None
            case RoomChecked(shortage):
                return self._renew(shortage)
            case LaunchEvent(launch):
                return self._take_news(event, launch)
            case ReloadAsked():
                return self._begin_reload(event)
            case CancelReloadAsked():
                return self._cancel_reload()
            case CordonAsked(is_cordoned):
                return self._cordon(is_cordoned)
            case PauseOver(deadline):
                is_due = deadline == service.paused_until and not service.is_stopping
                return self.take(ResumeAsked()) if is_due else Dropped(Drop.IGNORED)
            case PauseAsked() | ResumeAsked():
                seconds = event.seconds if isinstance(event, PauseAsked) else None
                self._service = replace(service, paused_until=seconds and self._now + seconds)
                return self._tell_each(event)
            case StopAsked():
                return self._tell_each(event)
            case RestartAsked() | DrillAsked() if service.has_standby:
                return self._disturb(event)
        return self._send(service.primary_slot, event)

    def follow_a_rule(self) -> bool:
        """Follow the first rule that applies, and return False if none does."""
        if self._service.is_stopping:
            return False
        if self._end_reload():
            return True
        return self._service.has_standby and self._follow_a_rule_for_two()

    def _follow_a_rule_for_two(self) -> bool:
        return self._move_requests() or self._swap() or self._end_secondary() or self._bring_up()

    def finish(self) -> list[Decision]:
        service = self._service
        is_over = all(engine.substate in _WITHOUT_PROCESSES for engine in service.engines)
        has_news = self._is_exit_new or bool(self._decisions)
        effect = None
        if service.exit_code is not None and is_over and has_news:
            effect = Exit(service.exit_code)
        return [*self._decisions, Decision(service, service.primary_slot, effect)]

    def _take_news(self, event: Event, launch: int) -> Dropped | None:
        launches = [engine.launch for engine in self._service.engines]
        if launch not in launches:
            is_old = launch <= self._service.primary.launches
            return Dropped(Drop.LATE) if is_old else self._send(self._service.primary_slot, event)
        if isinstance(event, Terminated) and event.survivors:
            self._service = renewal.never(self._service)
            self._has_survivors_in = launches.index(launch)
        return self._send(launches.index(launch), event)

    def _cordon(self, is_cordoned: bool) -> Dropped | None:
        self._service = service = replace(self._service, is_cordoned=is_cordoned)
        if is_cordoned:
            detail = "cordoned: load balancers are told to send no requests, until `uncordon`"
            self._record(service.current_slot, Reason.CORDONED, detail)
        else:
            self._record(service.current_slot, Reason.UNCORDONED, "no longer cordoned")
        return None

    def _begin_reload(self, event: ReloadAsked) -> Dropped | None:
        service = self._service
        if why := reloading.rejection_reason(service):
            return Dropped(Drop.REJECTED, why)
        if reloading.must_wait(service):
            return Dropped(Drop.REJECTED, "a fault is being diagnosed; ask again in a moment")
        if not reloading.needs_launch(service, event):
            self._service = reloading.with_settings(service, event.setup)
            detail = "reloaded the settings; nothing has changed for the engine, so it runs on"
            self._record(service.current_slot, Reason.SETTINGS_RELOADED, detail)
            return None
        if service.has_standby and roles.should_swap(service, is_urgent=True):
            service = roles.swapped(service, self._now)
        self._service = service = reloading.begun(service, event)
        order = ReloadOrdered(Reason.RELOAD_ASKED, reloading.describe_beginning(service))
        if service.settings.standby == "asleep" and service.secondary.substate is not SubState.DOWN:
            self._send(service.secondary_slot, order, is_echo=True)
        return self._send(service.primary_slot, order)

    def _cancel_reload(self) -> Dropped | None:
        service = self._service
        if service.reload is None or service.reload.has_failed or service.is_stopping:
            return Dropped(Drop.REJECTED, "no reload is in progress")
        if service.primary.substate is SubState.DIAGNOSING:
            return Dropped(Drop.REJECTED, "the new launch has failed already")
        self._service = reloading.failed(service)
        detail = "the reload is cancelled, so the last good arguments and settings stay"
        return self._send(service.primary_slot, ReloadOrdered(Reason.RELOAD_CANCELLED, detail))

    def _end_reload(self) -> bool:
        service, slot = self._service, self._service.primary_slot
        if service.reload is None:
            return False
        if reloading.has_started(service):
            self._service = reloading.succeeded(service)
            self._record(slot, Reason.RELOADED, "reloaded: the new launch has started")
        elif reloading.is_rolled_back(service):
            self._service = replace(service, reload=None)
        elif self._has_survivors_in == slot:
            self._service = reloading.abandoned(service)
            detail = "the reload has failed, because processes of an engine cannot be ended"
            self._record(slot, Reason.RELOAD_FAILED, detail)
        else:
            return False
        return True

    def _tell_each(self, event: StopAsked | PauseAsked | ResumeAsked) -> Dropped | None:
        if not self._service.has_standby:
            return self._send(0, event)
        first, other = self._service.current_slot, 1 - self._service.current_slot
        dropped = self._send(first, event)
        if dropped and not isinstance(event, StopAsked):
            return dropped
        return self._send(other, event, is_echo=True) and dropped

    def _disturb(self, event: RestartAsked | DrillAsked) -> Dropped | None:
        """A restart or a drill is meant for the engine that takes requests."""
        if roles.should_swap(self._service, is_urgent=True):
            self._service = roles.swapped(self._service, self._now)
        service = self._service
        if why := commands.rejection_reason(service.current, event):
            return Dropped(Drop.REJECTED, why)
        if isinstance(event, DrillAsked) and service.current_slot != service.primary_slot:
            return Dropped(Drop.REJECTED, "a drill must wait until the failed engine is back")
        if dropped := self._send(service.primary_slot, event):
            return dropped
        if isinstance(event, RestartAsked):
            self._plan_restart(is_outage=service.active is None)
        return None

    def _plan_restart(self, is_outage: bool) -> None:
        service = self._service = renewal.without_waits(self._service)
        if service.settings.standby == "awake":
            self._service = replace(service, is_restarting_both=service.secondary.is_serving)
        elif not is_outage:  # A full device has room for a new standby only now.
            self._service = replace(service, needs_sleeper=True)
            if service.secondary.substate is SubState.ASLEEP:
                self._send(service.secondary_slot, EndOrdered(_RESTART_ASKED))

    def _move_requests(self) -> bool:
        service, active = self._service, self._service.active
        slots = (service.primary_slot, service.secondary_slot)
        others = (s for s in slots if not (s == service.active_slot or has_old_setup(service, s)))
        usable = (s for s in others if can_take_over(service.engines[s]))
        if (slot := next(usable, None)) is None:
            is_last_resort = active is None and service.primary.is_serving
            return is_last_resort and self._activate(service.primary_slot)
        if active is None or active.is_stalled:
            return self._activate(slot)
        if slot == service.primary_slot and roles.is_outdated(service):
            detail = "new requests go to the restarted engine"
            return self._activate(slot, Reason.SWITCHED_BACK, detail)
        return False

    def _activate(
        self,
        slot: int,
        reason: Reason = Reason.FAILED_OVER,
        detail: str = "the standby takes the requests",
    ) -> bool:
        service = replace(self._service, active_slot=slot, active_since=self._now)
        if service.engines[1 - slot].is_stalled:
            service = _with_interrupted(service)
        self._service = service
        self._record(slot, reason, detail)
        return True

    def _swap(self) -> bool:
        is_free = self._service.secondary.substate is SubState.DOWN or self._service.active
        if not (is_free and roles.should_swap(self._service)):
            return False
        self._service = roles.swapped(self._service, self._now)
        return True

    def _end_secondary(self) -> bool:
        service, secondary = self._service, self._service.secondary
        is_asleep = secondary.substate is SubState.ASLEEP
        is_starting = secondary.substate.state is State.STARTING and not is_asleep
        is_idle = secondary.is_serving and service.active_slot != service.secondary_slot
        if service.exit_code is not None and (is_starting or is_asleep or is_idle):
            why = "the supervisor is giving up"
        elif is_starting and not (service.primary.is_serving or is_waking(secondary)):
            why = "the other engine must start, and two cannot start at once"
        elif is_idle and has_old_setup(service, service.secondary_slot):
            why = "the other engine has been reloaded"
        elif is_idle and service.is_restarting_both and service.active:
            why = _RESTART_ASKED
        elif is_idle and service.primary.substate is SubState.DOWN and not service.active:
            why = "it cannot take over, and the other engine needs its memory"
        elif is_idle and roles.is_outdated(service) and self._may_replace_secondary():
            why = "the other engine has newer steps"
        else:
            return False
        self._service = replace(service, is_restarting_both=False)
        return not self._send(service.secondary_slot, EndOrdered(why))

    def _may_replace_secondary(self) -> bool:
        service = self._service
        has_requests = service.secondary_slot in service.traffic.busy_slots
        return renewal.is_fault_over(service, self._now) and not has_requests

    def _bring_up(self) -> bool:
        service = self._service
        if service.primary.substate is SubState.DOWN:
            if roles.may_primary_launch(service):
                return not self._send(service.primary_slot, LaunchOrdered())
            if service.secondary.substate is SubState.ASLEEP:
                return not self._send(service.secondary_slot, WakeOrdered())
        if not renewal.is_due(service, self._now):
            return False
        self._service = replace(service, renew_at=self._now + renewal.LOOK_FOR_ROOM_EVERY)
        self._decisions.append(Decision(self._service, service.secondary_slot, CheckRoom()))
        return True

    def _renew(self, shortage: str | None) -> Dropped | None:
        service = self._service
        is_wanted = service.secondary.substate is SubState.DOWN and not service.is_stopping
        if service.renew_at == math.inf:
            return None
        if not (is_wanted and renewal.is_fault_over(service, self._now)):
            self._service = replace(service, renew_at=min(service.renew_at, self._now))
        elif shortage is None:
            self._service = replace(service, renew_at=self._now)
            self._send(service.secondary_slot, LaunchOrdered())
        elif shortage != service.standby_problem:
            self._service = replace(service, standby_problem=shortage)
            detail = f"cannot be launched: {shortage}"
            self._record(service.secondary_slot, Reason.STANDBY_MISSING, detail)
        return None

    def _send(self, slot: int, event: Event, is_echo: bool = False) -> Dropped | None:
        """Step one engine's machine. An echo repeats what the other engine has recorded."""
        before = self._service
        engine = replace(before.engines[slot], role=roles.role_of(before, slot, event))
        result = table.step(engine, event, self._now)
        if isinstance(result, Dropped):
            return result
        engine, effect, transition = result
        if transition and isinstance(event, Stalled):
            transition = replace(transition, stalled_for=event.seconds)
        service = self._following(before.with_engine(slot, engine), slot, transition)
        if isinstance(effect, Exit):
            service, effect = replace(service, exit_code=effect.code), None
            self._is_exit_new = True
        self._service = service
        if transition and not self._is_silent(slot, transition, is_echo):
            transition = self._for_service(slot, transition, was_active=before.active_slot == slot)
        else:
            transition = None
        self._decisions.append(Decision(service, slot, effect, transition))
        return None

    def _following(
        self, service: ServiceState, slot: int, transition: Transition | None
    ) -> ServiceState:
        """Return the service as it is once the engine in this slot has made this transition."""
        if transition is None:
            return service
        engine = service.engines[slot]
        is_wanted = slot == service.primary_slot or not has_old_setup(service, slot)
        if slot == service.active_slot and not engine.is_serving:
            service = replace(service, active_slot=None)
            service = _with_interrupted(service) if transition.symptom else service
        elif service.active is None and transition.reason is Reason.READY and is_wanted:
            service = replace(service, active_slot=slot, active_since=self._now)
        if transition.reason in {Reason.READY, Reason.STANDBY_READY}:
            service = replace(service, needs_sleeper=False)
        if transition.reason is Reason.RELOAD_FAILED:
            service = reloading.failed(service)
        return renewal.after(service, slot, transition) if service.has_standby else service

    def _is_silent(self, slot: int, transition: Transition, is_echo: bool) -> bool:
        """The last record must be that of the whole service: its stop, or why it gave up."""
        service = self._service
        if transition.reason is Reason.STOPPED:
            return any(engine.substate is not SubState.STOPPED for engine in service.engines)
        has_given_up = service.exit_code is not None and not service.is_stopping
        return is_echo or (has_given_up and slot != service.primary_slot)

    def _record(self, slot: int, reason: Reason, detail: str) -> None:
        engine = self._service.engines[slot]
        drill = self._service.engines[1 - slot].drill if self._service.has_standby else None
        made = Transition(self._now, engine.launch, State.SERVING, reason, detail, (), drill=drill)
        transition = self._for_service(slot, made)
        self._decisions.append(Decision(self._service, slot, None, transition))

    def _for_service(
        self, slot: int, transition: Transition, was_active: bool = False
    ) -> Transition:
        service = self._service
        is_own = transition.reason in _OF_THE_SERVICE or was_active
        is_of_standby = slot != service.current_slot and not is_own
        is_ready = is_of_standby and transition.reason is Reason.READY
        engine = "new engine" if service.reload and slot == service.primary_slot else "standby"
        has_prefix = is_of_standby and transition.reason is not Reason.RELOAD_FAILED
        return replace(
            transition,
            state=service.state,
            reason=Reason.STANDBY_READY if is_ready else transition.reason,
            detail=f"{engine}: {transition.detail}" if has_prefix else transition.detail,
            steps=service.current.steps,
            is_of_standby=is_of_standby,
            is_recovering=service.is_recovering,
        )


_OF_THE_SERVICE = {Reason.RESET, Reason.PINNED, Reason.UNPINNED, Reason.REFUSALS_LIFTED}
_OF_THE_SERVICE |= {Reason.STOPPED, Reason.RELOAD_ASKED, Reason.RELOADED, Reason.RELOAD_CANCELLED}


def _with_interrupted(service: ServiceState) -> ServiceState:
    """Assume that requests were in flight, until the proxy says how it is."""
    return replace(service, traffic=replace(service.traffic, has_interrupted=True))
