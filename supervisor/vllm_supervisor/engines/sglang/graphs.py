"""Edits SGLang's graph settings.

Each has up to three sources. A key of --cuda-graph-config beats the phase's own flag, and that
beats the flag that turns graphs off. So an edit removes the stronger sources.
"""

import json
from typing import Any

from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.arguments import Arguments
from vllm_supervisor.engines.sglang.releases import PHASE_FLAGS_SINCE
from vllm_supervisor.model.values import parse_int

_OFF = "disabled"
_PREFILL_TOKENS = 1024


def eager(arguments: Arguments) -> Arguments:
    if arguments.version < PHASE_FLAGS_SINCE:
        return arguments.with_flag(flags.OLD_NO_GRAPHS)
    for phase in flags.PHASES:
        if _backend(arguments, phase) != _OFF:
            arguments = _without_keys(arguments, phase, "backend")
            arguments = arguments.without(flags.GRAPH_BACKEND[phase])
            arguments = arguments.with_flag(flags.NO_GRAPHS[phase])
    return arguments


def piecewise(arguments: Arguments) -> Arguments:
    if arguments.version < PHASE_FLAGS_SINCE or _backend(arguments, "decode") not in {None, "full"}:
        return arguments
    arguments = _without_keys(arguments, "decode", "backend")
    return arguments.with_flag(flags.GRAPH_BACKEND["decode"], "breakable")


def smaller(arguments: Arguments, requests: int) -> Arguments:
    """Capture no decode graph for more requests than this, and only small prefill graphs."""
    arguments = _capped(arguments, "decode", requests)
    if arguments.version < PHASE_FLAGS_SINCE:
        return arguments
    # By default a prefill graph is as large as a chunk, and our cap must not raise that.
    chunk = max(0, arguments.number(flags.CHUNK_SIZE) or 0) or _PREFILL_TOKENS
    return _capped(arguments, "prefill", min(chunk, _PREFILL_TOKENS))


def given_cap(arguments: Arguments, phase: str) -> int | None:
    """A list of sizes beats any cap."""
    in_config = parse_int(str(_keys_of(arguments, phase).get("max_bs")))
    in_flag = next(filter(None, map(arguments.number, _cap_flags(phase))), None)
    return max(_sizes(arguments, phase), default=in_config or in_flag)


def are_on(arguments: Arguments) -> bool:
    return _backend(arguments, "decode") != _OFF


def _capped(arguments: Arguments, phase: str, cap: int) -> Arguments:
    if _backend(arguments, phase) == _OFF or 0 < (given_cap(arguments, phase) or 0) <= cap:
        return arguments
    sizes = [size for size in _sizes(arguments, phase) if size <= cap]
    caps, lists = _cap_flags(phase), _size_flags(phase)
    arguments = _without_keys(arguments, phase, "max_bs", "bs").without(*caps, *lists)
    spelling = 0 if arguments.version >= PHASE_FLAGS_SINCE else -1
    if sizes:
        return arguments.with_flag(lists[spelling], *sizes)
    return arguments.with_flag(caps[spelling], cap)


def _cap_flags(phase: str) -> list[str]:
    return [flags.GRAPH_CAP[phase], *[flags.OLD_GRAPH_CAP] * (phase == "decode")]


def _size_flags(phase: str) -> list[str]:
    return [flags.GRAPH_SIZES[phase], *[flags.OLD_GRAPH_SIZES] * (phase == "decode")]


def _sizes(arguments: Arguments, phase: str) -> list[int]:
    listed = _keys_of(arguments, phase).get("bs")
    if not isinstance(listed, list):
        listed = next(filter(None, map(arguments.values, _size_flags(phase))), ())
    return list(filter(None, (parse_int(str(size)) for size in listed)))


def _backend(arguments: Arguments, phase: str) -> str | None:
    is_off = arguments.has(flags.NO_GRAPHS[phase]) or arguments.has(flags.OLD_NO_GRAPHS)
    chosen = _keys_of(arguments, phase).get("backend") or arguments.text(flags.GRAPH_BACKEND[phase])
    return str(chosen) if chosen else _OFF if is_off else None


def _config(arguments: Arguments) -> dict[str, Any]:
    try:
        config = json.loads(arguments.text(flags.GRAPH_CONFIG) or "{}")
    except ValueError:
        return {}
    return config if isinstance(config, dict) else {}


def _keys_of(arguments: Arguments, phase: str) -> dict[str, Any]:
    keys = _config(arguments).get(phase)
    return keys if isinstance(keys, dict) else {}


def _without_keys(arguments: Arguments, phase: str, *names: str) -> Arguments:
    keys = _keys_of(arguments, phase)
    if keys.keys().isdisjoint(names):
        return arguments
    config = _config(arguments) | {phase: {k: v for k, v in keys.items() if k not in names}}
    return arguments.with_flag(flags.GRAPH_CONFIG, json.dumps(config, separators=(",", ":")))
