"""Steps the engines' machines within one event, and gathers the decisions that result."""

from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.core.group.blame import with_node_name
from vllm_supervisor.core.group.state import Group
from vllm_supervisor.core.machine import table
from vllm_supervisor.core.machine.events import (
    Effect,
    Event,
    Exit,
    Stalled,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.machine.table import Dropped
from vllm_supervisor.core.service import reloading, renewal, roles
from vllm_supervisor.core.service.events import (
    CheckRoom,
)
from vllm_supervisor.core.service.roles import has_old_setup
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import Reason, State
from vllm_supervisor.model.records import Transition

_WITHOUT_PROCESSES = {SubState.DOWN, SubState.STOPPED, SubState.FAILED}
_OF_THE_SERVICE = {Reason.RESET, Reason.PINNED, Reason.UNPINNED, Reason.REFUSALS_LIFTED}
_OF_THE_SERVICE |= {Reason.STOPPED, Reason.RELOAD_ASKED, Reason.RELOADED, Reason.RELOAD_CANCELLED}


class Decision(NamedTuple):
    service: ServiceState
    slot: int
    """The slot of the engine that the effect and the transition concern."""
    effect: Effect | CheckRoom | None = None
    transition: Transition | None = None


class Turn:
    def __init__(self, service: ServiceState, now: float) -> None:
        self.service = service
        self.now = now
        self.decisions: list[Decision] = []
        self._is_exit_new = False
        self.has_survivors_in: int | None = None

    def send(self, slot: int, event: Event, is_echo: bool = False) -> Dropped | None:
        """Step one engine's machine. An echo repeats what the other engine has recorded."""
        before = self.service
        engine = replace(before.engines[slot], role=roles.role_of(before, slot, event))
        result = table.step(engine, event, self.now)
        if isinstance(result, Dropped):
            return result
        engine, effect, transition = result
        if transition and isinstance(event, Stalled):
            transition = replace(transition, stalled_for=event.seconds)
        service = self._following(before.with_engine(slot, engine), slot, transition)
        if isinstance(effect, Exit):
            service, effect = replace(service, exit_code=effect.code), None
            self._is_exit_new = True
        self.service = service
        if transition and not self._is_silent(slot, transition, is_echo):
            transition = self._for_service(slot, transition, was_active=before.active_slot == slot)
        else:
            transition = None
        self.decisions.append(Decision(service, slot, effect, transition))
        return None

    def record(self, slot: int, reason: Reason, detail: str) -> None:
        engine = self.service.engines[slot]
        drill = self.service.engines[1 - slot].drill if self.service.has_standby else None
        made = Transition(self.now, engine.launch, State.SERVING, reason, detail, (), drill=drill)
        transition = self._for_service(slot, made)
        self.decisions.append(Decision(self.service, slot, None, transition))

    def record_link(self, reason: Reason, detail: str) -> None:
        """The last record of a supervisor that exits must stay the one that says why."""
        if self.service.exit_code is None:
            self.record(0, reason, detail)

    def set_group(self, group: Group) -> None:
        self.service = replace(self.service, group=group)

    def finish(self) -> list[Decision]:
        service = self.service
        is_over = all(engine.substate in _WITHOUT_PROCESSES for engine in service.engines)
        has_news = self._is_exit_new or bool(self.decisions) or service.group is not None
        effect = None
        if service.exit_code is not None and is_over and has_news and service.may_exit:
            effect = Exit(service.exit_code)
        return [*self.decisions, Decision(service, service.primary_slot, effect)]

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
            service = with_interrupted(service) if transition.symptom else service
        elif service.active is None and transition.reason is Reason.READY and is_wanted:
            service = replace(service, active_slot=slot, active_since=self.now)
        if transition.reason in {Reason.READY, Reason.STANDBY_READY}:
            service = replace(service, needs_sleeper=False)
        if transition.reason is Reason.RELOAD_FAILED:
            service = reloading.failed(service)
        return renewal.after(service, slot, transition) if service.has_standby else service

    def _is_silent(self, slot: int, transition: Transition, is_echo: bool) -> bool:
        """The last record must be that of the whole service: its stop, or why it gave up."""
        service = self.service
        if transition.reason is Reason.STOPPED:
            return any(engine.substate is not SubState.STOPPED for engine in service.engines)
        has_given_up = service.exit_code is not None and not service.is_stopping
        return is_echo or (has_given_up and slot != service.primary_slot)

    def _for_service(
        self, slot: int, transition: Transition, was_active: bool = False
    ) -> Transition:
        service = self.service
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
            diagnosis=transition.diagnosis and with_node_name(transition.diagnosis),
            is_of_standby=is_of_standby,
            is_recovering=service.is_recovering,
        )


def with_interrupted(service: ServiceState) -> ServiceState:
    """Assume that requests were in flight, until the proxy says how it is."""
    return replace(service, traffic=replace(service.traffic, has_interrupted=True))
