"""The events and effects that concern the service, and no single engine."""

from dataclasses import dataclass

from vllm_supervisor.core.group.messages import GroupOrder, Report
from vllm_supervisor.core.machine.events import AdminCommand, Event
from vllm_supervisor.core.setup import Setup


@dataclass(frozen=True)
class TrafficSeen:
    """What the proxy has open. With a standby this comes regularly, and so it marks the time."""

    has_interrupted: bool = False
    """True while a request is open that a fault or a stall has interrupted."""
    busy_slots: frozenset[int] = frozenset()


@dataclass(frozen=True)
class CheckRoom:
    """See whether a launch fits beside the active engine. The answer is RoomChecked."""


@dataclass(frozen=True)
class RoomChecked:
    shortage: str | None


@dataclass(frozen=True)
class ReloadAsked(AdminCommand):
    """The new setup has passed every check that needs no launch."""

    setup: Setup
    keeps_history: bool = False
    """True if the steps so far also apply to it."""
    needs_launch: bool = True
    """False if the engine would be launched just as it was."""
    has_room: bool = False
    """True if a launch fits beside the active engine."""
    changed_settings: tuple[str, ...] = ()


class CancelReloadAsked(AdminCommand):
    pass


@dataclass(frozen=True)
class CordonAsked(AdminCommand):
    is_cordoned: bool


@dataclass(frozen=True)
class PauseOver:
    deadline: float


class GroupEvent:
    """An event that only a node of a group has."""


class GroupTick(GroupEvent):
    """This comes regularly, so that a node notices when another has fallen silent."""


@dataclass(frozen=True)
class ReportReceived(GroupEvent):
    report: Report


@dataclass(frozen=True)
class OrderReceived(GroupEvent):
    order: GroupOrder


@dataclass(frozen=True)
class LinkFailed(GroupEvent):
    problem: str


@dataclass(frozen=True)
class SpareUsed(GroupEvent):
    launch: int


@dataclass(frozen=True)
class AlarmsOutlived(GroupEvent):
    launch: int
    counts: tuple[int, ...]


ServiceEvent = Event | TrafficSeen | RoomChecked | PauseOver | GroupEvent
