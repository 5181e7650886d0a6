"""The transitions that an engine makes only if there are two. `core.service` orders them."""

from dataclasses import replace

from vllm_supervisor.core.machine import recovery
from vllm_supervisor.core.machine.events import (
    EndOrdered,
    FellAsleep,
    Ready,
    Terminate,
    Wake,
    WakeOrdered,
)
from vllm_supervisor.core.machine.state import InstanceState, SubState, Update
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.text import duration


def sleep(instance: InstanceState, event: FellAsleep, now: float) -> Update:
    """The start has succeeded, so the history learns all that it would from Ready."""
    started = recovery.serve(instance, Ready(event.launch, event.version, event.start), now)
    detail = f"asleep, {duration(now - instance.launched_at)} after the launch"
    instance = replace(started.instance, substate=SubState.ASLEEP)
    return Update(instance, None, Reason.STANDBY_READY, detail)


def wake(instance: InstanceState, event: WakeOrdered, now: float) -> Update:
    detail = "waking the standby, as soon as the device memory is free"
    instance = replace(instance, substate=SubState.STARTING)
    return Update(instance, Wake(), Reason.STANDBY_WAKING, detail)


def end(instance: InstanceState, event: EndOrdered, now: float) -> Update:
    effect = Terminate(drain=instance.is_serving, graceful=instance.is_serving)
    instance = replace(instance, substate=SubState.RESTARTING, remedy=None, drill=None)
    return Update(instance, effect, Reason.STANDBY_ENDED, f"ending it, because {event.why}")
