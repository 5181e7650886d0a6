"""Reads the signs of progress out of an engine's /metrics page."""

import re
from collections import defaultdict
from dataclasses import dataclass

# Each begins with a newline, which is searched for far faster than ^.
_SAMPLE = re.compile(
    r"\n(?:vllm|sglang):(?P<name>generation_tokens_total|prompt_tokens_total|request_success_total"
    r"|kv_cache_usage_perc|token_usage|num_requests_running|num_requests_waiting|engine_sleep_state)"
    r"(?:\{(?P<labels>.*)\})? (?P<value>\d+(?:\.\d+)?(?:e[+-]?\d+)?)(?: \d+)?$",
    re.MULTILINE,
)
_FINISHED_POSTS = re.compile(
    r'\nhttp_requests_total\{handler="(?![^"]*tokenize)[^"]*",method="POST",status="2xx"\} (\S+)$',
    re.MULTILINE,
)
_CORRUPTED = re.compile(
    r"\nvllm:corrupted_requests_total(?:\{.*\})? (\d+(?:\.\d+)?(?:e[+-]?\d+)?)$", re.MULTILINE
)
_ENGINE = re.compile(r'(?:^|,)engine="([^"]*)"')
# A request can end these ways without the engine taking a step.
_UNWORKED = re.compile(r'finished_reason="(?:abort|error)"')


@dataclass(frozen=True)
class EngineSample:
    odometer: tuple[object, ...]
    """Changes when the engine works. Token counters stand still during a chunked prefill, so
    cache usage is part of it. The request gauges are not: a stuck scheduler's queue grows too."""
    running: float = 0
    waiting: float = 0
    asleep: bool = False


@dataclass(frozen=True)
class Sample:
    engines: dict[str, EngineSample]
    has_stats: bool = True
    """False under --disable-log-stats, where only finished HTTP requests are counted."""
    corrupted: float | None = None
    """Requests that met a NaN. vLLM counts them only with VLLM_COMPUTE_NANS_IN_LOGITS=1."""


def parse_metrics(page: str) -> Sample:
    page = "\n" + page
    by_engine: defaultdict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for match in _SAMPLE.finditer(page):
        name, labels = match["name"], match["labels"] or ""
        is_awake_flag = name == "engine_sleep_state" and 'sleep_state="awake"' in labels
        if is_awake_flag or _UNWORKED.search(labels):
            continue
        engine = _ENGINE.search(labels)
        by_engine[engine[1] if engine else ""][name] += float(match["value"])
    if not by_engine:
        return Sample({"": EngineSample(tuple(_FINISHED_POSTS.findall(page)))}, has_stats=False)
    engines = {engine: _engine_sample(sums) for engine, sums in by_engine.items()}
    corrupted = [float(count) for count in _CORRUPTED.findall(page)]
    return Sample(engines, corrupted=sum(corrupted) if corrupted else None)


def _engine_sample(values: dict[str, float]) -> EngineSample:
    running = values.pop("num_requests_running", 0)
    waiting = values.pop("num_requests_waiting", 0)
    asleep = values.pop("engine_sleep_state", 0) > 0
    return EngineSample(tuple(sorted(values.items())), running, waiting, asleep)
