"""Hands each decision to those who report it. None of them can steer."""

import platform
import shlex
from collections.abc import Callable

from vllm_supervisor import __version__
from vllm_supervisor.core.lifecycle import Decision
from vllm_supervisor.daemon.archive import Archive
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.host.nvml import driver_version
from vllm_supervisor.report.board import Board
from vllm_supervisor.report.incident import Chronicle, Evidence, Setting
from vllm_supervisor.report.log import log, log_transition
from vllm_supervisor.text import redact
from vllm_supervisor.vocabulary import Transition


class Observers:
    def __init__(
        self, job: Job, board: Board, archive: Archive, evidence: Callable[[], Evidence]
    ) -> None:
        self._job = job
        self._board = board
        self._archive = archive
        self._chronicle = Chronicle(archive.unfinished, job.secrets, self._setting, evidence)

    def tell(self, decision: Decision) -> None:
        self._board.life = decision.lifecycle
        self._archive.keep_memory(decision.lifecycle.memory)
        if transition := decision.transition:
            self._board.record(transition)
            log_transition(transition)
            try:
                self._record(transition)
            except Exception:
                log.error("internal_error", detail="could not record an incident", exc_info=True)

    def _record(self, transition: Transition) -> None:
        if incident := self._chronicle.record(transition):
            self._board.incident = incident.id
            self._archive.keep_incident(incident)

    def _setting(self) -> Setting:
        hidden = self._job.secrets
        return Setting(
            command=redact(shlex.join(redact(w, hidden) for w in self._job.command.argv)),
            changes=tuple(redact(change, hidden) for change in self._board.life.changes),
            versions={
                "vllm": self._board.engine().version,
                "supervisor": __version__,
                "nvidia_driver": driver_version(),
                "system": f"{platform.system()} {platform.release()} {platform.machine()}",
            },
        )
