"""Ties the proxy to the lifecycle. Importing this module is what loads aiohttp."""

import asyncio
from collections.abc import Callable

from vllm_supervisor.command.access import access_of
from vllm_supervisor.command.version import CHAT_FROM_IDS_SINCE, parse_version
from vllm_supervisor.core.life import Stage
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.host.leftovers import Leftovers
from vllm_supervisor.proxy.exchange import Shared
from vllm_supervisor.proxy.front import Front
from vllm_supervisor.proxy.gate import Gate
from vllm_supervisor.proxy.upstream import Upstream
from vllm_supervisor.report.board import Board, EngineView
from vllm_supervisor.vocabulary import Culprit, Outcome, Reason, Transition
from vllm_supervisor.waiting import within

_LOOK_EVERY = 0.02
_LAST_ANSWERS_TAKE = 1.0


class Proxy:
    def __init__(self, job: Job, board: Board, raise_alarm: Callable[[], None]) -> None:
        assert job.target.uds is not None
        self.culprit: Culprit | None = None
        """Of the latest fault."""
        self.gate = gate = Gate(
            board.traffic, job.settings.max_held, lambda: board.last_kind, self._signs_of_work
        )
        self._job = job
        self._board = board
        self._raise_alarm = raise_alarm
        self._access = access_of(job.command, job.environ)
        board.traffic.held = lambda: gate.held
        upstream, timeout = Upstream(job.target.uds), job.settings.hold_timeout
        shared = Shared(
            gate, upstream, board.traffic, timeout, raise_alarm, self._why_no_chat_resumes
        )
        self._front = Front(
            shared, job.front, job.command.hints, lambda: self._access, job.settings.proxy_buffer
        )
        self._engine = EngineView()
        """As it was when it last served."""

    async def listen(self) -> None:
        """Before each launch. Raises OSError if either address is not to be had."""
        self._job.folder.make(self._job.folder.annex)
        for path in filter(None, (self._job.target.uds, self._job.front.uds)):
            Leftovers.inherited(path).remove()  # Only if nothing listens there.
        await self._front.listen()

    def follow(self, transition: Transition) -> None:
        life = self._board.life
        if transition.reason is Reason.RESET:
            self.gate.forget()
        if life.stage is Stage.SERVING:
            self._engine, self._access = (
                self._board.engine(),
                access_of(life.command, self._job.environ),
            )
            self.gate.open()
        elif life.stage is Stage.FAILED:
            self.gate.shut("The engine has failed, and is not being restarted.")
        elif life.stage.is_leaving:
            self.gate.shut("The server is stopping.")
        elif transition.symptom:
            self.culprit = self.gate.close(None if transition.drill else transition)
        else:
            self.gate.close()

    async def until_idle(self) -> None:
        await _until(lambda: self.gate.is_idle and not self._board.traffic.passing)

    async def finish(self) -> None:
        """Let the last refusals go out."""
        await within(_LAST_ANSWERS_TAKE, _until(lambda: not self._front.requests))
        await asyncio.sleep(_LOOK_EVERY)
        self._front.close()

    def _signs_of_work(self) -> int:
        self._raise_alarm()
        return self._board.traffic.deliveries + self._board.probes[Outcome.PASSED]

    def _why_no_chat_resumes(self) -> str | None:
        if parse_version(self._engine.version) < CHAT_FROM_IDS_SINCE:
            return "continuing a chat needs vLLM 0.32 or later"
        if (self._engine.architecture or "").startswith("GptOss"):
            return "this model's parser cannot begin in the middle of a message"
        return None


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 - an event would cost every request something.
        await asyncio.sleep(_LOOK_EVERY)
