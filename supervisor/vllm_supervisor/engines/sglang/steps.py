"""SGLang's steps: what each one changes, and which faults it answers.

A step has the name of vLLM's step with the same effect. It never raises a limit that the operator
has set, and returns the arguments unchanged if it would make no difference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.core.command import Change, Changes, StepTraits, Value
from vllm_supervisor.engines.common.steps import FRESH_CACHE, LIBRARY_CACHES, fresh_caches
from vllm_supervisor.engines.sglang import flags, graphs, releases
from vllm_supervisor.engines.sglang.arguments import Arguments
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.values import Plan

Edit = Callable[[Arguments, Value], Arguments]

CACHES = {
    "SGLANG_CACHE_DIR": "sglang",
    "SGLANG_JIT_CACHE_DIR": "jit",
    "SGLANG_DG_CACHE_DIR": "deep_gemm",
    **LIBRARY_CACHES,
}
_FIXED_UTILIZATION = "fixed_utilization"
# SGLang gives the memory that these save to its KV cache, unless the fraction is fixed.
_RAISE_THE_FRACTION = {"smaller_graphs", "fewer_sequences", "fewer_batched_tokens", "eager"}
_WORKSPACE_SIZE = "SGLANG_FLASHINFER_WORKSPACE_SIZE"
_LARGER_WORKSPACE = 1 << 30
_UTILIZATION_CUT = 0.05
_FEWEST_BATCHED_TOKENS = 512


class Situation(NamedTuple):
    """All that a step may look at to decide whether it helps, and with which value."""

    arguments: Arguments
    fault: Diagnosis
    fresh_cache: str

    @property
    def has_graphs(self) -> bool:
        return self.fault.facts.get("platform") != "cpu" and graphs.are_on(self.arguments)

    @property
    def graph_cap(self) -> float | None:
        return graphs.given_cap(self.arguments, "decode") or self.reported("largest_decode_graph")

    @property
    def fraction(self) -> float | None:
        given = self.arguments.fraction(flags.MEMORY_FRACTION)
        return given or self.reported("mem_fraction_static")

    @property
    def attention_ranks(self) -> int:
        """SGLang divides the batch limits among these ranks, and logs the share of one."""
        arguments = self.arguments
        is_on = arguments.has(flags.DP_ATTENTION)
        return arguments.number(flags.DP_SIZE if is_on else flags.ATTENTION_DP_SIZE) or 1

    def reported(self, fact: str) -> float | None:
        """Return a number that SGLang gave in its log. Its defaults depend on the device."""
        value = self.fault.facts.get(fact)
        return value if isinstance(value, int | float) else None


@dataclass(frozen=True, kw_only=True)
class Step(StepTraits):
    edit: Edit = lambda arguments, _: arguments
    variables: Callable[[Value, Mapping[str, str]], Mapping[str, str]] = lambda *_: {}
    """Takes the step's value and the operator's own variables."""
    helps: Callable[[Situation], bool] = lambda _: True
    value_type: type | None = None
    computed_value: Callable[[Situation], Value] = lambda _: None


def _set(flag: str, *values: str, instead_of: tuple[str, ...] = ()) -> Edit:
    def edit(arguments: Arguments, _: Value) -> Arguments:
        if not releases.has(arguments.version, flag):
            return arguments
        return arguments.without(*instead_of).with_flag(flag, *values)

    return edit


def _limit(flag: str) -> Edit:
    def edit(arguments: Arguments, value: Value) -> Arguments:
        given, limit = arguments.number(flag) or arguments.fraction(flag), float(value or 0)
        is_lower = given is not None and 0 < given <= limit
        return arguments if is_lower else arguments.with_flag(flag, f"{limit:.12g}")

    return edit


def _no_speculation(arguments: Arguments, _: Value) -> Arguments:
    names = (option.flag for option in arguments.options)
    speculative = [
        name for name in names if name.startswith(("--speculative-", "--no-speculative"))
    ]
    return arguments.without(*speculative)


def _fewer_sequences(situation: Situation) -> int | None:
    """The limit also becomes the size of the largest graph, so it must stay below that size."""
    ranks = situation.attention_ranks
    cap = situation.graph_cap if situation.has_graphs else None
    running: float | None = situation.arguments.number(flags.RUNNING_REQUESTS)
    if not running:
        if situation.has_graphs and not cap:
            return None  # Any limit could make the graphs larger than they are.
        limits_of_one_rank = filter(None, (situation.reported("max_running_requests"), cap))
        running = min(limits_of_one_rank, default=0) * ranks
    return int(running // ranks // 2 * ranks)


def _fewer_batched_tokens(situation: Situation) -> int | None:
    arguments, ranks = situation.arguments, situation.attention_ranks
    given = arguments.number(flags.CHUNK_SIZE)
    share = given // ranks if given else situation.reported("chunked_prefill_size") or 0
    page = arguments.number(flags.PAGE_SIZE) or situation.reported("page_size") or 1
    fewer = max(share // 2, _FEWEST_BATCHED_TOKENS) // page * page
    return int(fewer * ranks) if fewer < share else None


def _lower_utilization(situation: Situation) -> float | None:
    return situation.fraction and round(situation.fraction - _UTILIZATION_CUT, 4)


def _fresh_caches(folder: Value, environ: Mapping[str, str]) -> dict[str, str]:
    home = environ.get("HOME")
    own = environ.get("SGLANG_CACHE_DIR") or (home and f"{home}/.cache/sglang")
    return fresh_caches(folder, CACHES, environ, own)


def _backend(edit: Edit) -> Step:
    """SGLang may refuse a backend for a model or a device. The step is then withdrawn."""
    return Step(edit=edit, needs_environment=True, chooses_backend=True)


STEPS = {
    "smaller_graphs": Step(
        edit=lambda arguments, cap: graphs.smaller(arguments, int(cap or 1)),
        helps=lambda situation: situation.has_graphs,
        value_type=int,
        computed_value=lambda situation: int(situation.graph_cap or 0) // 2,
    ),
    "sync_scheduling": Step(edit=_set(flags.NO_OVERLAP)),
    "piecewise_graphs": Step(
        edit=lambda arguments, _: graphs.piecewise(arguments),
        helps=lambda situation: situation.has_graphs,
    ),
    "no_speculation": Step(edit=_no_speculation, is_costly=True),
    "eager": Step(edit=lambda arguments, _: graphs.eager(arguments), is_costly=True),
    "fewer_sequences": Step(
        edit=_limit(flags.RUNNING_REQUESTS), value_type=int, computed_value=_fewer_sequences
    ),
    "fewer_batched_tokens": Step(
        edit=_limit(flags.CHUNK_SIZE), value_type=int, computed_value=_fewer_batched_tokens
    ),
    "lower_utilization": Step(
        edit=_limit(flags.MEMORY_FRACTION),
        value_type=float,
        computed_value=_lower_utilization,
        shrinks_cache=True,
    ),
    _FIXED_UTILIZATION: Step(edit=_limit(flags.MEMORY_FRACTION), value_type=float),
    FRESH_CACHE: Step(
        variables=_fresh_caches,
        value_type=str,
        computed_value=lambda situation: situation.fresh_cache,
        needs_environment=True,
    ),
    "no_custom_all_reduce": Step(
        edit=_set(flags.NO_CUSTOM_ALL_REDUCE),
        helps=lambda situation: (situation.arguments.number(flags.TP_SIZE) or 1) > 1,
    ),
    "larger_flashinfer_workspace": Step(
        variables=lambda _, own: {_WORKSPACE_SIZE: own.get(_WORKSPACE_SIZE, f"{_LARGER_WORKSPACE}")}
    ),
    "no_flashinfer_sampler": Step(edit=_set(flags.SAMPLING_BACKEND, "pytorch")),
    "no_flashinfer_autotune": Step(edit=_set(flags.NO_AUTOTUNE)),
    "no_fused_all_reduce": Step(edit=_set(flags.NO_FUSED_ALL_REDUCE)),
    "no_symmetric_memory": Step(edit=lambda given, _: given.without(*flags.SYMMETRIC_MEMORY)),
    "no_deep_gemm": Step(variables=lambda *_: {"SGLANG_ENABLE_JIT_DEEPGEMM": "0"}),
    "no_aiter": Step(variables=lambda *_: {"SGLANG_USE_AITER": "0"}),
    "triton_attention": _backend(
        _set(flags.ATTENTION_BACKEND, "triton", instead_of=flags.PHASE_ATTENTION_BACKENDS)
    ),
    "torch_encoder_attention": _backend(_set(flags.ENCODER_ATTENTION_BACKEND, "sdpa")),
    "triton_linear": _backend(_set(flags.FP8_GEMM_BACKEND, "triton")),
    "triton_moe": _backend(_set(flags.MOE_BACKEND, "triton")),
}


def plan_for(situation: Situation, ladder: Plan) -> Plan:
    """Return the steps for a fault that calls for steps. Most kinds get the operator's ladder."""
    smaller_batches = ("fewer_sequences", "fewer_batched_tokens")
    match situation.fault.kind:
        case FaultKind.COLLECTIVE_FAILURE:
            return (("no_custom_all_reduce",), *ladder)
        case FaultKind.GRAPH_CAPTURE:
            return (("smaller_graphs",), ("piecewise_graphs",), ("eager",))
        case FaultKind.COMPILE_FAILURE:
            return ((FRESH_CACHE,), ("eager",))
        case FaultKind.GPU_OOM:
            return (smaller_batches, ("lower_utilization",), ("smaller_graphs",), ("eager",))
        case FaultKind.KV_CACHE_TOO_SMALL if situation.arguments.has(flags.MEMORY_FRACTION):
            return ()
        case FaultKind.KV_CACHE_TOO_SMALL:  # These make room only by raising the default fraction.
            return (("fewer_batched_tokens", "smaller_graphs"), ("eager",))
    return ladder


def with_fixed_fraction(situation: Situation, rung: Changes) -> Changes:
    """Keep the memory that a rung saves free, if the device ran out of it."""
    is_needed = (
        situation.fault.kind in {FaultKind.GPU_OOM, FaultKind.GRAPH_CAPTURE}
        and any(change.step in _RAISE_THE_FRACTION for change in rung)
        and not situation.arguments.has(flags.MEMORY_FRACTION)
    )
    fraction = situation.fraction if is_needed else None
    return (*rung, Change(_FIXED_UTILIZATION, float(fraction))) if fraction else rung
