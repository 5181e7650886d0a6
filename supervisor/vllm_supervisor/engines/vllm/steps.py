"""vLLM's steps: what each one changes, and which faults it answers.

A new step is one row in STEPS. It can then be named in the `ladder` setting, and `plan_for` can
use it for a kind of fault. A step never raises a limit that the operator has set, touches only its
own flags, and returns the arguments unchanged if it would make no difference.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_supervisor.core.command import Change, Changes, StepTraits, Value
from vllm_supervisor.engines.common.steps import FRESH_CACHE, LIBRARY_CACHES, fresh_caches, is_valid
from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags, graphs, libraries, library_steps, releases
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.flags import Flag
from vllm_supervisor.engines.vllm.switches import Switch, Ways, switches_at
from vllm_supervisor.engines.vllm.version import ASYNC_BY_DEFAULT_SINCE
from vllm_supervisor.logs.facts import in_full_capture
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.values import Plan

CACHES = {"VLLM_CACHE_ROOT": "vllm", **LIBRARY_CACHES}
WORKSPACE_SIZE = "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE"
# This is vLLM's smallest default on a GPU, so going down from it never raises the limit.
_DEFAULT_SEQUENCES = 256
_DEFAULT_BATCHED_TOKENS = (2048, 8192, 16384)
_MIB = 1 << 20
_LARGEST_WORKSPACE = 4096 * _MIB
_UTILIZATION_CUT = 0.05
_FEWEST_BATCHED_TOKENS = 512
# Activations and graphs take a few GiB. No step can free more than they take.
_MOST_ROOM_GIB = 4.0


class Situation(NamedTuple):
    """All that a step may look at to decide whether it helps, and with which value."""

    arguments: Arguments
    fault: Diagnosis
    fresh_cache: str
    environ: Mapping[str, str]
    """The operator's own variables."""

    @property
    def sequences(self) -> int:
        return self.arguments.number(flags.MAX_NUM_SEQS) or _DEFAULT_SEQUENCES

    @property
    def has_fixed_cache(self) -> bool:
        """True if the KV cache has the same size whatever else the engine takes."""
        is_given = self.arguments.text(flags.KV_CACHE_MEMORY_BYTES) is not None
        return is_given or self.fault.facts.get("platform") in {"cpu", "neuron"}

    @property
    def utilization(self) -> float:
        arguments, facts = self.arguments, self.fault.facts
        if given := arguments.fraction(flags.GPU_MEMORY_UTILIZATION):
            return given
        default = releases.default(arguments.version, flags.GPU_MEMORY_UTILIZATION.name) or 1.0
        may_be_extensible = (
            arguments.switch(flags.EXTENSIBLE_KV_CACHE) is not False
            and facts.get("extensible_kv_cache", True)
            and facts.get("platform", "cuda") in {"cuda", "rocm", "xpu"}
            and not arguments.object(flags.KV_TRANSFER_CONFIG)
            and not arguments.switch(flags.ELASTIC_EP)
            and not arguments.text(flags.GPU_BLOCKS)
        )
        return default if may_be_extensible else min(default, releases.PLAIN_CACHE_UTILIZATION)

    def reported(self, fact: str | None) -> float | None:
        """Return a number that vLLM gave in its log."""
        value = self.fault.facts.get(fact or "")
        return value if isinstance(value, int | float) else None


@dataclass(frozen=True, kw_only=True)
class Step(StepTraits):
    edit: Callable[[Arguments, Value], Arguments] = lambda arguments, _: arguments
    variables: Callable[[Value, Mapping[str, str]], Mapping[str, str]] = lambda *_: {}
    """Takes the step's value and the operator's own variables."""
    ways: Ways = ()
    """The flags and variables with fixed values, which differ between releases."""
    helps: Callable[[Situation], bool] = lambda _: True
    value_type: type | None = None
    computed_value: Callable[[Situation], Value] = lambda _: None
    """A value that we compute is applied only once."""
    reported_value: str | None = None
    """The fact that holds a limit from vLLM's log. It is applied again whenever it differs."""

    def switches(self, version: Version, variables: Collection[str] = ()) -> tuple[Switch, ...]:
        return switches_at(version, self.ways, variables)

    def propose(self, name: str, situation: Situation, is_taken: bool) -> Change | None:
        if limit := situation.reported(self.reported_value):
            change = Change(name, int(limit))
        elif is_taken or not self.helps(situation):
            return None
        else:
            change = Change(name, self.computed_value(situation))
        return change if self.accepts(change.value) else None

    def accepts(self, value: Value) -> bool:
        return is_valid(value, self.value_type)


def _turn_on(flag: Flag) -> Callable[[Arguments, Value], Arguments]:
    def edit(arguments: Arguments, _: Value) -> Arguments:
        return arguments if arguments.switch(flag) else arguments.with_switch(flag, True)

    return edit


def _limit(flag: Flag) -> Callable[[Arguments, Value], Arguments]:
    def edit(arguments: Arguments, value: Value) -> Arguments:
        given, limit = arguments.number(flag) or arguments.fraction(flag), float(value or 0)
        if given is not None and 0 < given <= limit:
            return arguments
        return arguments.with_values(flag, f"{limit:.12g}")

    return edit


def _raised_default(flag: Flag) -> Callable[[Arguments, Value], Arguments]:
    def edit(arguments: Arguments, value: Value) -> Arguments:
        return arguments if arguments.text(flag) else arguments.with_values(flag, str(value))

    return edit


def _fewer_sequences(arguments: Arguments, value: Value) -> Arguments:
    arguments = _limit(flags.MAX_NUM_SEQS)(arguments, value)
    # vLLM refuses more active sequences than sequences.
    if arguments.number(flags.MAX_NUM_ACTIVE_SEQS):
        return _limit(flags.MAX_NUM_ACTIVE_SEQS)(arguments, value)
    return arguments


def _eager(arguments: Arguments, _: Value) -> Arguments:
    if arguments.switch(flags.ENFORCE_EAGER):
        return arguments
    return graphs.with_fixed_verification(arguments).with_switch(flags.ENFORCE_EAGER, True)


def _sync_scheduling(arguments: Arguments, _: Value) -> Arguments:
    is_async = arguments.switch(flags.ASYNC_SCHEDULING)
    if is_async is None:
        is_async = arguments.version >= ASYNC_BY_DEFAULT_SINCE
    return arguments.with_switch(flags.ASYNC_SCHEDULING, False) if is_async else arguments


def _no_speculation(arguments: Arguments, _: Value) -> Arguments:
    shorthands = (flags.SPEC_METHOD, flags.SPEC_MODEL, flags.SPEC_TOKENS)
    if not arguments.object(flags.SPECULATIVE_CONFIG) and not any(map(arguments.text, shorthands)):
        return arguments
    # vLLM refuses the metrics flag when there is no speculation to measure.
    for flag in (flags.SPECULATIVE_CONFIG, *shorthands, flags.SPEC_METRICS):
        arguments = arguments.without(flag)
    return arguments


def _fewer_batched_tokens(situation: Situation) -> int | None:
    given = situation.arguments.number(flags.MAX_NUM_BATCHED_TOKENS)
    tokens = given or situation.reported("max_num_batched_tokens") or 0
    fewer = max(tokens // 2, _FEWEST_BATCHED_TOKENS, situation.sequences, _largest_item(situation))
    return int(fewer) if fewer < tokens else None


def _largest_item(situation: Situation) -> float:
    """Return the most tokens that vLLM cannot split: one Mamba block, or one media item."""
    sizes = [situation.reported(fact) or 0 for fact in ("block_tokens", "media_item_tokens")]
    is_given = situation.arguments.switch(flags.WHOLE_MEDIA_ITEMS)
    if is_given or "whole_media_items" in situation.fault.facts:
        budget, items = (situation.reported(fact) for fact in ("encoder_tokens", "media_items"))
        sizes.append((budget or 0) // (items or 1))
    return max(sizes)


def _needed(fact: str) -> Callable[[Situation], Value]:
    return lambda situation: int(situation.reported(fact) or 0) or None


def _has_default_lora_rank(situation: Situation) -> bool:
    default = releases.default(situation.arguments.version, flags.MAX_LORA_RANK.name)
    return situation.reported("max_lora_rank") == default


def _larger_workspace(situation: Situation) -> int | None:
    """The error gives the size of only one of the buffers that share the workspace."""
    default = releases.default(situation.arguments.version, WORKSPACE_SIZE)
    if default is None or WORKSPACE_SIZE in situation.environ:
        return None
    size = default + max(default, situation.reported("workspace_bytes_needed") or 0)
    return -int(-size // _MIB) * _MIB if size <= _LARGEST_WORKSPACE else None


def _uses_all_reduce(situation: Situation) -> bool:
    return (situation.arguments.number(flags.TENSOR_PARALLEL_SIZE) or 1) > 1


STEPS = {
    "smaller_graphs": Step(edit=lambda arguments, _: graphs.smaller_graphs(arguments)),
    "sync_scheduling": Step(edit=_sync_scheduling),
    "piecewise_graphs": Step(edit=lambda arguments, _: graphs.piecewise_graphs(arguments)),
    "no_speculation": Step(edit=_no_speculation, is_costly=True),
    "eager": Step(
        edit=_eager,
        helps=lambda situation: situation.fault.facts.get("platform") != "neuron",
        is_costly=True,
    ),
    "fewer_sequences": Step(
        edit=_fewer_sequences,
        value_type=int,
        computed_value=lambda situation: situation.sequences // 2,
        reported_value="mamba_blocks",
    ),
    "fewer_batched_tokens": Step(
        edit=_limit(flags.MAX_NUM_BATCHED_TOKENS),
        # Without chunked prefill, vLLM needs room for the whole context in one batch.
        helps=lambda situation: situation.arguments.switch(flags.CHUNKED_PREFILL) is not False,
        value_type=int,
        computed_value=_fewer_batched_tokens,
    ),
    "lower_utilization": Step(
        edit=_limit(flags.GPU_MEMORY_UTILIZATION),
        helps=lambda situation: not situation.has_fixed_cache,
        value_type=float,
        computed_value=lambda situation: round(situation.utilization - _UTILIZATION_CUT, 4),
        shrinks_cache=True,
    ),
    "shorter_context": Step(
        edit=_limit(flags.MAX_MODEL_LEN), value_type=int, reported_value="longest_context_that_fits"
    ),
    FRESH_CACHE: Step(
        variables=lambda folder, own: fresh_caches(folder, CACHES, own, own.get("HOME")),
        value_type=str,
        computed_value=lambda situation: situation.fresh_cache,
        needs_environment=True,
    ),
    "no_custom_all_reduce": Step(
        edit=_turn_on(flags.DISABLE_CUSTOM_ALL_REDUCE),
        # vLLM tries these three before it falls back on NCCL, whatever the flag says.
        ways=(
            (
                library_steps.NO_FLASHINFER_ALL_REDUCE,
                library_steps.NO_SYMMETRIC_MEMORY,
                library_steps.NO_FUSED_ALL_REDUCE,
            ),
        ),
        helps=_uses_all_reduce,
    ),
    "higher_lora_rank": Step(
        edit=_raised_default(flags.MAX_LORA_RANK),
        helps=_has_default_lora_rank,
        value_type=int,
        computed_value=_needed("lora_rank_needed"),
    ),
    "more_batched_tokens": Step(
        edit=_raised_default(flags.MAX_NUM_BATCHED_TOKENS),
        helps=lambda s: s.reported("max_num_batched_tokens") in _DEFAULT_BATCHED_TOKENS,
        value_type=int,
        computed_value=_needed("batched_tokens_needed"),
    ),
    "larger_flashinfer_workspace": Step(
        variables=lambda size, environ: {WORKSPACE_SIZE: environ.get(WORKSPACE_SIZE, str(size))},
        value_type=int,
        computed_value=_larger_workspace,
    ),
    **{name: Step(ways=ways) for name, ways in library_steps.SWITCHED_OFF.items()},
    **{
        name: Step(ways=ways, needs_environment=True, chooses_backend=True)
        for name, ways in library_steps.BACKENDS.items()
    },
}
_STEP_FOR_A_NEED = {
    "lora_rank_needed": "higher_lora_rank",
    "batched_tokens_needed": "more_batched_tokens",
}


def targeted_plan(fault: Diagnosis, tried: Collection[str]) -> Plan:
    """Return the steps that the error itself points to."""
    # While the engine serves, a client can ask for an adapter of any rank.
    needs = _STEP_FOR_A_NEED if fault.phase is not Phase.SERVING else {}
    raised = tuple((step,) for fact, step in needs.items() if fact in fault.facts)
    return (*raised, *libraries.plan_for(fault, tried))


def plan_for(situation: Situation, ladder: Plan) -> Plan:
    """Return the steps for a fault that calls for steps. Most kinds get the operator's ladder."""
    smaller_batches = ("fewer_sequences", "fewer_batched_tokens")
    match situation.fault.kind:
        case FaultKind.COLLECTIVE_FAILURE:
            return (("no_custom_all_reduce",), *ladder)
        case FaultKind.GRAPH_CAPTURE if situation.reported("mamba_blocks"):
            return (("fewer_sequences",), ("piecewise_graphs",), ("eager",))
        case FaultKind.GRAPH_CAPTURE:
            return (("smaller_graphs",), ("piecewise_graphs",), ("eager",))
        case FaultKind.COMPILE_FAILURE:
            return (("fresh_compile_cache",), ("eager",))
        case FaultKind.GPU_OOM:
            return (smaller_batches, ("lower_utilization",), ("smaller_graphs",), ("eager",))
        case FaultKind.KV_CACHE_TOO_SMALL if _room_can_be_made(situation):
            return ((*smaller_batches, "smaller_graphs"), ("shorter_context",), ("eager",))
        case FaultKind.KV_CACHE_TOO_SMALL:
            return (("shorter_context",),)
    return ladder


def first_rung(fault: Diagnosis, rungs: Sequence[Changes]) -> Changes:
    """Go straight to piecewise graphs if the log shows that they work and FULL ones do not."""
    if in_full_capture(fault.facts) and fault.kind is not FaultKind.GPU_OOM:
        for index, changes in enumerate(rungs):
            if Change("piecewise_graphs") in changes:
                skipped = (change for rung in rungs[:index] for change in rung)
                return (*(c for c in skipped if not STEPS[c.step].is_costly), *changes)
    return rungs[0]


def _room_can_be_made(situation: Situation) -> bool:
    needed, free = (situation.reported(f) or 0 for f in ("kv_cache_needed_gib", "kv_cache_gib"))
    return not situation.has_fixed_cache and needed - free <= _MOST_ROOM_GIB
