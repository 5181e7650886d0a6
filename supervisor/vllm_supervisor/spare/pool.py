"""Keeps a spare ready, and hands it to the next launch if it fits.

A spare never runs beside an engine that is starting. It would take processor time and memory from
that engine, and the engine may size its cache by the memory that is free. So a spare is prepared
while the engine serves or is down, and a launch waits for a spare that is still importing. A cold
start would have to do the same imports from their beginning.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.cold_retry import spare_may_have_caused
from vllm_supervisor.core.machine.events import StartMode
from vllm_supervisor.engines.adapter import Adapter
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Fallback, SpareState
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.text import duration
from vllm_supervisor.process import memory
from vllm_supervisor.process.children import Children
from vllm_supervisor.spare.process import Refusal, Spare
from vllm_supervisor.spare.stats import SpareStats
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import first_of, in_thread, until, within

ROOM_TO_PREPARE = 2 * 2**30
ROOM_TO_KEEP = 2**29
MOST_FAILED_LAUNCHES = 2
"""After this many failed launches in a row, spares evidently cost more time than they save."""
_SHORTEST_STALL = 60.0
_LOOK_EVERY = 2.0
_PREPARATION_TIMEOUT = 900.0
_PROMOTION_TIMEOUT = 10.0
_IDLE_PERIOD, _LEAST_CPU_SECONDS = 3.0, 0.15
"""A spare that uses less processor time in this period is not importing, and is not waited for."""
_KILL_TIMEOUT = _PROC_TIMEOUT = 10.0
_FIRST_RETRY, _LAST_RETRY = 2.0, 3600.0
_NOT_READY = Refusal(Fallback.NOT_READY, "no spare was ready yet")
_OTHER_ENVIRONMENT = Refusal(Fallback.ENVIRONMENT_CHANGED, "a step changes the environment")
_NO_INTERPRETER = Refusal(
    Fallback.UNKNOWN_INTERPRETER,
    "the command does not show its Python; name the `vllm` in your environment's bin folder",
)
_NOT_RETRIED = {Fallback.DEVICE_INITIALISED, Fallback.UNKNOWN_INTERPRETER, Fallback.LAUNCH_FAILED}


def stall_timeout(configured: float, usual_start: float) -> float:
    """If a start from the spare stands still for as long as a cold start takes, it has failed."""
    return min(configured, max(usual_start, _SHORTEST_STALL))


def is_worth_a_spare(fault: Diagnosis, before: Diagnosis | None) -> bool:
    """Decide whether a failed start is followed by a spare. `before` is the fault before it.

    If a start from a spare fails in a new way, it is repeated cold, which costs more than the spare
    saves. So the fault must be one that has repeated, and would be recognised again.
    """
    return (
        before is not None
        and fault.kind is before.kind
        and fault.kind is not FaultKind.HOST_MEMORY
        and not spare_may_have_caused(fault, before)
    )


class SparePool:
    def __init__(
        self,
        is_on: bool,
        adapter: Adapter[Any],
        environ: Mapping[str, str],
        children: Children,
    ) -> None:
        self.stats = SpareStats(SpareState.NONE if is_on else SpareState.OFF)
        self._is_always_on = self._is_on = is_on
        """Even if the setting is off, the pool is on from a stall until the engine serves."""
        self._adapter = adapter
        self._environ = environ
        self._children = children
        self._prepared_for: tuple[Sequence[str], Mapping[str, str]] = ((), {})
        """The program and the variables of the command that the spare is for."""
        self._spare: Spare | None = None
        self._uncounted: Spare | None = None
        """The spare that became the server, until its cold children have been counted."""
        self._base_only = False
        self._why_none: Refusal | None = _NOT_READY
        self._upkeep: asyncio.Task[None] | None = None
        self._endings: set[asyncio.Task[None]] = set()
        self._failed_launches = 0
        self._last_spare_failed = False
        """While this is true, no launch waits for a spare."""
        self._last_fault: Diagnosis | None = None

    def configure(self, is_on: bool, environ: Mapping[str, str]) -> None:
        """Take the settings of a reload. The next `keep_ready` acts on them."""
        self._is_always_on, self._environ = is_on, environ
        if is_on and not self._is_on:
            self._is_on, self.stats.state = True, SpareState.NONE

    def engine_serves(self, command: Command, start: StartMode) -> None:
        if start is not StartMode.FROM_SPARE:
            self._uncounted = None
        if start is StartMode.FROM_SPARE:
            self._failed_launches = 0
        elif start is StartMode.COLD_AGAIN:  # Only now is it clear that the spare was to blame.
            self._failed_launches += 1
        self._last_fault = None
        self.keep_ready(command)

    def keep_ready(self, command: Command) -> None:
        """An engine with this command serves, and no other is starting."""
        if self._is_always_on:
            self._start_upkeep(command)
        elif self._is_on:
            self._discard(_NOT_READY)
            self._is_on, self.stats.state, self.stats.problem = False, SpareState.OFF, None

    def expect_launch(self, command: Command) -> None:
        """The engine has stalled. Do the imports of its next launch while the hang is proven."""
        self._is_on = True
        self._start_upkeep(command)

    def engine_is_gone(self, command: Command, fault: Diagnosis) -> None:
        """The processes of a failed launch have ended, and another launch may follow."""
        before, self._last_fault, self._uncounted = self._last_fault, fault, None
        if is_worth_a_spare(fault, before) and not self._last_spare_failed:
            self._start_upkeep(command)

    def launch_failed(self, cause: str) -> None:
        self._last_spare_failed = True
        self._discard(_NOT_READY)
        self._fall_back(Refusal(Fallback.LAUNCH_FAILED, f"the spare's launch failed with {cause}"))

    def free_memory(self) -> None:
        self._discard(Refusal(Fallback.MEMORY_SHORT, "the engine ran out of host memory"))

    async def take(
        self, command: Command, arguments: Sequence[str], socket: str | None, longest_wait: float
    ) -> Spare | None:
        """Turn the spare into this command and return it, or return None for a cold start."""
        if not self._is_on:
            return None
        refusal = await self._promote(command, arguments, socket, longest_wait)
        if refusal and refusal.reason is Fallback.ENVIRONMENT_CHANGED and self._new_spare_helps():
            log.info("spare_replaced", detail=f"preparing another spare: {refusal.detail}")
            await self.close()
            self._start_upkeep(command)
            refusal = await self._promote(command, arguments, socket, longest_wait)
        if refusal:
            self._fall_back(refusal)
            await self.close()
            return None
        spare = self._uncounted = self._spare
        self._spare = None
        self._drop(_NOT_READY)
        self.stats.uses += 1
        log.info("spare_used", detail="the spare is now the server")
        return spare

    async def close(self) -> None:
        self._discard(_NOT_READY)
        if self._endings:
            await asyncio.wait(self._endings)

    async def _promote(
        self, command: Command, arguments: Sequence[str], socket: str | None, longest_wait: float
    ) -> Refusal | None:
        if self._upkeep and self._why_none is _NOT_READY and not self._last_spare_failed:
            # Only a ready spare knows which variables it can still take.
            if (command.program, command.environ) != self._prepared_for:
                return _OTHER_ENVIRONMENT
            await self._wait_for_imports(longest_wait)
        refusal, spare = self._why_none, self._spare
        self._stop_upkeep()
        if refusal or spare is None:
            return refusal or _NOT_READY
        if command.program != self._prepared_for[0]:
            return _OTHER_ENVIRONMENT
        promotion = spare.promote(arguments, self._environ_of(command), socket)
        try:
            return await first_of(promotion, _timeout(_PROMOTION_TIMEOUT))
        except asyncio.CancelledError:  # It may be a server by now, which nobody would watch.
            self._drop(_NOT_READY)
            raise

    def _new_spare_helps(self) -> bool:
        """A spare that begins now saves time only through its fork server."""
        return not (self._spare and self._spare.no_fork_server)

    async def _wait_for_imports(self, timeout: float) -> None:
        def is_settled() -> bool:
            return self._why_none is not _NOT_READY

        log.info("spare_awaited", detail="waiting for the spare to finish its imports")
        await first_of(until(is_settled, timeout), self._until_spare_is_idle())
        self._last_spare_failed |= not is_settled()

    async def _until_spare_is_idle(self) -> bool:
        used = await self._cpu_seconds()
        while True:
            await asyncio.sleep(_IDLE_PERIOD)
            before, used = used, await self._cpu_seconds()
            if abs(used - before) < _LEAST_CPU_SECONDS:
                return True

    async def _cpu_seconds(self) -> float:
        if self._spare and self._spare.engine.was_started:
            with suppress(OSError, RuntimeError):  # We are out of descriptors or threads.
                return await within(_IDLE_PERIOD, in_thread(self._spare.cpu_seconds)) or 0.0
        return 0.0

    def _environ_of(self, command: Command) -> dict[str, str]:
        return {**self._environ, **command.environ}

    def _start_upkeep(self, command: Command) -> None:
        if self._is_on and not self._upkeep:
            self._prepared_for = (command.program, command.environ)
            self._upkeep = tasks.start(
                "the upkeep of the spare", partial(self._keep_ready, command)
            )

    async def _keep_ready(self, command: Command) -> None:
        await self._count_cold_children()
        wait = _FIRST_RETRY
        self._drop(_NOT_READY)  # After an error, a spare from before may still be there.
        while True:
            reported, refusal = self.stats.problem, await self._keep_one(command)
            self._drop(refusal)
            self.stats.problem, self._last_spare_failed = refusal.detail, True
            if refusal.detail != reported:
                detail = f"no spare: {refusal.detail}"
                log.warning("spare_lost", detail=detail, reason=refusal.reason)
            if refusal.base_is_safe:
                self._base_only = True
            elif refusal.reason in _NOT_RETRIED:
                return
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LAST_RETRY)

    async def _count_cold_children(self) -> None:
        spare, self._uncounted = self._uncounted, None
        if spare:
            with suppress(OSError, RuntimeError):  # We are out of descriptors or threads.
                count = partial(spare.count_cold_children, self._adapter.footprint)
                self.stats.cold_children += await within(_PROC_TIMEOUT, in_thread(count)) or 0

    async def _keep_one(self, command: Command) -> Refusal:
        if self._failed_launches >= MOST_FAILED_LAUNCHES:
            detail = f"{self._failed_launches} launches from a spare have failed in a row"
            return Refusal(Fallback.LAUNCH_FAILED, detail)
        environ = self._environ_of(command)
        try:
            python = await in_thread(partial(self._adapter.python, command, environ))
            if python is None:
                return _NO_INTERPRETER
            if shortage := await _shortage(ROOM_TO_PREPARE):
                return shortage
            self._spare = spare = Spare(python, environ)
            spare.start(self._children, command.argv, self._base_only)
            return await first_of(self._prepare(spare), _until_memory_is_short())
        except (OSError, RuntimeError) as error:  # We are out of descriptors, processes or threads.
            return Refusal(Fallback.DEAD, f"cannot start one: {error}")

    async def _prepare(self, spare: Spare) -> Refusal:
        clock = asyncio.get_running_loop().time
        began, self.stats.state = clock(), SpareState.PREPARING
        if refusal := await first_of(spare.answer(), _timeout(_PREPARATION_TIMEOUT)):
            return refusal
        self._why_none, self.stats.problem = None, self._limits_of(spare)
        if self.stats.problem:
            trace = {"exception": spare.traceback} if spare.traceback else {}
            log.warning("caveat", detail=self.stats.problem, **trace)
        self.stats.state, self._last_spare_failed = SpareState.READY, False
        seconds = round(clock() - began, 1)
        log.info("spare_ready", detail=f"a spare is ready, after {duration(seconds)}", took=seconds)
        return await spare.death()

    def _limits_of(self, spare: Spare) -> str | None:
        limits = []
        if self._base_only:
            limits.append(
                "the spare has imported only PyTorch and the base of vLLM, "
                "because the other imports initialise the device"
            )
        if spare.no_fork_server:
            limits.append(f"the engine cores and workers will start cold: {spare.no_fork_server}")
        return "; ".join(limits) or None

    def _fall_back(self, refusal: Refusal) -> None:
        self.stats.fallbacks[refusal.reason] += 1
        log.warning("cold_start", detail=f"starting cold: {refusal.detail}", reason=refusal.reason)

    def _stop_upkeep(self) -> None:
        if self._upkeep:
            self._upkeep.cancel()
            self._upkeep = None

    def _discard(self, why: Refusal) -> None:
        self._stop_upkeep()
        self._drop(why)

    def _drop(self, why: Refusal) -> None:
        self._why_none = why
        if self._is_on:
            self.stats.state = SpareState.NONE
        if spare := self._spare:
            self._spare = None
            ending = tasks.start("the end of a spare", partial(_end, spare))
            self._endings.add(ending)
            ending.add_done_callback(self._endings.discard)


async def _end(spare: Spare) -> None:
    await spare.engine.clear(_KILL_TIMEOUT)
    spare.close()


async def _timeout(seconds: float) -> Refusal:
    await asyncio.sleep(seconds)
    return Refusal(Fallback.DEAD, f"the spare gave no answer for {duration(seconds)}")


async def _shortage(needed: int) -> Refusal | None:
    if await in_thread(memory.headroom) >= needed:
        return None
    return Refusal(Fallback.MEMORY_SHORT, f"less than {needed >> 20} MiB of host memory is free")


async def _until_memory_is_short() -> Refusal:
    while not (shortage := await _shortage(ROOM_TO_KEEP)):  # noqa: ASYNC110
        await asyncio.sleep(_LOOK_EVERY)
    return shortage
