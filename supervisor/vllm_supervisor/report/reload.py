"""Follows the latest reload, and says how what runs differs from what a restart would run."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from vllm_supervisor.model.names import Reason, ReloadState
from vllm_supervisor.model.records import Diagnosis, Transition

_STATE_AFTER = {
    Reason.RELOAD_ASKED: ReloadState.SWITCHING,
    Reason.RELOADED: ReloadState.DONE,
    Reason.SETTINGS_RELOADED: ReloadState.DONE,
    Reason.RELOAD_FAILED: ReloadState.ROLLED_BACK,
    Reason.RELOAD_CANCELLED: ReloadState.CANCELLED,
}


@dataclass(frozen=True)
class CommandStatus:
    differs: bool = False
    running: str | None = None
    on_restart: str | None = None
    """These two command lines are None if they read the same."""
    changed_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReloadStatus:
    number: int
    state: ReloadState
    detail: str
    diagnosis: Diagnosis | None = None


class Reloads:
    def __init__(self) -> None:
        self.latest: ReloadStatus | None = None
        self.outcomes: Counter[ReloadState] = Counter()

    @property
    def is_running(self) -> bool:
        return self.latest is not None and not self.latest.state.is_final

    def begin(self) -> None:
        detail = "checking the new arguments and settings, while the engine runs on"
        self.latest = ReloadStatus(self.outcomes.total() + 1, ReloadState.CHECKING, detail)

    def follow(self, transition: Transition) -> None:
        if state := _STATE_AFTER.get(transition.reason):
            self.note(state, transition.detail, transition.diagnosis)

    def note(self, state: ReloadState, detail: str, diagnosis: Diagnosis | None = None) -> None:
        if self.latest and self.is_running:
            self.latest = replace(self.latest, state=state, detail=detail, diagnosis=diagnosis)
            self.outcomes[state] += state.is_final


def rows(status: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A supervisor of an earlier release sends neither part."""
    if reload := status.get("reload"):
        phase = f" ({reload['startup_phase']})" if reload["startup_phase"] else ""
        yield "Reload", reload["detail"] + phase
        if fault := reload["diagnosis"]:
            yield "", f"  {fault['kind']}: {fault['root_cause']}"
    if not (command := status.get("command")) or not command["differs"]:
        return
    if command["running"]:
        yield "Running", command["running"]
        yield "On restart", f"a new supervisor would run: {command['on_restart']}"
    elif not command["changed_files"]:
        yield (
            "On restart",
            "a new supervisor would have other arguments or variables than are in use",
        )
    for path in command["changed_files"]:
        yield "Edited", f"{path} differs from what runs; `vllm-supervisor reload` applies it"
