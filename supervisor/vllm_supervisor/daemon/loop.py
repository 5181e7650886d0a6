"""The daemon's one queue of events, and the loop that reads it.

Signals, admin commands, watchers and timers post events. The core turns each one into decisions:
records for the reports, and effects, which run as tasks and post further events.
"""

import asyncio
import signal
from dataclasses import dataclass
from functools import partial

from vllm_supervisor.admin import control
from vllm_supervisor.admin.routes import Routes
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    DrillAsked,
    Exit,
    PauseAsked,
    ResumeAsked,
    StopAsked,
)
from vllm_supervisor.core.machine.table import Drop, Dropped
from vllm_supervisor.core.service import reloading, step
from vllm_supervisor.core.service.events import CheckRoom, CordonAsked, RoomChecked, ServiceEvent
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.core.service.turn import Decision
from vllm_supervisor.daemon import background, identity, room
from vllm_supervisor.daemon.group import GroupNode, group_of
from vllm_supervisor.daemon.launch import EngineLaunch, Services
from vllm_supervisor.daemon.operator_state import OperatorStateKeeper
from vllm_supervisor.daemon.reloader import Reloader, Revision
from vllm_supervisor.daemon.reporting import Reporters
from vllm_supervisor.daemon.slot import Slot
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.daemon.wiring import Wiring, open_state_store
from vllm_supervisor.engines.registry import STEP_NAMES
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.names import Drill, Reason
from vllm_supervisor.process.engine import raise_descriptor_limit
from vllm_supervisor.process.output import Console
from vllm_supervisor.report.log import copy_events_to
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.report.webhook import Webhook
from vllm_supervisor.storage.store import StateStore
from vllm_supervisor.util import tasks
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import errors_logged
from vllm_supervisor.util.waiting import first_of, in_thread, within

_REPEATED_SIGNAL_WITHIN = 0.25
# If an orchestrator is to restart us, every second before the exit is downtime.
_HANDOVER_TIMEOUT = 3.0
_FILE_TIMEOUT = 5.0


@dataclass(frozen=True)
class _Asked:
    """An event whose sender waits to hear whether it was taken."""

    event: ServiceEvent
    rejection_reason: "asyncio.Future[str | None]"


async def supervise(spec: ServiceSpec, console: Console) -> ExitCode:
    raise_descriptor_limit()
    state_store, digests = await asyncio.gather(open_state_store(spec), _read_digests(spec))
    if state_store.logs:
        copy_events_to(state_store.logs.add_event)
    return await Daemon(Revision(spec, state_store.key, digests), console, state_store).run()


async def _read_digests(spec: ServiceSpec) -> dict[str, str | None]:
    with errors_logged("could not read the config files"):
        read = in_thread(partial(identity.digests_of, spec.config_files))
        return await within(_FILE_TIMEOUT, read) or {}
    return {}


class Daemon:
    def __init__(self, revision: Revision, console: Console, state_store: StateStore) -> None:
        self._spec = spec = revision.spec
        """The spec of the last good setup."""
        self._console = console
        self._state_store = state_store
        self._loop = loop = asyncio.get_running_loop()
        # The queue needs no limit, because its reader waits for nothing else.
        self._events: asyncio.Queue[ServiceEvent | _Asked | BaseException] = asyncio.Queue()
        history, group = state_store.history, group_of(spec)
        first = step.begin(spec.settings, spec.command, history, loop.time(), group)
        assert first.transition is not None
        self._first, self._service = first, first.service
        webhook = Webhook(spec.settings.webhook)
        self._status = status = StatusStore(
            first.transition,
            first.service,
            clock=loop.time,
            engine_in=lambda slot: self._launch_in(slot).view,
            dropped_bytes=lambda: console.dropped,
            store_errors=lambda: state_store.errors,
            webhook_failures=lambda: webhook.failures,
            hidden=spec.secrets,
            step_names=STEP_NAMES,
        )
        status.engine_name = spec.adapter.name
        post = self._events.put_nowait
        self._wiring = wiring = Wiring(
            spec, console, state_store, status, lambda: self._service, self._launch_in, post
        )
        self._proxy, self._spares = wiring.proxy, wiring.spares
        self._reloader = Reloader(
            revision, status, wiring.children, self._has_room, self._run_admin_command
        )
        status.command = self._reloader.command_status
        self._slots = [
            Slot(partial(self._services_for, slot), post) for slot in range(len(wiring.gpus))
        ]
        self._reporters = Reporters(
            spec, status, state_store, webhook, lambda slot: self._launch_in(slot).evidence
        )
        self._operator_state = OperatorStateKeeper(state_store, post)
        self._routes = Routes(status)
        self._node = group and GroupNode(
            spec, status, post, self._deliver, lambda: self._launch_in(0).watch.activity
        )
        self._ignore_signals_until = 0.0
        self._signalled = asyncio.Event()

    async def run(self) -> ExitCode:
        await self._refuse_what_cannot_work()
        self._listen_for_signals()
        for warning in self._spec.warnings:
            log.warning("caveat", detail=warning)
        self._operator_state.restore()
        self._start_background_tasks()
        decisions = [self._first]
        while not isinstance(ending := self._apply(decisions), Exit):
            decisions = await self._next_decisions()
        if self._node:
            await self._node.finish()
        await self._spares.close()
        if self._proxy:
            self._signalled.clear()
            await first_of(self._proxy.drain_replicas(), self._signalled.wait())
        code = await self._finish(ending.code)
        if self._proxy:
            await self._proxy.finish()
        return code

    def _launch_in(self, slot: int) -> EngineLaunch:
        return self._slots[slot].launch

    def _services_for(self, slot: int) -> Services:
        revision = self._reloader.revisions[self._service.engines[slot].revision]
        return self._wiring.services(revision.spec, slot)

    def _apply(self, decisions: list[Decision]) -> Exit | None:
        """Nothing here waits, so no request sees the moment between a fault and its failover."""
        self._follow_reload(decisions[-1].service)
        if self._node:
            self._node.follow(decisions[-1].service)
        for decision in decisions:
            service, slot, effect, transition = decision
            self._reporters.report(decision)
            if transition:
                self._operator_state.follow(service, transition)
            if self._proxy and transition:
                self._proxy.follow(service, slot, transition)
            if isinstance(effect, Exit):
                return effect
            if isinstance(effect, CheckRoom):
                tasks.start("the check for room", partial(self._check_room, slot))
            elif effect is not None:
                self._slots[slot].begin(effect, service.engines[slot].launch)
            if transition and transition.reason in {Reason.STALLED, Reason.STALL_ENDED}:
                with errors_logged("could not prepare for the next launch"):
                    self._follow_stall()
        return None

    def _follow_reload(self, service: ServiceState) -> None:
        """Hand out the spec of a reload that has succeeded, before any request meets its engine."""
        spec, key, _ = self._reloader.revisions[service.setup.revision]
        if spec is self._spec:
            return
        had_spare, self._spec = self._spec.has_spare, spec
        self._reloader.note_new_setup()
        with errors_logged("could not apply the settings of a reload"):
            self._state_store.configure(spec.settings, key, service.setup)
            self._reporters.configure(spec)
            if self._proxy:
                self._proxy.configure(spec, service)
            self._spares.configure(spec.has_spare, spec.environ)
            if had_spare != spec.has_spare and (command := self._wiring.active_command()):
                self._spares.keep_ready(command)

    def _follow_stall(self) -> None:
        """If no other engine has taken over, the next launch is what the clients will wait for."""
        if (active := self._service.active) is None or not self._spec.relaunches:
            return
        command = self._launch_in(self._service.current_slot).command
        (self._spares.expect_launch if active.is_stalled else self._spares.keep_ready)(command)

    async def _next_decisions(self) -> list[Decision]:
        while True:
            item = await self._events.get()
            if isinstance(item, BaseException):
                raise item
            event = item.event if isinstance(item, _Asked) else item
            result = step.step(self._service, event, self._loop.time())
            if isinstance(item, _Asked) and not item.rejection_reason.done():
                reason = result.detail if isinstance(result, Dropped) else None
                item.rejection_reason.set_result(reason)
            if not isinstance(result, Dropped):
                self._service = result[-1].service
                return result
            if result.why is Drop.LATE:
                self._status.late_events += 1
            elif result.why is Drop.ILLEGAL:
                log.error("internal_error", detail=f"dropped an event: {result.detail}")

    async def _run_admin_command(self, command: AdminCommand) -> str | None:
        """Return None once the command has been carried out, or else the reason why not."""
        # The state machine learns of a reload only after its checks.
        if self._status.reloads.is_running and isinstance(
            command, reloading.MUST_WAIT_FOR_A_RELOAD
        ):
            return reloading.IN_PROGRESS
        cannot_see_hang = self._service.active and not self._status.engine().probe_route
        if command == DrillAsked(Drill.HANG) and cannot_see_hang:
            return "no probe runs the model, so a hang would go unnoticed"
        why = await self._deliver(command)
        if isinstance(command, CordonAsked | PauseAsked | ResumeAsked):
            await self._state_store.flush()  # A restart that follows at once must find it.
        return why

    async def _deliver(self, event: ServiceEvent) -> str | None:
        asked = _Asked(event, self._loop.create_future())
        self._events.put_nowait(asked)
        return await asked.rejection_reason

    def _stop(self) -> None:
        """Unlike a second signal, a second `stop` does not cut the drain short."""
        if not self._service.is_stopping:
            self._events.put_nowait(StopAsked("`stop`", is_command=True))

    async def _refuse_what_cannot_work(self) -> None:
        if self._spec.settings.standby != "asleep":
            return
        if why := await room.why_sleep_cannot_work(self._spec, self._wiring.gpus[0]):
            raise UsageError(f"standby: asleep cannot work here, because {why}")

    async def _check_room(self, slot: int) -> None:
        # If the other engine has just failed, the check will be asked for again.
        if active := self._launch_in(1 - slot).running:
            shortage = await room.shortage(self._spec, active, self._wiring.gpus[slot])
            self._events.put_nowait(RoomChecked(shortage))

    async def _has_room(self) -> bool:
        slot = self._service.active_slot
        if self._spec.settings.standby != "awake" or slot is None:
            return False
        active, gpus = self._launch_in(slot).running, self._wiring.gpus[1 - slot]
        return active is not None and await room.shortage(self._spec, active, gpus) is None

    async def _finish(self, code: ExitCode) -> ExitCode:
        """Let the reports go out. A stop signal in the meantime makes the exit code 0."""

        async def until_reported() -> ExitCode:
            reported = asyncio.gather(self._reporters.finish(code), self._routes.await_scrape())
            has_given_up = self._service.primary.has_given_up
            await (reported if has_given_up else within(_HANDOVER_TIMEOUT, reported))
            return code

        async def until_stopped() -> ExitCode:
            while not self._service.is_stopping:
                await self._next_decisions()
            return ExitCode.OK

        if code is not ExitCode.OK and await first_of(until_reported(), until_stopped()) is code:
            return code
        await self._reporters.finish(ExitCode.OK)
        return ExitCode.OK

    def _start_background_tasks(self) -> None:
        spec, console, post = self._spec, self._console, self._events.put_nowait
        actions = control.Actions(
            config=lambda: self._spec.config_document,
            run_command=self._run_admin_command,
            begin_reload=self._reloader.begin,
            cancel_reload=self._reloader.cancel,
            stop=self._stop,
        )
        serve_control = partial(control.serve, spec.folder, self._status, actions)
        tasks.start("the routes", partial(self._routes.serve, spec.admin_address))
        tasks.start("the control socket", serve_control)
        tasks.start("the clock", partial(background.tick, lambda: self._service.settings, post))
        tasks.start("the watch of the config files", self._reloader.watch_files)
        tasks.start("the report of lost output", partial(background.report_drops, console))
        tasks.start("the trimming of the heap", background.trim_heap)
        if self._proxy and self._service.has_standby:
            see = self._proxy.dispatcher.seen
            tasks.start("the report of traffic", partial(background.report_traffic, see, post))
        if self._proxy:
            self._proxy.watch_replicas()
        if self._node:
            self._node.start(self._state_store)
        self._reporters.start()

    def _listen_for_signals(self) -> None:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup ignores it.
            numbers.append(signal.SIGHUP)
        for number in numbers:
            self._loop.add_signal_handler(number, self._on_signal, number)

    def _on_signal(self, number: signal.Signals) -> None:
        # `timeout`, and wrappers that forward Ctrl-C, deliver one request twice.
        if self._loop.time() >= self._ignore_signals_until:
            self._ignore_signals_until = self._loop.time() + _REPEATED_SIGNAL_WITHIN
            self._events.put_nowait(StopAsked(number.name))
            self._signalled.set()
