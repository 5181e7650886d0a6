"""The optional libraries that SGLang can run without: how each shows in an error, and its steps.

An error may match several rows. Their steps are then tried in the order of the rows.
"""

from collections.abc import Sequence

from vllm_supervisor.engines.common.libraries import Library, evidence_of, libraries_in
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.values import Plan

# fmt: off
LIBRARIES = (
    Library(
        "flashinfer_workspace", "FlashInfer's workspace",
        r"Buffer overflow when allocating|Increase the workspace buffer|AlignedAllocator",
        ("larger_flashinfer_workspace", "fewer_sequences"),
    ),
    Library(
        "flashinfer_sampler", "FlashInfer's sampler",
        r"^flashinfer/sampling|SamplingFromProb|sampling\.cuh?\b|sgl_kernel/sampling\.py",
        ("no_flashinfer_sampler",),
    ),
    Library(
        "deep_gemm", "DeepGEMM",
        r"deep_?gemm|Assertion error \(\S*csrc/(?:jit|apis)", ("no_deep_gemm",),
    ),
    Library(
        "flashinfer_autotune", "FlashInfer's autotuner",
        r":_?flashinfer_autotune|\[Autotuner\]", ("no_flashinfer_autotune",),
    ),
    Library(
        "fused_all_reduce", "the fused all-reduce",
        r"flashinfer_comm_fusion\.py:|all_?reduce_fusion", ("no_fused_all_reduce",),
    ),
    Library(
        "symmetric_memory", "symmetric memory",
        r"symm_mem|_symmetric_memory|SymmetricMemory", ("no_symmetric_memory",),
    ),
    Library(
        "custom_all_reduce", "SGLang's own all-reduce",
        r"(?:custom|quick)_all_reduce\w*\.(?:py:|cuh?|hip)", ("no_custom_all_reduce",),
    ),
    Library(
        "flashinfer_moe", "FlashInfer's MoE kernels",
        r"^flashinfer/\S*moe|moe_runner/flashinfer|FusedMoeRunner", ("triton_moe",),
    ),
    Library("cutlass_moe", "the CUTLASS MoE kernels", r"/cutlass_moe\.py:", ("triton_moe",)),
    Library(
        "fp8_linear", "an optional FP8 kernel",
        r":(?:flashinfer_gemm|cutlass)_w8a8_block_fp8|fp8_blockwise_scaled_mm", ("triton_linear",),
    ),
    Library(
        "encoder_attention", "the attention backend of the media encoder",
        r"layers/attention/vision\.py:", ("torch_encoder_attention",),
        within=r"flash_?att|flashinfer|aiter|triton",
    ),
    Library(
        "other_attention", "an optional attention backend",
        r"layers/attention/(?:flash|trtllm|cute?\w*|aiter)\w*_backend\.py:", ("triton_attention",),
    ),
    Library("aiter", "AITER", r"^aiter\w*/|/aiter/", ("no_aiter",)),
)
# fmt: on
_DRAFT_MODEL = Library(
    "draft_model",
    "the draft model of speculative decoding",
    r"srt/speculative/|_(?:nextn|mtp|eagle\d?)\.py:",
    ("no_speculation",),
)
_BY_NAME = {library.name: library for library in (*LIBRARIES, _DRAFT_MODEL)}
# For the other kinds, the ladder has cheaper steps than giving up speculation.
_MAY_BE_THE_DRAFT = {FaultKind.ENGINE_CRASH, FaultKind.MODEL_UNSUPPORTED, FaultKind.WEIGHT_MISMATCH}


def find(fault: Diagnosis, text: str, frames: Sequence[str]) -> list[Library]:
    """Return the libraries that an error points to."""
    if (evidence := evidence_of(fault, text, frames)) is None:
        return []
    failed = evidence.matching(LIBRARIES) if fault.kind is not FaultKind.WEIGHT_MISMATCH else []
    if fault.phase is Phase.STARTUP and fault.kind in _MAY_BE_THE_DRAFT:
        failed += evidence.matching([_DRAFT_MODEL])
    return failed


def plan_for(fault: Diagnosis) -> Plan:
    """Return the steps away from the libraries that failed."""
    steps = (step for library in libraries_in(fault, _BY_NAME) for step in library.steps)
    has_triton = fault.facts.get("platform") != "cpu"
    return tuple((s,) for s in dict.fromkeys(steps) if has_triton or not s.startswith("triton"))
