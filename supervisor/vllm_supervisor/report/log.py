"""Writes the supervisor's own log, either as text or as one JSON object on each line."""

import logging
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict
from typing import Any

import structlog
from structlog.typing import EventDict, Processor

from vllm_supervisor.logs.records import SUPERVISOR
from vllm_supervisor.model.names import Action, Reason, State
from vllm_supervisor.model.records import Transition
from vllm_supervisor.model.text import printable, redact, without_prompts, without_quotations
from vllm_supervisor.report.diagnosis import describe
from vllm_supervisor.util.log import log

_FREE_TEXT = {"detail", "exception"}
_FRAME = re.compile(r'[ |]+File "')
_ROUTINE = {Reason.LAUNCHED, Reason.READY, Reason.RELAUNCHED, Reason.STOP_ASKED, Reason.STOPPED}
_ROUTINE |= {Reason.RESTART_ASKED, Reason.RETRY_WINDOW, Reason.RESUMED, Reason.RESET}
_ROUTINE |= {Reason.TRIAL_PASSED, Reason.GOOD_OUTPUT_SEEN, Reason.CURE_CONFIRMED}
_ROUTINE |= {Reason.REFUSALS_LIFTED, Reason.CURE_FOUND, Reason.PINNED, Reason.UNPINNED}
_ROUTINE |= {Reason.STANDBY_READY, Reason.STANDBY_ENDED, Reason.SWITCHED_BACK, Reason.STALL_ENDED}
_ROUTINE |= {Reason.RELOAD_ASKED, Reason.RELOADED, Reason.SETTINGS_RELOADED, Reason.UNCORDONED}
_ROUTINE |= {Reason.NODE_CONNECTED, Reason.WAITING_FOR_NODES}


def configure(write: Callable[[str], None], as_json: bool, secrets: Collection[str]) -> None:
    def hide_secrets(_: object, __: str, event: EventDict) -> EventDict:
        for name in _FREE_TEXT & event.keys():
            event[name] = without_prompts(redact(event[name], secrets))
        if "exception" in event:
            event["exception"] = _without_quoted_data(event["exception"])
        return event

    render: Processor = structlog.processors.JSONRenderer() if as_json else _render_text
    structlog.configure(
        processors=[
            structlog.processors.TimeStamper("iso" if as_json else "%H:%M:%S", utc=as_json),
            structlog.processors.add_log_level,
            structlog.processors.format_exc_info,
            hide_secrets,
            _add_logger_name,
            render,
        ],
        logger_factory=lambda: _Writer(write),
    )
    # asyncio would otherwise write to stderr directly, and block the loop on a stalled reader.
    logging.basicConfig(handlers=[_StandardLogHandler()], level=logging.WARNING, force=True)


def copy_events_to(keep: Callable[[Mapping[str, object]], None]) -> None:
    """From now on, `keep` gets each event without its secrets."""

    def copy(_: object, __: str, event: EventDict) -> EventDict:
        keep(event)
        return event

    structlog.get_config()["processors"].insert(-1, copy)


def log_transition(transition: Transition) -> None:
    fields = {
        "detail": transition.detail,
        "state": transition.state,
        "attempt": transition.launch,
        "degraded": transition.steps,
    }
    if transition.is_of_standby:
        fields["standby"] = True
    if transition.drill:
        fields["drill"] = transition.drill
    if transition.diagnosis:
        fields["diagnosis"] = asdict(transition.diagnosis)
    if transition.symptom or transition.state is State.FAILED:
        log.error(transition.reason, **fields)
    elif transition.reason in _ROUTINE:
        log.info(transition.reason, **fields)
    else:
        log.warning(transition.reason, **fields)


def _without_quoted_data(traceback: str) -> str:
    """Remove quoted text, because an exception may quote a request without any label."""
    lines = traceback.split("\n")
    return "\n".join(line if _FRAME.match(line) else without_quotations(line) for line in lines)


def _add_logger_name(_: object, __: str, event: EventDict) -> EventDict:
    """Mark the line as ours, because the engine may write JSON lines to the same stream."""
    return {"logger": SUPERVISOR, **event}


def _render_text(_: object, __: str, event: EventDict) -> str:
    return as_text(event)


def as_text(event: Mapping[str, Any]) -> str:
    """The event may have been read back from JSON."""
    head = f"[{event['logger']}] {event['timestamp']} {event['level'].upper():<7}"
    lines = [event.get("detail", event["event"]), *event.get("exception", "").splitlines()]
    head += " (drill)" * ("drill" in event)
    if fault := event.get("diagnosis"):
        if event["state"] == State.FAILED:
            lines += describe(fault)
        elif fault["action"] != Action.STOP or event["state"] == State.BACKOFF:
            lines.insert(0, f"{fault['kind']} during {fault['phase']}: {fault['root_cause']}")
    return "\n".join(f"{head} {printable(line)}" for line in lines)


class _Writer:
    def __init__(self, write: Callable[[str], None]) -> None:
        self.info = self.warning = self.error = write


class _StandardLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if event := getattr(record, "supervisor_event", None):  # A lower layer named the event.
            log.warning(event, detail=record.getMessage())
        else:
            detail = without_quotations(record.getMessage())
            log.error("internal_error", detail=detail, exc_info=record.exc_info)
