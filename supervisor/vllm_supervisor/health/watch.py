"""Watches one launch, first while it starts and then while it serves."""

import asyncio
import math
import socket
from collections.abc import Mapping
from functools import partial
from typing import NoReturn

from vllm_supervisor.core.group.messages import REPORT_EVERY, Activity
from vllm_supervisor.health import unprobed
from vllm_supervisor.health.context import HealthContext, Reports
from vllm_supervisor.health.core.startup import StartupClock
from vllm_supervisor.health.monitor import HealthMonitor
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.health.ticker import Ticker
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.model.target import Target, WireProtocol
from vllm_supervisor.process import activity
from vllm_supervisor.util.client import Client
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import retry_on_error
from vllm_supervisor.util.waiting import first_of, in_thread, until


class LaunchWatch:
    def __init__(
        self,
        context: HealthContext,
        observations: Observations,
        environ: Mapping[str, str],
        reports: Reports,
    ) -> None:
        self.observations = observations
        self.prober: Prober | None = None
        self._context = context
        self._environ = environ
        self._reports = reports
        self._client: Client | None = None
        self._longest_stall = math.inf
        self._clock = StartupClock(*self._timeouts)

    @property
    def activity(self) -> Activity:
        return Activity(self._clock.signs, self.observations.engine_errors)

    @property
    def _timeouts(self) -> tuple[float, float]:
        settings = self._context.settings
        return settings.startup_timeout, min(settings.startup_stall_timeout, self._longest_stall)

    async def until_fault(self, shim: int, longest_stall: float, port_was_taken: bool) -> Symptom:
        """`longest_stall` can only shorten startup-stall-timeout."""
        self._longest_stall = longest_stall
        clock, every = self._clock, min(2.0, min(self._timeouts) / 8)
        return await first_of(
            retry_on_error("the start-up timer", partial(self._time_the_start, clock, every)),
            retry_on_error("the reading of /proc", partial(self._follow_usage, shim, clock, every)),
            retry_on_error("the watch", partial(self._monitor, shim, port_was_taken)),
        )

    async def until_next_fault(self, shim: int) -> Symptom:
        """Watch an engine that has failed. Return only if it serves again and then fails again."""
        context = self._context
        if context.target.protocol is not WireProtocol.HTTP:
            if context.follower is None:
                await _for_ever()
            await self._until_group_serves()
        while True:
            symptom = await retry_on_error("the watch", partial(self._monitor, shim, False))
            if self._context.is_serving():
                return symptom
            await asyncio.sleep(self._context.settings.probe_interval)

    async def _time_the_start(self, clock: StartupClock, every: float) -> Symptom:
        ticker = Ticker(every)
        while True:
            elapsed = await ticker.tick()
            clock.timeout, clock.stall_timeout = self._timeouts  # A reload may have changed them.
            if (novelty := self.observations.reader.novelty) is None:
                await _for_ever()
            leader = self._context.leader
            clock.see_output(novelty.count + (leader.progress if leader else 0))
            if self._is_timing_start:
                clock.advance(elapsed)
            is_alone = self._is_headless and self._context.follower is None
            if is_alone and unprobed.seems_started(self.observations, clock):
                self.observations.worked_since(0)
            elif symptom := clock.verdict():
                return symptom

    @property
    def _is_timing_start(self) -> bool:
        follower, has_shortage = self._context.follower, self._client and self._client.has_shortage
        # Without its leader, a headless node that has met the others cannot know if they serve.
        may_serve = self._is_headless and unprobed.has_met_others(self.observations)
        is_left_to_leader = follower and (may_serve or follower.leader_times_start)
        return not (self._context.is_paused() or has_shortage or is_left_to_leader)

    @property
    def _is_headless(self) -> bool:
        return self._context.target.protocol is WireProtocol.HEADLESS

    async def _until_group_serves(self) -> None:
        """A node that cannot be probed serves when the leader's probe has passed."""
        await until(lambda: (follower := self._context.follower) and follower.group_serves)
        self.observations.worked_since(self.observations.reader.position)

    async def _follow_leader(self) -> NoReturn:
        """An error that the engine has outlived must not be blamed for a later fault."""
        observations = self.observations
        if self._context.follower and not observations.has_served:
            await self._until_group_serves()
        while follower := self._context.follower:
            is_outlived = 0 < observations.engine_errors == follower.alarms_outlived
            if is_outlived and observations.log.has_engine_error and follower.group_serves:
                observations.worked_since(observations.last_error_at)
            await asyncio.sleep(REPORT_EVERY)
        await _for_ever()

    async def _follow_usage(self, shim: int, clock: StartupClock, every: float) -> NoReturn:
        """This runs apart from the timer, which must go on even if /proc blocks."""
        while not self.observations.has_served:
            await asyncio.sleep(every)
            answers = self.prober is not None and self.prober.has_answered
            clock.see_usage(await in_thread(partial(activity.usage, shim, disk_only=answers)))
        await _for_ever()

    async def _monitor(self, shim: int, port_was_taken: bool) -> Symptom:
        context, target = self._context, self._context.target
        if port_was_taken:
            log.warning("address_in_use", detail=f"something already listens on {target}")
        # Another server's answers must not count as ours, and it must not get our key.
        if port_was_taken or target.protocol is WireProtocol.GRPC:
            await _until_listening(shim, target)
        if target.protocol is WireProtocol.GRPC:
            self.observations.worked_since(0)
        if target.protocol is not WireProtocol.HTTP:
            watch = partial(unprobed.until_fault, self.observations, shim, context.footprint)
            return await first_of(watch(), self._follow_leader())
        self._client = client = Client(context.probe_target)
        try:
            self.prober = context.new_prober(client, target, context.settings.hang_timeout)
            monitor = HealthMonitor(
                context,
                self.observations,
                client,
                self.prober,
                self._environ,
                self._reports,
            )
            return await monitor.until_fault(shim)
        finally:
            await client.close()


async def accepts_connections(target: Target) -> bool:
    def connect() -> None:
        if target.uds:
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(1)
                connection.connect(target.uds)
        else:
            socket.create_connection(target.address.dialable(), timeout=1).close()

    if target.protocol is WireProtocol.HEADLESS:
        return False
    try:
        await in_thread(connect)
    except (OSError, UnicodeError, RuntimeError):
        return False
    return True


async def _until_listening(shim: int, target: Target) -> None:
    """Wait until our engine listens, or until the process that held its address has left."""
    while not await in_thread(partial(activity.is_listening, shim, target)):
        if target.protocol is WireProtocol.HTTP and not await accepts_connections(target):
            return
        await asyncio.sleep(0.5)


async def _for_ever() -> NoReturn:
    while True:
        await asyncio.Event().wait()
