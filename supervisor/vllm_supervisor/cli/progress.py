"""Waits for a start, and prints its phases on stderr meanwhile."""

import time
from collections.abc import Iterator

from vllm_supervisor.cli.output import remark
from vllm_supervisor.cli.running import Running, Status
from vllm_supervisor.model.names import StandbyState, State
from vllm_supervisor.model.text import duration

_POLL_INTERVAL = 0.2


def follow_start(supervisor: Running) -> Iterator[Status]:
    """Yield the status again and again. The iteration ends only if the supervisor exits."""
    began, shown = time.monotonic(), ""
    while not supervisor.has_exited():
        status = supervisor.status()
        if status:
            yield status
        stage = _stage(status) if status else "waiting for the supervisor to answer"
        if stage and stage != shown:
            remark(f"{time.monotonic() - began:5.0f}s  {stage}")
            shown = stage
        time.sleep(_POLL_INTERVAL)


def _stage(status: Status) -> str | None:
    standby = status.get("standby") or {}
    usual = status.get("usual_start_seconds")
    usually = f" (a start usually takes {duration(usual)})" if usual else ""
    if status["state"] == State.STARTING:
        return _phase(status, usually)
    if status["state"] != State.SERVING:
        return f"{status['state']}: {status['detail']}"
    if standby.get("state") == StandbyState.STARTING:
        return f"{_phase(standby, usually)}, while the other engine serves"
    return None


def _phase(engine: Status, usually: str) -> str:
    phase = engine.get("startup_phase") or "launching"
    return f"starting: {phase.replace('_', ' ')}" + usually * (phase == "launching")
