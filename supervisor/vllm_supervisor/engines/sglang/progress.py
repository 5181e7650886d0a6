"""Reads SGLang's progress from /metrics, or from /v1/loads, which needs no flag."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from vllm_supervisor.engines.common.metrics import MetricNames
from vllm_supervisor.engines.openai.fields import count_in, objects_in
from vllm_supervisor.health.core.progress import Decoding, EngineSample, Sample

# The other token counters move only when a request ends, and that of iterations moves when idle.
_TOKENS = "sglang:realtime_tokens_total"
_CACHE_USAGE = "sglang:token_usage"
_RUNNING, _WAITING = "sglang:num_running_reqs", "sglang:num_queue_reqs"
_WANTED = MetricNames(_TOKENS, _CACHE_USAGE, _RUNNING, _WAITING)
_OF_ENDED_REQUESTS = MetricNames("sglang:generation_tokens_total", _CACHE_USAGE)
_MOVE_WITH_WORK = ("num_used_tokens", "total_prefill_uncached_tokens", "decode_moments")


def parse_metrics(page: str) -> Sample | None:
    """Return None if the page has none of SGLang's figures."""
    if _TOKENS not in page:  # This is so before 0.5.7.
        figures = tuple(series.value for series in _OF_ENDED_REQUESTS.series_in(page))
        return Sample({"": EngineSample(figures)}, has_stats=False) if figures else None
    ranks: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for series in _WANTED.series_in(page):
        name = series.labels.get("mode", "") if series.name == _TOKENS else series.name
        # Several schedulers of one data-parallel rank may report the same figure.
        sums = ranks[series.labels.get("dp_rank", "")]
        sums[name] = max(sums[name], series.value)
    engines = {
        rank: EngineSample(
            tuple(sorted((k, v) for k, v in sums.items() if k not in {_RUNNING, _WAITING})),
            sums[_RUNNING],
            sums[_WAITING],
            done=sums["decode"],
        )
        for rank, sums in ranks.items()
    }
    decoding = Decoding(sum(engine.done for engine in engines.values()))
    return Sample(engines, decoding=decoding) if engines else None


def parse_loads(answer: Mapping[str, Any]) -> Sample | None:
    engines = {
        str(load.get("dp_rank", "")): EngineSample(
            tuple(map(load.get, _MOVE_WITH_WORK)),
            count_in(load, "num_running_reqs") or 0,
            count_in(load, "num_waiting_reqs") or 0,
        )
        for load in objects_in(dict(answer), "loads")
    }
    return Sample(engines) if engines else None
