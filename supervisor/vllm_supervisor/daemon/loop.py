"""The one queue and its one reader.

Signals, watchers and timers post events. The lifecycle turns each into a record for the observers
and at most one effect, which runs as a task and answers with another event.
"""

import asyncio
import os
import signal
from functools import partial
from typing import NoReturn

from vllm_supervisor.core import lifecycle
from vllm_supervisor.core.events import (
    BackoffOver,
    Clear,
    Cleared,
    Diagnose,
    Diagnosed,
    Event,
    Exit,
    Faulted,
    Launch,
    Ready,
    StopAsked,
    Wait,
)
from vllm_supervisor.daemon.attempt import Attempt
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.daemon.preflight import preflight
from vllm_supervisor.host.children import Children
from vllm_supervisor.host.output import Console
from vllm_supervisor.report.board import Board, EngineView
from vllm_supervisor.report.log import log, log_transition
from vllm_supervisor.vocabulary import Diagnosis, ExitCode
from vllm_supervisor.web.routes import respond
from vllm_supervisor.web.server import Server

_RETRY_LISTEN_EVERY = 2.0
_SIGNAL_ECHO = 0.25
_REPORT_DROPS_EVERY = 10.0


class Daemon:
    def __init__(self, job: Job, console: Console) -> None:
        self._job = job
        self._console = console
        self._loop = asyncio.get_running_loop()
        self._children = Children()
        # Unbounded in name only: a launch posts at most five events, and signals are read at once.
        self._events: asyncio.Queue[Event | BaseException] = asyncio.Queue()
        self._attempt: Attempt | None = None
        self._effect: asyncio.Task[Event] | None = None
        self._finding: Diagnosis | None = None
        self._deaf_until = 0.0
        self._first = lifecycle.begin(job.settings.policy, job.command, self._loop.time())
        self._board = Board(
            self._first.transition, self._loop.time, self._view, lambda: console.dropped
        )

    async def run(self) -> ExitCode:
        self._listen_for_signals()
        for warning in self._job.warnings:
            log.warning("caveat", detail=warning)
        chores = [asyncio.create_task(c) for c in (self._serve_routes(), self._report_drops())]
        decision = self._first
        while True:
            self._board.record(decision.transition)
            log_transition(decision.transition)
            if isinstance(decision.effect, Exit):
                for chore in chores:
                    chore.cancel()
                return decision.effect.code
            if decision.effect is not None:
                self._begin(decision.effect, decision.lifecycle.attempt)
            decision = await self._next_decision(decision.lifecycle)

    async def _next_decision(self, life: lifecycle.Lifecycle) -> lifecycle.Decision:
        while True:
            event = await self._events.get()
            if isinstance(event, BaseException):
                raise event
            if decision := lifecycle.step(life, event, self._loop.time()):
                return decision

    def _begin(self, effect: Launch | Diagnose | Clear | Wait, number: int) -> None:
        if self._effect is not None:
            self._effect.cancel()
        if isinstance(effect, Launch):
            on_ready = partial(self._events.put_nowait, Ready(number))
            self._attempt = Attempt(self._job, effect, on_ready, self._board.record_probe)
        self._effect = asyncio.create_task(self._carry_out(effect, number))
        self._effect.add_done_callback(self._post_answer)

    async def _carry_out(self, effect: Launch | Diagnose | Clear | Wait, number: int) -> Event:
        attempt = self._attempt
        assert attempt is not None
        match effect:
            case Launch():
                if number == 1:
                    self._finding = await preflight(self._job)
                return Faulted(number, await attempt.run(self._children, self._console))
            case Diagnose(symptom):
                diagnosis = await attempt.diagnose(symptom, self._finding)
                return Diagnosed(number, diagnosis, attempt.view.version)
            case Clear():
                return Cleared(number, await attempt.clear(effect))
            case Wait(seconds):
                await asyncio.sleep(seconds)
                return BackoffOver(number)

    def _post_answer(self, task: "asyncio.Task[Event]") -> None:
        if not task.cancelled():
            self._events.put_nowait(task.exception() or task.result())

    def _view(self) -> EngineView:
        return self._attempt.view if self._attempt else EngineView()

    def _listen_for_signals(self) -> None:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # Not under nohup.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self._loop.add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: signal.Signals) -> None:
        # `timeout`, and wrappers that forward Ctrl-C, deliver one request twice.
        if self._loop.time() >= self._deaf_until:
            self._deaf_until = self._loop.time() + _SIGNAL_ECHO
            self._events.put_nowait(StopAsked(number.name))

    async def _serve_routes(self) -> None:
        address = self._job.admin_address
        server = Server(partial(respond, self._board))
        told = ""
        while True:
            try:
                listener = await server.listen(address)
            except (OSError, OverflowError, UnicodeError) as error:
                if (why := _explain(error)) != told:
                    told = why
                    detail = f"cannot serve the routes on {address}: {why}; still trying"
                    log.error("routes_unavailable", detail=detail)
                await asyncio.sleep(_RETRY_LISTEN_EVERY)
            else:
                log.info("routes_listening", detail=f"status and metrics at http://{address}")
                await listener.serve_forever()

    async def _report_drops(self) -> NoReturn:
        told = 0
        while True:
            await asyncio.sleep(_REPORT_DROPS_EVERY)
            if (dropped := self._console.dropped) > told:
                detail = f"dropped {dropped - told} bytes of output that could not be written"
                log.warning("output_dropped", detail=detail, bytes=dropped - told)
                told = dropped


def _explain(error: Exception) -> str:
    code = getattr(error, "errno", None) or 0
    return os.strerror(code) if code > 0 else str(error)
