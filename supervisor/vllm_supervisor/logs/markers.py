"""Defines the markers: the lines that show how far a launch has come, and how it ends."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from re import Pattern

from vllm_supervisor.model.names import StartupPhase

# Python and uvicorn write these texts, whichever engine runs. A dialect adds its own to them.
SERVING = r'Application startup complete|\S* ?- "[A-Z]+ \S+ HTTP/[\d.]+" \d{3}'
REQUEST_SUCCEEDED = r'\S* ?- "POST \S+ HTTP/[\d.]+" 200'
FATAL_NOTICE = r"Process \S+:$"
SIGNALLED = r"KeyboardInterrupt|Received (?:signal )?SIG(?:INT|TERM)"
SHUTTING_DOWN = r"Shutting down$"
HARMLESS_LEAD = (
    r"Exception (?:in ASGI application|ignored)|Task exception was never retrieved"
    r"|--- Logging error"
)
HARMLESS_FRAME = (
    r"uvicorn/protocols/|starlette/|fastapi/|multiprocessing/resource_tracker|:__del__$"
)
NEVER = re.compile("(?!)")


def any_marker(*patterns: str) -> Pattern[str]:
    return re.compile("|".join(patterns))


@dataclass(frozen=True, kw_only=True)
class Markers:
    """Holds the markers of one engine family.

    Unless a comment says otherwise, a pattern must match at the start of a message. An engine
    leaves out the markers for which it has no line.
    """

    new_launch: Pattern[str]
    """A launch begins with these lines, so they separate the launches in a saved log."""
    startup_phases: Mapping[StartupPhase, Pattern[str]]
    """Each phase of a start begins with its line."""
    serving: Pattern[str]
    request_succeeded: Pattern[str]
    statistics: Pattern[str]
    """The engine logs this report periodically. The groups `prompt` and `generation` are in tokens
    per second, the group `running` counts requests, and the group `engine` is the label of a
    data-parallel engine. Only `generation` is required."""
    waiting_for_workers: Pattern[str] = NEVER
    """The engine reports that it has waited a long time for its workers."""

    start_failed: Pattern[str]
    serving_failed: Pattern[str] = NEVER
    fatal_notice: Pattern[str]
    """The traceback that follows is fatal. This includes `start_failed` and `serving_failed`."""
    dies_once: Pattern[str] = NEVER
    """In one launch, no two processes of the same name log this fatal notice."""
    engine_dead: Pattern[str] = NEVER
    """This error proves that the engine has died, even if a single request raised it."""
    quiet_failure: Pattern[str] = NEVER
    """The engine logs this failure below the level ERROR. It may be anywhere in the message."""
    quotes_worker: Pattern[str] = NEVER
    """This exception passes on that of a worker, which may be on another node."""
    call_failed: Pattern[str] = NEVER
    """The engine has caught a worker's exception and continues."""
    state_dump: Pattern[str] = NEVER
    """The engine prints its state, which may quote any text and is not an error."""
    signalled: Pattern[str]
    shutting_down: Pattern[str]
    """The engine logs this after a signal, but also after one of its processes has died."""
    harmless_lead: Pattern[str]
    """The process continues after the traceback that follows."""

    # These patterns are searched for in a record's source.
    fatal_source: Pattern[str] = NEVER
    """These modules log an exception just before their process exits. All others continue."""
    request_source: Pattern[str] = NEVER
    """These modules log the failure of a single request."""

    # These patterns are searched for in each frame of a traceback, written as `path:function`.
    startup_frame: Pattern[str]
    serving_frame: Pattern[str]
    harmless_frame: Pattern[str]
    """Outside the engine's own processes, an exception that passes through here is not fatal."""
    fatal_frontend_frame: Pattern[str] = NEVER
    """Once the frontend serves, only an exception that passes through here can end it."""

    # These patterns are searched for in a record's process.
    frontend_process: Pattern[str] = NEVER
    """These processes answer HTTP requests."""
    engine_process: Pattern[str] = NEVER
    """These processes schedule or run the model. They include the workers."""
    worker_process: Pattern[str] = NEVER
