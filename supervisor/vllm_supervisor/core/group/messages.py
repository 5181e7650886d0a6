"""The two messages of a group. A follower sends a report, and the leader answers with an order.

Each message has the sender's whole state, and not a change to it. So a lost message is made good by
the next one, and a repeated message changes nothing.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_supervisor.core.command import Changes
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import NodeStatus, Relevance
from vllm_supervisor.model.names import Name, StartupPhase, State
from vllm_supervisor.model.records import Diagnosis

REPORT_EVERY = 1.0
LOST_AFTER = 3.0
"""A node counts as lost after this many seconds without a message."""


@dataclass(frozen=True)
class Sender:
    """One run of a supervisor."""

    rank: int
    run: str
    """A random text. It shows when a supervisor has been replaced."""
    host: str
    digests: Mapping[str, str]
    """A digest of each thing that must be the same on all nodes, by its name."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w.-]{0,64}", self.host):
            raise ValueError("the host's name is not valid")


@dataclass(frozen=True)
class LaunchId:
    leader: str
    """The leader's run. Each run numbers its launches from 1."""
    number: int


@dataclass(frozen=True)
class Finding:
    """What one node knows of a fault."""

    diagnosis: Diagnosis
    relevance: Relevance
    reached: StartupPhase = StartupPhase.STARTING_SERVER


@dataclass(frozen=True)
class Activity:
    """Counts of what a node's watchers have seen in one launch. Only a rise means anything."""

    progress: int = 0
    alarms: int = 0


@dataclass(frozen=True)
class Report:
    sender: Sender
    state: State
    launch: LaunchId | None = None
    """The latest launch that the node has heard of. The other fields are about that one."""
    is_clean: bool = True
    """True if the node has no processes of any launch."""
    failure: str | None = None
    """The proof that its part of the engine has failed."""
    finding: Finding | None = None
    has_used_spare: bool = False
    is_leaving: bool = False
    activity: Activity = field(default_factory=Activity)


class Wanted(Name):
    """What the leader wants of a launch."""

    RUN = "run"
    DIAGNOSE = "diagnose"
    """It has failed. Report a finding, and leave its processes alone."""
    FINISH = "finish"
    """The leader lets its requests finish and then ends it, so a failure is expected."""
    END = "end"
    EXIT = "exit"
    """End it, and then exit."""


@dataclass(frozen=True)
class OrderedRung:
    changes: Changes
    cause: FaultKind


@dataclass(frozen=True)
class Start:
    """How a launch is made. Each node applies the steps to its own command."""

    rungs: tuple[OrderedRung, ...] = ()
    version: str | None = None
    may_use_spare: bool = False
    spare_failure: str | None = None


@dataclass(frozen=True)
class Verdict:
    """The leader's diagnosis of a failed launch, and what it does about it."""

    fault: Diagnosis
    response: str


@dataclass(frozen=True)
class GroupOrder:
    launch: LaunchId
    wanted: Wanted
    start: Start = field(default_factory=Start)
    is_serving: bool = False
    is_paused: bool = False
    alarms_outlived: tuple[int, ...] = ()
    """For each follower, the number of its alarms after which the engine has passed a probe."""
    verdict: Verdict | None = None
    exit_code: ExitCode = ExitCode.OK
    nodes: tuple[NodeStatus, ...] = ()
    refusal: str | None = None
    """Why the receiver may not take part in any launch."""
