"""Watches one HTTP engine until there is proof of a fault.

Each loop below gathers one kind of evidence at its own pace, so a request or a read of /proc that
never returns holds up nothing else. A loop that fails is started again by itself, and the evidence
stays. The core judges the evidence; log text only hastens a probe.
"""

import asyncio
from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, NoReturn

from vllm_supervisor.health.context import HealthContext, Reports
from vllm_supervisor.health.core.hang import HangDetector
from vllm_supervisor.health.core.output import is_degenerate
from vllm_supervisor.health.core.probes import HEALTHY_RESULTS, ProbeVerdict
from vllm_supervisor.health.core.stall import StallDetector
from vllm_supervisor.health.observations import Observations
from vllm_supervisor.health.pacing import ProbePacer
from vllm_supervisor.health.prober import Prober
from vllm_supervisor.health.speed_meter import SpeedMeter
from vllm_supervisor.health.ticker import Ticker
from vllm_supervisor.model.names import ProbeResult
from vllm_supervisor.model.records import Symptom
from vllm_supervisor.process import activity
from vllm_supervisor.util.client import Client
from vllm_supervisor.util.log import log
from vllm_supervisor.util.tasks import retry_on_error
from vllm_supervisor.util.waiting import cancel, first_of, in_thread, within

_EAGER_POLL = 0.1
_POLLS_PER_ALARM = 30
_MOST_PROBES = 3


class _Bookmark(NamedTuple):
    """What had been logged, here and on the followers, when a probe was sent."""

    position: int
    alarms_elsewhere: tuple[int, ...]


class HealthMonitor:
    def __init__(
        self,
        context: HealthContext,
        observations: Observations,
        client: Client,
        prober: Prober,
        environ: Mapping[str, str],
        reports: Reports,
    ) -> None:
        self._context = context
        self._observations = observations
        self._client = client
        self._prober = prober
        self._meter = SpeedMeter(context, prober, reports.speed)
        self._pacer = ProbePacer(context, observations, prober, self._meter)
        self._environ = environ
        self._reports = reports
        self._judge = ProbeVerdict(context.listens_only_when_ready)
        self._detector: HangDetector | None = None
        self._stalls = StallDetector(precision=2 * self._look_every)
        self._probe_now = asyncio.Event()
        self._reported_problem = ""
        self._alarms_elsewhere = context.leader.alarms if context.leader else ()
        self._alarms_outlived: tuple[int, ...] = ()
        """The alarms of each follower, and those of them after which a probe has passed."""
        self._rank_failed = asyncio.Event()
        self._rounds: dict[str, _Bookmark] = {}

    @property
    def _hang_timeout(self) -> float:
        return self._context.settings.hang_timeout

    @property
    def _look_every(self) -> float:
        return min(1.0, self._hang_timeout / 8)

    async def until_fault(self, shim: int) -> Symptom:
        return await first_of(
            retry_on_error("the probe", self._probe),
            retry_on_error("the check after a fatal line", self._answer_alarms),
            retry_on_error("the hang timer", self._time_hang),
            retry_on_error("the reading of the engine's metrics", self._follow_metrics),
            retry_on_error("the check of the engine's loop", self._check_loop),
            retry_on_error("the search for compilers", partial(self._look_for_compilers, shim)),
            retry_on_error("the search for clients", partial(self._look_for_clients, shim)),
            retry_on_error("the check of the compile caches", self._look_at_compile_caches),
            retry_on_error("the check of the output", self._check_output),
            retry_on_error("the measuring of the speed", self._meter.measure),
        )

    async def _probe(self) -> Symptom:
        """Keep a probe going. If it is slow, send another, in case an idle engine has lost it."""
        loop = asyncio.get_running_loop()
        probes: set[asyncio.Task[ProbeResult]] = set()
        try:
            while True:
                self._probe_now.clear()
                if self._detector is None:
                    self._prober.timeout = self._hang_timeout
                    cap = self._context.settings.max_hang_timeout
                    self._detector = HangDetector(self._hang_timeout, cap, self._prober.engine)
                    self._detector.begin_earlier(self._pacer.take_stall())
                is_only_queued = self._detector.without_progress < self._hang_timeout / 4
                if not probes or (len(probes) < _MOST_PROBES and not is_only_queued):
                    probes.add(loop.create_task(self._probe_once()))
                done, probes = await asyncio.wait(
                    probes, timeout=self._hang_timeout / 2, return_when=asyncio.FIRST_COMPLETED
                )
                results = [task.result() for task in done]
                for result in results:
                    if symptom := self._judge_probe(result):
                        return symptom
                if results:
                    await self._pause_after(results[-1])
        finally:
            await cancel(*probes)

    async def _probe_once(self) -> ProbeResult:
        clock = asyncio.get_running_loop().time
        began, engine = clock(), self._prober.engine
        bookmark = _Bookmark(self._observations.reader.position, self._alarms_elsewhere)
        try:
            result = await self._prober.probe()
        except Exception:
            self._detector = None  # A probe that we failed to make says nothing of the engine.
            raise
        if self._observations.has_served or result is not ProbeResult.REFUSED:
            self._context.on_probe(result, clock() - began)
            self._report_problem(result)
        if result in HEALTHY_RESULTS:
            self._detector = None
            self._clear_errors(engine, bookmark)
        return result

    def _clear_errors(self, engine: str | None, bookmark: _Bookmark) -> None:
        """Data-parallel engines are probed in turn, so only a whole round clears an error."""
        if engine is not None:
            earlier = self._rounds.get(engine, _Bookmark(0, self._alarms_outlived))
            self._rounds[engine], bookmark = bookmark, earlier
        if bookmark.alarms_elsewhere != self._alarms_outlived:
            self._alarms_outlived = bookmark.alarms_elsewhere
            self._reports.alarms_outlived(bookmark.alarms_elsewhere)
        self._observations.answered_probe(bookmark.position)

    async def _pause_after(self, result: ProbeResult) -> None:
        interval = self._context.settings.probe_interval
        if result is ProbeResult.REFUSED:
            interval = min(interval, _EAGER_POLL)  # It is starting, and that is downtime.
        elif result not in HEALTHY_RESULTS and self._observations.has_served:
            interval = min(interval, self._look_every)
        await asyncio.sleep(
            min(interval, _EAGER_POLL)
        )  # A client can set off any number of alarms.
        if self._observations.has_served and result in {ProbeResult.PASSED, ProbeResult.UNANSWERED}:
            quiet = self._pacer.until_probe_is_needed(interval - _EAGER_POLL, self._note_progress)
            await first_of(self._probe_now.wait(), quiet)
        else:
            await within(interval - _EAGER_POLL, self._probe_now.wait())

    def _note_progress(self) -> None:
        self._detector = None

    async def _answer_alarms(self) -> Symptom:
        """After a fatal line, /health takes a moment to turn 503. Stop once a probe passes."""
        while True:
            await self._observations.alarm.wait()
            self._observations.alarm.clear()
            self._probe_now.set()
            for _ in range(_POLLS_PER_ALARM):
                if symptom := self._judge_probe(await within(1, self._prober.check_health())):
                    return symptom
                await asyncio.sleep(_EAGER_POLL)
                if not self._observations.log.alarmed:
                    break

    async def _time_hang(self) -> Symptom:
        ticker = Ticker(self._look_every / 2)
        while True:
            delivered_at = self._pacer.delivered_at
            elapsed = await ticker.tick()
            if self._detector and self._pacer.delivered_at != delivered_at:
                self._detector.see_delivery()
            is_watching = not (self._context.is_paused() or self._client.has_shortage)
            self._follow_ranks()
            # A start has its own timer.
            if self._observations.has_served and self._detector and is_watching:
                self._detector.advance(elapsed)
                if symptom := self._judge_hang(self._detector):
                    return symptom
            self._judge_stall(is_watching)

    def _follow_ranks(self) -> None:
        leader = self._context.leader
        if leader and leader.alarms != self._alarms_elsewhere:
            self._alarms_elsewhere = leader.alarms
            self._probe_now.set()
        counts = zip_longest(self._alarms_elsewhere, self._alarms_outlived, fillvalue=0)
        is_new = any(count > outlived for count, outlived in counts)
        if is_new or self._observations.log.has_collective_error:
            self._rank_failed.set()
        else:
            self._rank_failed.clear()

    def _judge_hang(self, detector: HangDetector) -> Symptom | None:
        if self._rank_failed.is_set():
            return detector.verdict_after_error(self._context.longest_gap()) or detector.verdict()
        return detector.verdict()

    def _judge_stall(self, is_watching: bool) -> None:
        """In a pause no stall begins and nothing is learned, but a stall can end."""
        context, stalls, in_stream = self._context, self._stalls, self._pacer.take_gap()
        if not context.is_serving() or (timeout := context.stall_timeout()) is None:
            return
        was_stalled = stalls.is_stalled
        gap = stalls.see(self._detector, timeout, in_stream) * is_watching
        if stalls.is_stalled and not was_stalled:
            self._reports.stall(stalls.without_progress)
        elif not stalls.is_stalled and (was_stalled or gap > context.longest_gap()):
            self._reports.progress(gap)

    async def _follow_metrics(self) -> NoReturn:
        """While a probe is overdue, the counters tell a full queue from a hang."""
        overdue: HangDetector | None = None
        bookmark = 0
        while True:
            await asyncio.sleep(self._look_every)
            detector, overdue = (overdue if overdue is self._detector else None), self._detector
            if detector is None or (detector.is_delivering and not self._observations.log.alarmed):
                continue
            position = self._observations.reader.position
            if sample := await self._prober.sample():
                if detector.see_metrics(sample) and (
                    sample.has_stats or self._observations.has_served
                ):
                    # One data-parallel engine's progress does not clear another's fatal line.
                    is_alone = sample.has_stats and len(sample.engines) == 1
                    self._observations.worked_since(bookmark if is_alone else 0)
                bookmark = position

    async def _check_loop(self) -> NoReturn:
        while True:
            detector = await self._until_probe_is_overdue()
            if await self._prober.is_loop_alive():
                detector.note_activity()

    async def _look_for_compilers(self, shim: int) -> NoReturn:
        while True:
            detector = await self._until_probe_is_overdue()
            if (await in_thread(partial(activity.usage, shim))).compiler_running:
                detector.note_compiler()

    async def _look_for_clients(self, shim: int) -> NoReturn:
        while True:
            detector = await self._until_probe_is_overdue()
            if traffic := self._context.traffic:
                detector.clients_waiting = traffic.has_unseen_work
            elif not detector.has_stats:
                look = partial(activity.has_other_clients, shim, self._context.target)
                detector.clients_waiting = await in_thread(look)

    async def _look_at_compile_caches(self) -> NoReturn:
        while True:
            detector = await self._until_probe_is_overdue()
            stamp = await in_thread(
                partial(activity.compile_cache_stamp, self._context.footprint, self._environ)
            )
            detector.see_compile_caches(stamp)

    async def _check_output(self) -> NoReturn:
        judge, prober = self._context.output_check, self._prober
        while True:
            settings = self._context.settings
            if not (self._context.is_serving() and prober.route_path):
                await asyncio.sleep(settings.probe_interval)
                continue
            text = await prober.greedy_answer()
            if text is not None and is_degenerate(text):
                text = await prober.greedy_answer()  # Batching can change even a greedy answer.
            sample = await prober.sample()
            problem = judge.judge(text, sample.corrupted if sample else None)
            if problem or text is not None:
                self._reports.output(problem)
            await asyncio.sleep(settings.output_check_interval)

    async def _until_probe_is_overdue(self) -> HangDetector:
        """After the error of a rank, the signs of activity are needed before the short proof."""
        while True:
            is_urgent = await within(self._hang_timeout / 12, self._rank_failed.wait())
            await asyncio.sleep(self._look_every if is_urgent else 0)
            overdue_after = 0 if is_urgent else self._hang_timeout / 6
            if self._detector and self._detector.without_progress >= overdue_after:
                return self._detector

    def _judge_probe(self, result: ProbeResult | None) -> Symptom | None:
        if result is None:
            return None
        observations = self._observations
        return self._judge.judge(
            result, serving=observations.has_served, start_failed=observations.log.start_failed
        )

    def _report_problem(self, result: ProbeResult) -> None:
        problem = self._prober.problem
        if problem and problem != self._reported_problem and self._prober.route_path is None:
            self._reported_problem = problem
            risk = ", so a hang would go unnoticed" if result is ProbeResult.SHALLOW else ""
            log.warning("probe_problem", detail=f"probing {self._context.target}: {problem}{risk}")
