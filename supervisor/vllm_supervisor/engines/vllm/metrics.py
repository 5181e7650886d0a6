"""Reads progress and speed from vLLM's /metrics page."""

from collections import defaultdict

from vllm_supervisor.engines.common.metrics import MetricNames
from vllm_supervisor.health.core.progress import WORK_PER_PROBE, Decoding, EngineSample, Sample

# Token counters stand still during a chunked prefill, so cache usage counts as progress too. The
# request gauges do not, because the queue of a stuck scheduler also grows.
_PROGRESS = ("generation_tokens_total", "prompt_tokens_total", "request_success_total")
_CACHE_USAGE = "kv_cache_usage_perc"
_RUNNING, _WAITING = "num_requests_running", "num_requests_waiting"
_ASLEEP = "engine_sleep_state"
_CORRUPTED = "corrupted_requests_total"  # vLLM counts it only with VLLM_COMPUTE_NANS_IN_LOGITS=1.
_HTTP = "http_requests_total"
# These are in the order of the fields of Decoding.
_DECODING = (
    "generation_tokens_total",
    "time_to_first_token_seconds_count",
    "inter_token_latency_seconds_count",
    "inter_token_latency_seconds_sum",
    "iteration_tokens_total_count",
)
_NAMES = (*_PROGRESS, _CACHE_USAGE, _RUNNING, _WAITING, _ASLEEP, _CORRUPTED, *_DECODING)
_WANTED = MetricNames(_HTTP, *(f"vllm:{name}" for name in _NAMES))


def parse_metrics(page: str) -> Sample:
    by_engine: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    posts: defaultdict[str, list[float]] = defaultdict(list)
    corrupted, decoding = None, dict.fromkeys(_DECODING, 0.0)
    for series in _WANTED.series_in(page):
        name, labels = series.name.rpartition(":")[2], series.labels
        if name in decoding:
            decoding[name] += series.value
            if name not in _PROGRESS:
                continue
        if name == _HTTP:
            status = labels.get("status", "")
            is_look_up = status == "2xx" and "tokenize" in labels.get("handler", "")
            if labels.get("method") == "POST" and not is_look_up:
                posts[status].append(series.value)
        elif name == _CORRUPTED:
            corrupted = (corrupted or 0) + series.value
        # A request can be aborted, or fail, without the engine taking a step.
        elif labels.get("finished_reason") not in {"abort", "error"} and (
            labels.get("sleep_state") != "awake"
        ):
            by_engine[labels.get("engine", "")][name] += series.value
    errors, finished = sum(posts["5xx"]), tuple(posts["2xx"])
    if not by_engine:  # This is so under --disable-log-stats.
        whole = EngineSample(finished, done=WORK_PER_PROBE * sum(finished))
        return Sample({"": whole}, has_stats=False, server_errors=errors)
    engines = {engine: _engine_sample(sums) for engine, sums in by_engine.items()}
    return Sample(
        engines, server_errors=errors, corrupted=corrupted, decoding=Decoding(*decoding.values())
    )


def _engine_sample(values: dict[str, float]) -> EngineSample:
    running, waiting = values.pop(_RUNNING, 0), values.pop(_WAITING, 0)
    asleep = values.pop(_ASLEEP, 0) > 0
    done = values.get("generation_tokens_total", 0) + values.get("request_success_total", 0)
    return EngineSample(tuple(sorted(values.items())), running, waiting, asleep, done)
