"""Runs the effects of one engine's state machine, one after the other."""

import asyncio
from collections.abc import Callable
from functools import partial

from vllm_supervisor.core.machine.events import (
    BackoffOver,
    Diagnose,
    Event,
    Faulted,
    Inject,
    Launch,
    Observe,
    Task,
    Terminate,
    Terminated,
    Wait,
    Wake,
)
from vllm_supervisor.core.setup import FIRST_REVISION
from vllm_supervisor.daemon.launch import EngineLaunch, Services
from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.process import record
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import errors_logged, retry_on_error
from vllm_supervisor.util.waiting import in_thread, within

_CLEAN_UP_TIMEOUT = 3.0
_REAP_TIMEOUT = 60.0


class Slot:
    def __init__(
        self, new_services: Callable[[], Services], answer: Callable[[Event | BaseException], None]
    ) -> None:
        """`new_services` builds them for the setup that the slot's engine has at that time."""
        self._new_services = new_services
        self._services = services = new_services()
        self._revision = FIRST_REVISION
        self._has_checked_checkpoint = services.slot > 0
        self.launch = EngineLaunch(services, 0, Launch(services.spec.command))
        self._answer = answer
        self._effect: asyncio.Task[Event] | None = None

    def begin(self, effect: Task | Inject | Wake, number: int) -> None:
        """`number` is that of the launch that the effect concerns."""
        if isinstance(effect, Inject):
            return self.launch.inject(effect.drill)
        if isinstance(effect, Wake):
            return self.launch.wake()
        if isinstance(effect, Launch):
            familiar = self.launch.watch.observations.log.familiar
            self._follow_reload()
            self.launch = EngineLaunch(self._services, number, effect, familiar)
        if before := self._effect:
            before.cancel()
        self._effect = asyncio.create_task(self._carry_out(effect, number, before))
        return self._effect.add_done_callback(self._post_answer)

    def _follow_reload(self) -> None:
        service, slot = self._services.service(), self._services.slot
        if (revision := service.engines[slot].revision) != self._revision:
            self._revision, self._services = revision, self._new_services()
            self._has_checked_checkpoint = slot != service.primary_slot

    async def _carry_out(
        self, effect: Task, number: int, before: "asyncio.Task[Event] | None"
    ) -> Event:
        if before and not before.done():  # Its clean-up must not overlap this effect.
            await asyncio.wait([before], timeout=_CLEAN_UP_TIMEOUT)
        launch = self.launch
        match effect:
            case Launch():
                with errors_logged("the launch failed"):
                    await self._prepare(effect, number)
                    return await launch.run(self._services.service().history.usual_start)
                return Faulted(number, Symptom(Reason.EXITED, "the supervisor failed to launch it"))
            case Diagnose(symptom):
                return await launch.diagnose(symptom)
            case Observe():
                return await launch.observe()
            case Terminate():
                terminate = partial(launch.terminate, effect)
                return Terminated(number, await retry_on_error("the clean-up", terminate))
            case Wait(seconds):
                await asyncio.sleep(seconds)
                return BackoffOver(number)

    async def _prepare(self, effect: Launch, number: int) -> None:
        services = self._services
        if services.proxy:
            await services.proxy.let_failover_finish()
        if effect.spare_failure:
            services.spares.launch_failed(effect.spare_failure)
        with errors_logged("could not end what an earlier supervisor left"):
            for slot in (0, 1) if number == 1 else (services.slot,):
                await reap_leftovers(services.state_store, slot)
        if not self._has_checked_checkpoint:
            self._has_checked_checkpoint = True
            await services.diagnostics.check_checkpoint()
        # A launch can take the whole machine down, so its steps go to the disk first.
        with errors_logged("could not wait for the state and the devices"):
            await asyncio.gather(services.state_store.flush(), services.gpus.await_release())

    def _post_answer(self, task: "asyncio.Task[Event]") -> None:
        if task.cancelled():
            return
        if task is self._effect:
            self._answer(task.exception() or task.result())
        elif error := task.exception():
            log.error("internal_error", detail="a cancelled effect failed", exc_info=error)


async def reap_leftovers(state_store: StateStore, slot: int) -> None:
    """End the processes that a killed supervisor left running."""
    if (processes := state_store.processes[slot]) is None:
        return
    reap = partial(record.reap, processes, _REAP_TIMEOUT)
    if reaped := await within(2 * _REAP_TIMEOUT, in_thread(reap)):
        detail = f"killed what an earlier supervisor left running: {', '.join(reaped)}"
        log.warning("leftovers_reaped", detail=detail)
    state_store.save_processes(slot, None)
