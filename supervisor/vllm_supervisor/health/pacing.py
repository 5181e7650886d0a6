"""Decides when a serving engine needs a probe.

A probe takes a place in the batch, and its prompt delays every running answer. So none is sent
while clients receive tokens or the engine's counters move, unless something looks wrong.
"""

import asyncio
from collections.abc import Callable

from vllm_supervisor.health.context import HealthContext
from vllm_supervisor.health.core.progress import Sample, shows_work_for_clients
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.health.speed_meter import SpeedMeter
from vllm_supervisor.util.waiting import within

_SCRAPE_TIMEOUT = 2.0


class ProbePacer:
    def __init__(
        self, context: HealthContext, observations: Observations, prober: Prober, meter: SpeedMeter
    ) -> None:
        self._context = context
        self._traffic = context.traffic
        self._observations = observations
        self._prober = prober
        self._meter = meter
        self._clock = asyncio.get_running_loop().time
        self._sample: Sample | None = None
        self._probes_since_sample = 0
        self._busy_at: float | None = None
        """When the engine last made progress, if it had more to do and has shown none since."""

    @property
    def delivered_at(self) -> float:
        """One data-parallel engine's tokens say nothing of another, so there they do not count."""
        return self._traffic.delivered_at if self._traffic and self._prober.engine is None else 0.0

    def take_gap(self) -> float:
        """Return the longest pause that a stream has had since the last call."""
        if self._traffic is None:
            return 0.0
        gap, self._traffic.longest_gap = self._traffic.longest_gap, 0.0
        return gap

    def take_stall(self) -> float:
        """Return for how long the engine has stood still with work to do, before this probe."""
        busy_at, self._busy_at = self._busy_at, None
        return 0.0 if busy_at is None else self._clock() - busy_at

    async def until_probe_is_needed(self, pause: float, on_progress: Callable[[], None]) -> None:
        """Call this after each probe. It waits for `pause`, and then while there is progress."""
        # An engine that finishes its work in a long pause gets a short one. Together they make
        # one probe-interval, so the probe after the last work comes no later than that.
        interval = self._context.settings.probe_interval
        long_pause, short_pause = 0.75 * interval, 0.25 * interval
        began = looked_at = self._clock()
        self._probes_since_sample += 1
        self._busy_at = None
        bookmark = 0
        while True:
            await asyncio.sleep(pause)
            has_failed_a_client = self._traffic and self._traffic.error_at > began
            if (
                self._observations.log.alarmed
                or self._observations.told_to_stop_at
                or has_failed_a_client
            ):
                return
            since, looked_at, position = (
                looked_at,
                self._clock(),
                self._observations.reader.position,
            )
            if self.delivered_at > since:
                self._sample, self._busy_at = None, self.delivered_at
                pause = max(short_pause, self.delivered_at + long_pause - looked_at)
            else:
                before, probes = self._sample, self._probes_since_sample
                self._sample = sample = await within(_SCRAPE_TIMEOUT, self._meter.sample())
                self._probes_since_sample = 0
                if sample is None:
                    return
                is_busy = any(engine.running for engine in sample.engines.values())
                if not is_busy:
                    self._busy_at = None
                if before is None and is_busy:  # It takes a second sample to tell.
                    pause = short_pause
                    continue
                if before is None or not shows_work_for_clients(before, sample, probes):
                    return
                self._busy_at = looked_at if is_busy else None
                pause = long_pause if is_busy else short_pause
            on_progress()
            self._context.on_probe_skipped()
            self._observations.worked_since(bookmark)
            bookmark = position
