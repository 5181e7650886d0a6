"""Connects the proxy to the state of the service, to the adapter and to the launches."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Protocol

from vllm_supervisor.core.command import Command
from vllm_supervisor.core.machine.events import CureConfirmed, Event
from vllm_supervisor.core.routing import Routing, route
from vllm_supervisor.core.service.state import ServiceState
from vllm_supervisor.daemon.spec import ServiceSpec
from vllm_supervisor.health.watch import LaunchWatch
from vllm_supervisor.model.records import Transition
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Target
from vllm_supervisor.process.leftovers import Leftovers
from vllm_supervisor.proxy import loras
from vllm_supervisor.proxy.context import ProxyContext
from vllm_supervisor.proxy.forwarding import Forwarding
from vllm_supervisor.proxy.replicas import Replicas
from vllm_supervisor.proxy.server import ProxyServer
from vllm_supervisor.proxy.upstream import Upstream
from vllm_supervisor.util.socket_file import PinnedSocket
from vllm_supervisor.util.tasks import errors_logged
from vllm_supervisor.util.waiting import in_thread, until, within

_LAST_ANSWERS_TIMEOUT = 1.0
_FAILOVER_TIMEOUT = 2.0
_FILE_TIMEOUT = 5.0


class WatchedLaunch(Protocol):
    watch: LaunchWatch

    @property
    def takes_lora_changes(self) -> bool: ...


class _EngineInSlot:
    def __init__(self, launch: Callable[[], WatchedLaunch], post: Callable[[Event], None]) -> None:
        self._launch = launch
        self._post = post

    @property
    def shows_failure(self) -> bool:
        observations = self._launch().watch.observations
        return observations.log.alarmed or observations.told_to_stop_at is not None

    @property
    def takes_lora_changes(self) -> bool:
        return self._launch().takes_lora_changes

    def probe_now(self) -> None:
        self._launch().watch.observations.alarm.set()

    async def completes_request(self, tokens: int) -> bool:
        prober = self._launch().watch.prober
        return prober is not None and await prober.completes_request(tokens)

    def confirm_cure(self, launch: int) -> None:
        self._post(CureConfirmed(launch))


class Proxy:
    def __init__(
        self,
        spec: ServiceSpec,
        service: ServiceState,
        launch_in: Callable[[int], WatchedLaunch],
        post: Callable[[Event], None],
    ) -> None:
        assert spec.adapter.proxy is not None
        self._spec = spec
        self._targets = [spec.in_slot(slot).target for slot in range(len(service.engines))]
        self.sockets = {n: PinnedSocket(t.uds) for n, t in enumerate(self._targets) if t.uds}
        self._support = support = spec.adapter.proxy
        self._launch_in = launch_in
        self._routing = Routing.first(service)
        engines = [
            (
                _EngineInSlot(partial(launch_in, slot), post),
                Upstream.of_engine(self.reach(slot, target)),
            )
            for slot, target in enumerate(self._targets)
        ]
        self._context = context = ProxyContext(
            spec.settings,
            self._routing,
            support.api(service.primary.command, spec.environ, spec.settings, {}),
            engines,
            Forwarding(support.trusted_proxies(spec.command, spec.environ)),
        )
        self.dispatcher = context.dispatcher
        self.loras = context.loras
        self.replicas = Replicas(context)
        self._server = ProxyServer(
            context, spec.public_target, support.tls(spec.command), spec.settings.proxy_buffer
        )

    def reach(self, slot: int, target: Target) -> Target:
        """Return the engine's target with a path that works even if its socket file is removed."""
        return replace(target, uds=self.sockets[slot].path) if target.uds else target

    def watch_replicas(self) -> None:
        self.replicas.watch(self._spec.settings.failover, self._spec.public_target)

    def configure(self, spec: ServiceSpec, service: ServiceState) -> None:
        """Take the spec of a reload that has succeeded."""
        self._spec = spec
        forwarding = Forwarding(self._support.trusted_proxies(spec.command, spec.environ))
        self._context.configure(spec.settings, forwarding)
        self._describe_api(service, service.current_slot)
        self.watch_replicas()

    def in_slot(self, command: Command, slot: int, settings: Settings) -> Command:
        """Return the command as it runs behind the proxy, in this slot."""
        support = self._support
        if slot:
            command = support.with_variables(command, dict(settings.standby_env))
        if settings.standby == "asleep":  # Both engines get this, so that they behave alike.
            command = support.able_to_sleep(command)
        placed: Command = support.at_target(command, self._targets[slot])
        return placed

    async def listen(self, slot: int) -> None:
        """Call this before each launch. It raises OSError if either address cannot be used."""
        await within(_FILE_TIMEOUT, in_thread(partial(self._prepare_files, slot)))
        await self._server.listen()

    def follow(self, service: ServiceState, slot: int, transition: Transition) -> None:
        """Requests follow the state machine even if the adapter raises an error."""
        before, self._routing = self._routing, self._route(service, transition)
        endpoint = self._routing.endpoint
        if endpoint and endpoint is not before.endpoint:  # Its version is known only now.
            self._describe_api(service, endpoint.slot)
        self._context.follow(self._routing, slot, transition)

    async def restore_loras(self, slot: int, spec: ServiceSpec) -> None:
        """`spec` is that of the launch, which in a reload may have another API key than ours."""
        timeout, key = (
            spec.settings.startup_stall_timeout,
            spec.target.admin_key or spec.target.api_key,
        )
        await loras.restore(self._context, slot, timeout, key, spec.secrets)

    async def drain(self, slot: int, exited: asyncio.Event, timeout: float) -> None:
        """Let requests finish, and cut the rest before the engine is told to stop.

        On some routes, vLLM reports a request that it aborts as complete.
        """
        await until(lambda: self.dispatcher.engines[slot].is_idle or exited.is_set(), timeout)
        self._context.links[slot].upstream.cut()

    async def let_failover_finish(self) -> None:
        """A launch takes processor time, so the answers that have just moved go first."""
        await until(lambda: not self.dispatcher.is_taking_up_requests, _FAILOVER_TIMEOUT)

    async def drain_replicas(self) -> bool:
        """The answers from replicas pass through us, so our exit would cut them."""
        timeout = self._spec.settings.drain_timeout
        is_idle = await until(lambda: not self.dispatcher.has_forwarded_requests, timeout)
        for upstream in self._context.replicas.values():
            upstream.cut()
        return is_idle

    async def finish(self) -> None:
        """Let the last refusals go out."""
        await until(lambda: not self._server.requests, _LAST_ANSWERS_TIMEOUT)
        await asyncio.sleep(0.02)
        self._server.close()

    def _describe_api(self, service: ServiceState, slot: int) -> None:
        with errors_logged("could not describe the new engine's API"):
            command, spec = service.engines[slot].command, self._spec
            facts = self._launch_in(slot).watch.observations.log.facts
            self._context.api = self._support.api(command, spec.environ, spec.settings, facts)

    def _route(self, service: ServiceState, transition: Transition) -> Routing:
        with errors_logged("could not tell whether the engine has the safest settings"):
            return route(self._routing, service, transition)
        # Without the last fault, the endpoint does not count as safest, so it refuses no request.
        return route(replace(self._routing, serving_fault=None), service, transition)

    def _prepare_files(self, slot: int) -> None:
        self._spec.folder.make(self._spec.folder.runtime_dir)
        for path in filter(None, (self._targets[slot].uds, self._spec.public_target.uds)):
            Leftovers.inherited(path).remove()  # A socket on which something listens is kept.
