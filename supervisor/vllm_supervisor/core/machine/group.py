"""The transitions that an engine makes only in a group. `core.service` orders them."""

from dataclasses import replace

from vllm_supervisor.core.machine import recovery
from vllm_supervisor.core.machine.events import (
    CleanUpOrdered,
    GiveUpOrdered,
    JoinOrdered,
    Observe,
    ObserveOrdered,
    Terminate,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState, Update
from vllm_supervisor.model.names import Reason


def join(instance: InstanceState, event: JoinOrdered, now: float) -> Update:
    instance = replace(
        instance,
        command=instance.command.at_version(event.version),
        history=replace(instance.history, rungs=event.rungs),
        launch=instance.launches + 1,
        launches=instance.launches + 1,
        cold_retry=event.spare_failure,
    )
    reason = Reason.RELAUNCHED if event.may_use_spare else Reason.LAUNCHED
    return recovery.launch(instance, reason, f"joining launch {event.number} of the group", now)


def observe(instance: InstanceState, event: ObserveOrdered, now: float) -> Update:
    instance = replace(instance, substate=SubState.OBSERVING, history_at_fault=instance.history)
    return Update(instance, Observe())


def clean_up(instance: InstanceState, event: CleanUpOrdered, now: float) -> Update:
    """The first node has ended its part or has failed, so a gentle stop would save nothing."""
    instance = replace(instance, substate=SubState.RESTARTING)
    return Update(instance, Terminate(), Reason.LAUNCH_ENDED, event.detail, diagnosis=event.fault)


def give_up(instance: InstanceState, event: GiveUpOrdered, now: float) -> Update:
    remedy = event.remedy
    update = recovery.terminate(replace(instance, remedy=remedy, paused=False))
    fault = remedy.fault if event.is_new_fault else None
    return update._replace(reason=remedy.reason, detail=remedy.detail, diagnosis=fault)
