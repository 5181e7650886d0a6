"""Exports the status store as Prometheus metrics.

Every label has a fixed set of values, and every series exists from the first scrape. A collector
builds the metrics at each scrape. We do not use prometheus-client's own counters, because it would
write them into vLLM's folder when PROMETHEUS_MULTIPROC_DIR is set.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import accumulate, product

from prometheus_client import generate_latest
from prometheus_client.core import (
    CollectorRegistry,
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from vllm_supervisor import __version__
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.group import Rejection
from vllm_supervisor.model.names import (
    Drill,
    Fallback,
    Phase,
    ProbeResult,
    Reason,
    ReloadState,
    RequestOutcome,
    SpareState,
    StandbyState,
    StartupPhase,
    State,
)
from vllm_supervisor.report import group
from vllm_supervisor.report.store import Histogram, StatusStore

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "vllm_supervisor_"


def render(store: StatusStore) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatusCollector(store))
    return generate_latest(registry)


class _StatusCollector(Collector):
    def __init__(self, store: StatusStore) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        store, latest = self._store, self._store.latest
        yield _gauge(
            "build_info",
            "The label holds the supervisor's version.",
            "version",
            {(__version__,): 1},
        )
        yield _gauge("ready", "The value is 1 while the engine is serving.", "", {(): store.ready})
        yield _gauge(
            "state",
            "The value is 1 for the engine's current state.",
            "state",
            {(s,): s is latest.state for s in State},
        )
        yield _gauge(
            "startup_phase",
            "The value is 1 for the phase that the current start has reached.",
            "phase",
            {(phase,): phase is store.startup_phase for phase in StartupPhase},
        )
        yield _gauge(
            "degraded",
            "The value is 1 for each step that changes the command of the current launch.",
            "step",
            {(step,): step in latest.steps for step in store.step_names},
        )
        yield _gauge(
            "probe_exercises_model",
            "The value is 1 while probes run the model. At 0, a hang would not be detected.",
            "",
            {(): store.ready and store.engine().probe_route is not None},
        )
        yield _gauge(
            "startup_phase_seconds",
            "The time that the latest start spent in each phase.",
            "phase",
            {(phase,): store.engine().phase_seconds.get(phase, 0) for phase in StartupPhase},
        )
        yield _gauge(
            "last_fault",
            "The value is 1 for the kind of the last fault.",
            "kind",
            {(kind,): kind is store.last_kind for kind in FaultKind},
        )
        yield from _failover_metrics(store)
        yield from _group_metrics(store)
        yield from _operator_metrics(store)
        instance = store.instance
        ratio = cost.ratio if (cost := instance.cost) else math.nan
        yield _gauge(
            "speed_ratio",
            "The tokens a second with the current steps, divided by those without, at like load. "
            "The value is NaN if there has not been enough traffic to tell.",
            "",
            {(): ratio if instance.running else 1},
        )
        for name, meaning, value in (
            ("unready_seconds", "The time since the engine last served.", store.unready_for),
            (
                "starting_seconds",
                "The time that the current start has taken so far.",
                store.starting_for,
            ),
            (
                "usual_start_seconds",
                "The time that the last cold start took.",
                instance.history.usual_start,
            ),
            (
                "consecutive_failures",
                "The number of failures in a row, which max-restarts limits.",
                instance.history.failures,
            ),
            (
                "held_requests",
                "The number of requests that are waiting in the proxy.",
                store.traffic().held,
            ),
            (
                "refusals",
                "The number of requests that the proxy refuses because they crashed the engine.",
                len(store.traffic().refusals),
            ),
            (
                "missing_loras",
                "The number of LoRA adapters that could not be restored after a restart.",
                len(store.missing_loras),
            ),
            (
                "spare_ready",
                "The value is 1 while a spare is ready.",
                store.spares.state is SpareState.READY,
            ),
            (
                "gave_up",
                "The value is 1 when the supervisor has given up on the engine.",
                instance.has_given_up,
            ),
        ):
            yield _gauge(name, meaning, "", {(): value})
        outcomes: _Values = {
            (outcome,): store.traffic().outcomes[outcome] for outcome in RequestOutcome
        }
        yield _counter(
            "requests",
            "The number of requests that a restart affected, by outcome.",
            "fate",
            outcomes,
        )
        yield _counter(
            "spare_launches", "The number of launches from a spare.", "", {(): store.spares.uses}
        )
        fallbacks: _Values = {(why,): store.spares.fallbacks[why] for why in Fallback}
        yield _counter(
            "spare_fallbacks",
            "The number of restarts that were cold although the spare is turned on.",
            "reason",
            fallbacks,
        )
        yield _counter(
            "spare_cold_children",
            "The number of engine cores and workers that started cold in a launch from a spare.",
            "",
            {(): store.spares.cold_children},
        )
        yield _counter(
            "drills", "The number of drills.", "kind", {(d,): store.drills[d] for d in Drill}
        )
        yield _counter(
            "webhook_failures",
            "The number of notices that could not be delivered to the webhook.",
            "",
            {(): store.webhook_failures()},
        )
        yield _gauge(
            "paused",
            "The value is 1 between `pause` and `resume`.",
            "",
            {(): store.instance.paused},
        )
        yield _gauge(
            "bad_output",
            "The value is 1 while the engine answers the probe with bad output.",
            "",
            {(): store.instance.bad_output},
        )
        yield _counter(
            "store_errors",
            "The number of failed writes to the state folder.",
            "",
            {(): store.store_errors()},
        )
        yield _counter(
            "restarts", "The number of launches after the first.", "", {(): store.restarts}
        )
        yield _counter(
            "faults",
            "The number of faults of the engine.",
            "kind phase",
            {
                key: store.faults[key]
                for key in product(FaultKind, Phase)
                if key[0] is not FaultKind.NONE
            },
        )
        yield _counter(
            "transitions",
            "The number of transitions of the state machine.",
            "reason",
            {(reason,): store.reasons[reason] for reason in Reason},
        )
        yield _counter(
            "downtime_seconds",
            "The total time from each fault of a serving engine until it served again.",
            "",
            {(): store.downtime},
        )
        yield _counter(
            "probes",
            "The number of finished probes.",
            "outcome",
            {(outcome,): store.probes[outcome] for outcome in ProbeResult},
        )
        yield _counter(
            "probes_skipped",
            "The number of probes that were not sent because the engine was working for clients.",
            "",
            {(): store.skipped_probes},
        )
        yield _counter(
            "late_events",
            "The number of events that were dropped because they concerned an earlier state.",
            "",
            {(): store.late_events},
        )
        yield _counter(
            "output_dropped_bytes",
            "The bytes of output that were dropped because the log's reader was too slow.",
            "",
            {(): store.dropped_bytes()},
        )
        yield _histogram(
            "probe_duration_seconds", "The time that each probe took.", store.probe_seconds
        )
        yield _histogram(
            "recovery_duration_seconds", "The time that each outage lasted.", store.recovery_seconds
        )


def _failover_metrics(store: StatusStore) -> Iterator[Metric]:
    service, instance, replicas = store.service, store.instance, store.replicas()
    yield _gauge(
        "standby_state",
        "The value is 1 for the current state of the standby.",
        "state",
        {(state,): state is service.standby_state for state in StandbyState},
    )
    yield _counter(
        "failovers",
        "The number of times that the standby has taken over.",
        "",
        {(): store.failovers},
    )
    ready = sum(replica.ready for replica in replicas)
    yield _gauge(
        "replicas",
        "The number of other replicas, by whether requests could go to them.",
        "state",
        {("ready",): ready, ("unusable",): len(replicas) - ready},
    )
    for name, meaning, value in (
        (
            "stalled",
            "The value is 1 while an engine has made no progress for longer than failover-after.",
            any(engine.is_serving and engine.is_stalled for engine in service.engines),
        ),
        (
            "failover_after_seconds",
            "The time without progress after which requests move. It is NaN if they never do.",
            instance.stall_timeout or math.nan,
        ),
        (
            "longest_gap_seconds",
            "The longest normal time without progress that was seen with the current steps.",
            instance.longest_gap,
        ),
    ):
        yield _gauge(name, meaning, "", {(): value})


def _group_metrics(store: StatusStore) -> Iterator[Metric]:
    yield _gauge(
        "group_node_missing",
        "The value is 1 for each node of the group that could not take part in a launch.",
        "rank",
        {(str(node.rank),): bool(node.problem) for node in group.nodes_of(store.service)},
    )
    yield _gauge(
        "group_follower",
        "The value is 1 on every node of a group but the first.",
        "",
        {(): store.is_follower},
    )
    yield _counter(
        "group_rejected_messages",
        "The number of messages on the group-port that were not taken.",
        "reason",
        {(why,): store.group_rejections[why] for why in Rejection},
    )


def _operator_metrics(store: StatusStore) -> Iterator[Metric]:
    yield _counter(
        "reloads",
        "The number of reloads, by outcome.",
        "outcome",
        {(state,): store.reloads.outcomes[state] for state in ReloadState if state.is_final},
    )
    for name, meaning, value in (
        ("reloading", "The value is 1 while a reload is in progress.", store.reloads.is_running),
        (
            "command_differs",
            "The value is 1 while a new supervisor would run something other than what runs now.",
            store.command().differs,
        ),
        ("cordoned", "The value is 1 between `cordon` and `uncordon`.", store.is_cordoned),
        (
            "pause_remaining_seconds",
            "The time until a pause ends by itself. It is NaN if there is no such pause.",
            math.nan if store.pause_left is None else store.pause_left,
        ),
    ):
        yield _gauge(name, meaning, "", {(): value})


_Values = Mapping[tuple[str, ...], float]


def _gauge(name: str, meaning: str, labels: str, values: _Values) -> Metric:
    return _filled(GaugeMetricFamily(_PREFIX + name, meaning, labels=labels.split()), values)


def _counter(name: str, meaning: str, labels: str, values: _Values) -> Metric:
    return _filled(CounterMetricFamily(_PREFIX + name, meaning, labels=labels.split()), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: _Values) -> Metric:
    for labels, value in values.items():
        family.add_metric([str(label) for label in labels], float(value))
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(_PREFIX + name, meaning, buckets, histogram.total)
