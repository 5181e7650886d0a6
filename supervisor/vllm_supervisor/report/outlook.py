"""Says what the supervisor will do next, and how to undo its changes to the command."""

from vllm_supervisor.core.machine.state import InstanceState, SubState
from vllm_supervisor.core.remedy.history import changes_of
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.model.names import Action, StandbyState
from vllm_supervisor.model.text import duration
from vllm_supervisor.report import group

_UNTIL_RESUME = "you run `vllm-supervisor resume`"


def outlook(service: ServiceState) -> str:
    """Return the `Next` line."""
    current, has_standby = service.current, service.standby_state is StandbyState.READY
    if line := group.outlook(service):
        return line
    if service.reload and not (service.reload.has_failed or service.is_stopping):
        return "the new launch will take over if it starts; if not, the last good arguments stay"
    if service.paused_until and not service.is_stopping:
        return what_next(current).replace(_UNTIL_RESUME, f"the pause ends or {_UNTIL_RESUME}")
    if service.active and current is not service.primary:
        return "the standby serves until the other engine is back"
    if service.active and has_standby and not (current.is_passive or current.history.rungs):
        return "if the engine fails, the standby will take over"
    return what_next(current)


def what_next(instance: InstanceState) -> str:
    """There is no default case, so mypy reports a missing substate."""
    match instance.substate:
        case SubState.SERVING:
            return _while_serving(instance)
        case SubState.STARTING:
            return "the engine will count as serving when a probe passes"
        case SubState.ASLEEP | SubState.DOWN:
            return "the engine will be started or woken when the other one has made room"
        case SubState.CHECKING_SPARE | SubState.DISCARDING_SPARE:
            return (
                "the start from the spare has failed; if the spare is the cause, a cold one follows"
            )
        case SubState.OBSERVING if instance.settings.observe_only:
            return "observe-only is on, so the supervisor only waits, and exits if the engine does"
        case SubState.OBSERVING | SubState.PAUSED:
            wait = f"the supervisor will do nothing until {_UNTIL_RESUME}"
            return f"{wait}; {_next_launch(instance)}" if instance.next_launch_differs else wait
        case SubState.DIAGNOSING:
            return "the supervisor will diagnose the fault and choose a remedy"
        case SubState.TERMINATING if instance.remedy and instance.remedy.action is Action.STOP:
            return "the supervisor will give up when the engine's processes are gone"
        case SubState.TERMINATING | SubState.RESTARTING:
            return "the engine will be launched again when its old processes are gone"
        case SubState.BACKOFF:
            return "the engine will be launched after a wait; `vllm-supervisor restart` skips it"
        case SubState.FAILED if instance.stays:
            every = duration(instance.settings.stay_retry_interval)
            return (
                f"the supervisor will try again every {every}; `vllm-supervisor restart` tries now"
            )
        case SubState.DRAINING | SubState.KILLING | SubState.STOPPED | SubState.FAILED:
            return "the supervisor will exit"


def how_to_undo(instance: InstanceState) -> str | None:
    if not instance.running or instance.substate is SubState.FAILED:
        return None
    return (
        "`vllm-supervisor reset`, or `unpin STEP` for one step, then `restart`"
        if instance.history.rungs
        else "`vllm-supervisor restart`"
    )


def _next_launch(instance: InstanceState) -> str:
    steps = ", ".join(change.name for change in changes_of(instance.history.rungs))
    return f"the next launch will use {steps or 'your original flags'}"


def _while_serving(instance: InstanceState) -> str:
    history, settings = instance.history, instance.settings
    if instance.is_passive:
        until = f", until {_UNTIL_RESUME}" if instance.paused else ""
        return f"the supervisor will report a fault but not restart the engine{until}"
    if instance.next_launch_differs:
        return _next_launch(instance)
    if history.on_trial:
        left = duration(max(0, settings.retry_faster_after - history.stable_for))
        return f"if the engine fails in the next {left}, {history.on_trial} will be applied again"
    wait = history.until_trial(settings)
    if wait is not None:
        when = f"after {duration(wait)} more of serving, " if wait else ""
        return f"{when}the next planned start will try without {history.next_trial}"
    if history.failures >= settings.max_restarts:
        return "if the engine fails, the supervisor will give up"
    restart = f"restart {history.failures + 1} of at most {settings.max_restarts} in a row"
    return f"if the engine fails, the supervisor will restart it ({restart})"
