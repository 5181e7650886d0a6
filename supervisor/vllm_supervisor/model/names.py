"""The public names of states, reasons and results.

The values appear in logs, JSON and metric labels. New ones may be added, but none is renamed.
"""

from enum import Enum


class Name(str, Enum):
    """An enum that prints as its value, like the StrEnum of Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)


class State(Name):
    STARTING = "starting"
    SERVING = "serving"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


class Phase(Name):
    STARTUP = "startup"
    SERVING = "serving"


class StartupPhase(Name):
    """The phases of a start, in their order."""

    LAUNCHING = "launching"
    CONFIGURING = "configuring"
    STARTING_ENGINE = "starting_engine"
    LOADING_WEIGHTS = "loading_weights"
    COMPILING = "compiling"
    ALLOCATING_CACHE = "allocating_cache"
    CAPTURING_GRAPHS = "capturing_graphs"
    STARTING_SERVER = "starting_server"

    @property
    def rank(self) -> int:
        return list(StartupPhase).index(self)


SITE_RULE = "site_rule"
SHORTER_CONTEXT = "shorter_context"
"""The core knows only these two steps by name, because settings govern them.

Each adapter defines its other steps itself.
"""


class CureEvidence(Name):
    """What shows that a rung has cured its fault."""

    START = "start"  # The start that had failed succeeded.
    REQUEST = "request"  # A request that had crashed the engine repeatedly completed.
    TIME = "time"  # The engine served for much longer than it had before the fault.
    TRIAL = "trial"  # The fault returned in a trial without the rung.


class Drill(Name):
    CRASH = "crash"
    HANG = "hang"


class RequestOutcome(Name):
    """What a restart meant for a request. One request can have several outcomes."""

    HELD = "held"
    REPLAYED = "replayed"
    RESUMED = "resumed"
    FAILED = "failed"
    REFUSED = "refused"
    FORWARDED = "forwarded"


class SpareState(Name):
    OFF = "off"
    NONE = "none"
    PREPARING = "preparing"
    READY = "ready"


class StandbyState(Name):
    OFF = "off"
    NONE = "none"
    STARTING = "starting"
    READY = "ready"


class ReloadState(Name):
    CHECKING = "checking"
    SWITCHING = "switching"
    DONE = "done"
    REFUSED = "refused"
    ROLLED_BACK = "rolled_back"
    CANCELLED = "cancelled"

    @property
    def is_final(self) -> bool:
        return self not in {ReloadState.CHECKING, ReloadState.SWITCHING}


class Fallback(Name):
    """Why a launch was cold although the spare is turned on."""

    NOT_READY = "not_ready"
    DEAD = "dead"
    ENVIRONMENT_CHANGED = "environment_changed"
    UPGRADED = "upgraded"
    DEVICE_INITIALISED = "device_initialised"
    MEMORY_SHORT = "memory_short"
    LAUNCH_FAILED = "launch_failed"
    UNKNOWN_INTERPRETER = "unknown_interpreter"


class Action(Name):
    NONE = "none"
    RESTART = "restart"
    DEGRADE = "degrade"
    STOP = "stop"
    ROLL_BACK = "roll_back"


class Reason(Name):
    """Why a transition happened."""

    LAUNCHED = "launched"
    READY = "ready"
    # These prove a fault.
    EXITED = "exited"
    REFUSED = "refused"
    UNHEALTHY = "unhealthy"
    PROBE_ERRORS = "probe_errors"
    HUNG = "hung"
    STARTUP_FAILED = "startup_failed"
    STARTUP_STALLED = "startup_stalled"
    STARTUP_TIMEOUT = "startup_timeout"
    BAD_OUTPUT = "bad_output"
    NODE_FAILED = "node_failed"
    # These are the decisions about a fault.
    DEGRADE = "degrade"
    STEP_WITHDRAWN = "step_withdrawn"
    TRIAL_FAILED = "trial_failed"
    RESTART = "restart"
    RARE_FAULT = "rare_fault"
    LADDER_EXHAUSTED = "ladder_exhausted"
    NOT_REWRITABLE = "not_rewritable"
    INCURABLE = "incurable"
    OUT_OF_RESTARTS = "out_of_restarts"
    MULTI_NODE = "multi_node"
    OBSERVED = "observed"
    DRILL = "drill"
    REQUEST_BLAMED = "request_blamed"
    # These follow a decision.
    BACKING_OFF = "backing_off"
    HELD = "held"
    RELAUNCHED = "relaunched"
    GAVE_UP = "gave_up"
    SURVIVORS = "survivors"
    TRYING_AGAIN = "trying_again"
    STOP_ASKED = "stop_asked"
    HURRIED = "hurried"
    STOPPED = "stopped"
    # These happen while the engine serves.
    BAD_OUTPUT_SEEN = "bad_output_seen"
    GOOD_OUTPUT_SEEN = "good_output_seen"
    TRIAL_PASSED = "trial_passed"
    CURE_CONFIRMED = "cure_confirmed"
    CURE_FOUND = "cure_found"
    RETRY_WINDOW = "retry_window"
    STALLED = "stalled"
    STALL_ENDED = "stall_ended"
    # These happen only with a standby.
    FAILED_OVER = "failed_over"
    SWITCHED_BACK = "switched_back"
    STANDBY_READY = "standby_ready"
    STANDBY_WAKING = "standby_waking"
    STANDBY_FAILED = "standby_failed"
    STANDBY_ENDED = "standby_ended"
    STANDBY_MISSING = "standby_missing"
    # These happen only in a group.
    NODE_CONNECTED = "node_connected"
    NODE_LOST = "node_lost"
    NODE_LEFT = "node_left"
    WAITING_FOR_NODES = "waiting_for_nodes"
    NODE_MISSING = "node_missing"
    LAUNCH_ENDED = "launch_ended"
    LEADER_GAVE_UP = "leader_gave_up"
    # These are the operator's commands.
    RESTART_ASKED = "restart_asked"
    PAUSED = "paused"
    RESUMED = "resumed"
    RESET = "reset"
    PINNED = "pinned"
    UNPINNED = "unpinned"
    REFUSALS_LIFTED = "refusals_lifted"
    DRILL_BEGUN = "drill_begun"
    DRILL_MISSED = "drill_missed"
    CORDONED = "cordoned"
    UNCORDONED = "uncordoned"
    # These are the course of a reload.
    RELOAD_ASKED = "reload_asked"
    RELOADED = "reloaded"
    SETTINGS_RELOADED = "settings_reloaded"
    RELOAD_FAILED = "reload_failed"
    RELOAD_CANCELLED = "reload_cancelled"


FAULT_REASONS = frozenset(
    {Reason.EXITED, Reason.REFUSED, Reason.UNHEALTHY, Reason.PROBE_ERRORS, Reason.HUNG}
    | {Reason.STARTUP_FAILED, Reason.STARTUP_STALLED, Reason.STARTUP_TIMEOUT, Reason.BAD_OUTPUT}
    | {Reason.NODE_FAILED}
)
STALLS = frozenset({Reason.HUNG, Reason.STARTUP_STALLED, Reason.STARTUP_TIMEOUT})


class ProbeResult(Name):
    """What a probe found."""

    PASSED = "passed"
    ASLEEP = "asleep"
    SHALLOW = "shallow"  # The server is up, but takes no request that would exercise the model.
    UNANSWERED = "unanswered"  # A timeout, a dropped connection or "too busy" proves nothing.
    ERROR = "error"  # A probe that used to pass got status 500.
    REFUSED = "refused"
    UNHEALTHY = "unhealthy"
