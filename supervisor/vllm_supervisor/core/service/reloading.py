"""Decides how a reload begins and ends.

The primary is launched again with the new setup. With an awake standby, the idle engine first
becomes the primary, so the one that serves is not touched unless the new setup works. Until then,
the old setup stays the one that is stored, and the one to which a failure leads back.
"""

from dataclasses import replace
from math import inf

from vllm_supervisor.core.machine import commands
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    DrillAsked,
    PinAsked,
    ResetAsked,
    RestartAsked,
    UnpinAsked,
)
from vllm_supervisor.core.machine.state import SubState
from vllm_supervisor.core.remedy.history import History, changes_of
from vllm_supervisor.core.service import renewal, roles
from vllm_supervisor.core.service.events import ReloadAsked
from vllm_supervisor.core.service.state import Reload, ServiceState
from vllm_supervisor.core.setup import Setup
from vllm_supervisor.model.names import Action, Phase, State

MUST_WAIT_FOR_A_RELOAD = (RestartAsked, DrillAsked, ResetAsked, PinAsked, UnpinAsked)
IN_PROGRESS = "a reload is in progress; wait for it, or run `vllm-supervisor reload --cancel`"
NOT_IN_A_GROUP = (
    "this needs a new launch, and in a group a reload can change only settings; "
    "change the command on every node, and restart the supervisors"
)


def rejection_reason(service: ServiceState) -> str | None:
    if why := commands.rejection_reason(service.current, AdminCommand()):
        return why
    if service.exit_code is not None:
        return "the supervisor is giving up"
    if service.settings.observe_only:
        return "observe-only is on, so the supervisor restarts nothing"
    if service.primary.command.needs_orchestrator(service.settings):
        return "one node of a multi-node launch cannot reload alone; restart the group"
    if any(engine.drill for engine in service.engines):
        return "a drill is running"
    return IN_PROGRESS if service.reload else None


def must_wait(service: ServiceState) -> bool:
    """A diagnosis takes only a moment, and must be applied to the setup that has failed."""
    return any(engine.substate is SubState.DIAGNOSING for engine in service.engines)


def needs_launch(service: ServiceState, event: ReloadAsked) -> bool:
    """Settings alone need one only if they forbid a step that is in use, or the engine is down."""
    histories = [History(engine.running) for engine in service.engines] + [service.history]
    is_allowed = all(each.within(event.setup.settings) == each for each in histories)
    is_down = service.state in {State.BACKOFF, State.FAILED} and service.group is None
    return event.needs_launch or not is_allowed or is_down


def with_settings(service: ServiceState, setup: Setup) -> ServiceState:
    """Give the running engines the new settings."""
    engines = (
        replace(engine, settings=setup.settings, revision=setup.revision)
        if engine.revision == service.primary.revision
        else engine
        for engine in service.engines
    )
    return replace(service, engines=tuple(engines))


def begun(service: ServiceState, event: ReloadAsked) -> ServiceState:
    old = service.setup
    history = History(usual_start=old.history.usual_start)  # It is the best guess that we have.
    if event.keeps_history:
        history = replace(old.history, failures=0, last_exception=None).within(event.setup.settings)
    sleeps = service.settings.standby == "asleep" and service.active is not None
    if has_swapped := _can_launch_beside(service, event.has_room):
        service = replace(service, primary_slot=service.secondary_slot)
    reload = Reload(old, replace(event.setup, history=history), has_swapped)
    return replace(service, reload=reload, is_restarting_both=False, needs_sleeper=sleeps)


def describe_beginning(service: ServiceState) -> str:
    assert service.reload is not None
    is_beside = (
        service.settings.standby == "awake" and service.active_slot == service.secondary_slot
    )
    detail = (
        "reloading: the engine serves until the new one is ready"
        if is_beside
        else "reloading: letting requests finish, then launching with the new arguments"
    )
    kept = changes_of(service.reload.new.history.rungs)
    if lost := [c.name for c in changes_of(service.reload.old.history.rungs) if c not in kept]:
        detail += f"; the new launch goes without {', '.join(lost)}"
    return detail


def failed(service: ServiceState) -> ServiceState:
    reload = service.reload
    assert reload is not None
    if reload.has_swapped and service.active_slot == service.secondary_slot:
        # The other engine is a standby again, so that its next start can add no step.
        service = replace(service, reload=None, primary_slot=service.secondary_slot)
        return renewal.without_waits(service)
    # The clients have waited for one start already, so the next engine is to serve at once.
    return replace(service, reload=replace(reload, has_failed=True), needs_sleeper=False)


def has_started(service: ServiceState) -> bool:
    reload, primary = service.reload, service.primary
    is_up = primary.substate in {SubState.SERVING, SubState.ASLEEP}
    return reload is not None and is_up and primary.revision == reload.new.revision


def succeeded(service: ServiceState) -> ServiceState:
    return replace(renewal.without_waits(service), reload=None, standby_problem=None)


def is_rolled_back(service: ServiceState) -> bool:
    reload = service.reload
    return reload is not None and reload.has_failed and not _is_off_old_setup(service, reload)


def abandoned(service: ServiceState) -> ServiceState:
    """Processes of the primary have outlived SIGKILL, so neither setup can be launched there."""
    assert service.reload is not None
    primary = service.primary
    if _is_off_old_setup(service, service.reload):
        primary = primary.with_setup(service.reload.old)
    return replace(service, reload=None).with_engine(service.primary_slot, primary)


def _is_off_old_setup(service: ServiceState, reload: Reload) -> bool:
    return service.primary.revision != reload.old.revision


def _can_launch_beside(service: ServiceState, has_room: bool) -> bool:
    if service.settings.standby != "awake" or service.active_slot != service.primary_slot:
        return False
    idle = service.secondary
    if idle.substate is not SubState.DOWN:
        return True
    # If its devices are broken, a good setup would fail there too.
    fault = idle.fault if idle.fault and idle.fault.action is not Action.ROLL_BACK else None
    cannot_start = roles.has_given_up(idle) or (fault and fault.phase is Phase.STARTUP)
    return has_room and not cannot_start and service.renew_at != inf
