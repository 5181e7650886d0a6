"""Says what will happen next, and how to undo what has."""

from vllm_supervisor.core.life import Lifecycle, Stage
from vllm_supervisor.text import duration
from vllm_supervisor.vocabulary import Action


def what_next(life: Lifecycle) -> str:
    match life.stage:
        case Stage.SERVING:
            return _while_serving(life)
        case Stage.STARTING:
            return "it serves once a probe passes"
        case Stage.HOLDING if life.policy.observe_only:
            return "nothing: observe-only leaves the failed engine alone, and exits when it does"
        case Stage.HOLDING | Stage.PAUSED:
            return "nothing until `vllm-supervisor resume`"
        case Stage.DIAGNOSING:
            return "a remedy is chosen"
        case Stage.CLEARING if life.remedy and life.remedy.action is Action.STOP:
            return "it gives up once the engine's processes are gone"
        case Stage.CLEARING | Stage.RESTARTING:
            return "a launch, once the old processes are gone"
        case Stage.BACKOFF:
            return "a launch, after the wait; `vllm-supervisor restart` skips it"
        case Stage.FAILED if life.stays:
            every = duration(life.policy.stay_retry_interval)
            return f"another try every {every}; `vllm-supervisor restart` tries now"
    return "the supervisor exits"


def how_to_undo(life: Lifecycle) -> str | None:
    if not life.running or life.stage is Stage.FAILED:
        return None
    return (
        "`vllm-supervisor reset`, then `restart`"
        if life.memory.rungs
        else "`vllm-supervisor restart`"
    )


def _while_serving(life: Lifecycle) -> str:
    memory, policy = life.memory, life.policy
    if life.hands_off:
        return "a fault is only reported" + (", until `vllm-supervisor resume`" * life.paused)
    if life.next_launch_differs:
        return "the next launch has your own flags"
    if memory.on_trial:
        left = duration(max(0, policy.retry_faster_after - memory.stable_for))
        return f"a fault in the next {left} brings {memory.on_trial} back"
    wait = memory.until_trial(policy)
    if wait is None:
        return (
            f"a fault gets restart {memory.failures + 1} of {policy.max_restarts}"
            if (memory.failures < policy.max_restarts)
            else "it gives up at the next fault"
        )
    when = f"after {duration(wait)} more of serving, " if wait else ""
    return f"{when}the next planned start tries without {memory.rungs[-1]}"
