"""The transitions after a start from the spare fails.

If the spare may be the cause, the same launch is made again cold. That is not recorded as a fault
and spends no restart, so a spare never makes recovery worse.
"""

from dataclasses import replace

from vllm_supervisor.core.machine import recovery
from vllm_supervisor.core.machine.events import (
    Diagnose,
    Diagnosed,
    Faulted,
    Launch,
    Terminate,
    Terminated,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState, Update
from vllm_supervisor.model.faults import Trigger
from vllm_supervisor.model.records import Diagnosis


def fail_start(instance: InstanceState, event: Faulted, now: float) -> Update:
    if not event.from_spare or instance.paused:
        return recovery.diagnose(instance, event, now)
    instance = replace(instance, substate=SubState.CHECKING_SPARE, spare_symptom=event.symptom)
    return Update(instance, Diagnose(event.symptom))


def check_spare(instance: InstanceState, event: Diagnosed, now: float) -> Update:
    failure = event.diagnosis
    # In a reload, the new arguments are the likely cause, and the clients wait for the rollback.
    is_explained = instance.role.is_reloading and not failure.curable
    if instance.paused or is_explained or not spare_may_have_caused(failure, instance.fault):
        return _count_as_fault(instance, now)
    cause = f"{failure.kind}: {failure.root_cause}"
    instance = replace(instance, substate=SubState.DISCARDING_SPARE, spare_failure=cause)
    return Update(instance, Terminate())


def launch_cold(instance: InstanceState, event: Terminated, now: float) -> Update:
    if instance.paused or event.survivors:
        return _count_as_fault(instance, now)
    if instance.role.waits_for_nodes:
        return Update(replace(instance, substate=SubState.DOWN, cold_retry=instance.spare_failure))
    command = instance.command_with(instance.running)
    effect = Launch(command, spare_failure=instance.spare_failure, sleeps=instance.role.sleeps)
    return Update(replace(instance, substate=SubState.STARTING), effect)


def spare_may_have_caused(failure: Diagnosis, before: Diagnosis | None) -> bool:
    """`before` is the fault that this launch was meant to cure."""
    traits = failure.kind.traits
    is_the_old_fault = (
        before is not None
        and not traits.is_unexplained
        and (failure.kind, failure.root_cause) == (before.kind, before.root_cause)
    )
    return Trigger.SPARE in traits.triggers and not is_the_old_fault


def _count_as_fault(instance: InstanceState, now: float) -> Update:
    assert instance.spare_symptom is not None
    return recovery.diagnose(instance, Faulted(instance.launch, instance.spare_symptom), now)
