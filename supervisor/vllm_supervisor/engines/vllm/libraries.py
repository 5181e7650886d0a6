"""The optional libraries that vLLM can run without: how each shows in an error, and its steps.

A new library is one row in LIBRARIES. An error may match several rows, as a kernel of AITER does.
Their steps are then tried in the order of the rows, so the narrowest row comes first.
"""

import re
from collections.abc import Collection, Mapping, Sequence

from vllm_supervisor.engines.common.libraries import Library, evidence_of, libraries_in
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import Diagnosis
from vllm_supervisor.model.values import Plan

DRAFT_MODEL = "draft_model"
CUSTOM_ALL_REDUCE = "custom_all_reduce"


def _refused(backend: str) -> str:
    return rf"Selected backend (?:\w+\.)?{backend} is not valid"


def _refused_moe(backend: str) -> str:
    return rf"moe_backend='{backend}' is not supported|MoE backend '?{backend}'? does not support"


_FLASHINFER = r"^flashinfer\w*/|flashinfer\w*\.py:|(?<![\w-])flashinfer(?![-_]\w*[-/])|/flashinfer/"
_AITER = r"^aiter\w*/|aiter\w*\.py:|:\w*aiter|\baiter\b|rocm_aiter"
_GEMM = r"gemm|scaled_\w*mm|\bb?mm_(?:fp[48]|mx)|:b?mm_|kernels/linear/"

# fmt: off
LIBRARIES = (
    Library(
        "flashinfer_workspace", "FlashInfer's workspace",
        r"Buffer overflow when allocating|Increase the workspace buffer|AlignedAllocator"
        r"|Failed to allocate memory for batch_(?:prefill|decode)",
        ("larger_flashinfer_workspace", "fewer_sequences"),
    ),
    Library(
        "flashinfer_sampler", "FlashInfer's sampler",
        r":flashinfer_sample|^flashinfer/sampling|cached_ops/sampling|sampling\.cuh?\b"
        r"|SamplingFromProb|top_?[kp]_(?:mask_logits|renorm)|flashinfer_sampler",
        ("no_flashinfer_sampler",),
    ),
    Library(
        "flashinfer_sampler", "FlashInfer's sampler",
        r"topk_topp_sampler\.py:|/sample/sampler\.py:", ("no_flashinfer_sampler",),
        within=_FLASHINFER,
    ),
    Library(
        "flashinfer_fp8_gemm", "FlashInfer's FP8 block kernel",
        r"fp8_blockscale_gemm", ("no_flashinfer_fp8_gemm",),
    ),
    Library(
        "deep_gemm", "DeepGEMM",
        r"deep_?gemm|Assertion error \(\S*csrc/(?:jit|apis)", ("no_deep_gemm",),
    ),
    Library(
        "flashinfer_autotune", "FlashInfer's autotuner",
        r"^flashinfer/autotuner|\[Autotuner\]", ("no_flashinfer_autotune",),
        within=r":flashinfer_autotune|:choose_one|\[Autotuner\]",
    ),
    Library(
        "fused_all_reduce", "the fused all-reduce",
        r"all_?reduce_(?:rms_)?fusion|collective_fusion|fused_all_?reduce|fuse_allreduce_rms",
        ("no_fused_all_reduce",),
    ),
    Library(
        "flashinfer_all_reduce", "FlashInfer's all-reduce",
        r"flashinfer\w*_all_reduce\.py:|^flashinfer/comm/(?!\w*(?:alltoall|a2a))|trtllm_(?:mnnvl_)?comm",
        ("no_flashinfer_all_reduce", "no_fused_all_reduce"),
    ),
    Library(
        "symmetric_memory", "symmetric memory",
        r"symm_mem|_symmetric_memory|SymmetricMemory|pynccl_allocator\.py:"
        r"|CUDA driver error: invalid device ordinal",
        ("no_symmetric_memory",),
    ),
    Library(
        "aiter_all_reduce", "AITER's all-reduce",
        r"all_?reduce", ("no_aiter_all_reduce",), within=_AITER,
    ),
    Library(
        CUSTOM_ALL_REDUCE, "vLLM's own all-reduce",
        r"(?:custom|quick)_all_reduce\.(?:py:|cuh?|hip)", ("no_custom_all_reduce",),
    ),
    Library(
        "all_to_all", "the all-to-all library",
        r"\bdeep_?ep|pplx_|nvshmem|^flashinfer/comm/\w*(?:alltoall|a2a)|^mori/",
        ("plain_all_to_all",),
    ),
    Library(
        "aiter_moe", "AITER's MoE kernels",
        r"aiter\w*moe|^aiter/\S*moe|\bfmoe|ck_moe|moe_sorting|module_moe|asm_moe",
        ("no_aiter_moe",), within=_AITER,
    ),
    Library(
        "aiter_bmm", "AITER's batched matrix kernels",
        r"batched_gemm|fp[48]_?bmm", ("no_aiter_bmm",), within=_AITER,
    ),
    Library(
        "aiter_mla", "AITER's MLA kernels",
        r"aiter\w*mla|^aiter/\S*mla|mla_(?:decode|prefill)", ("no_aiter_mla", "triton_mla"),
        within=_AITER,
    ),
    Library(
        "aiter_attention", "AITER's attention kernels",
        r"aiter_(?:fa\b|unified)|^aiter/\S*(?:mha|attention)|\bf?mha_|module_f?mha|pa_fwd",
        ("no_aiter_attention", "triton_attention"), within=_AITER,
    ),
    Library(
        "aiter_rmsnorm", "AITER's RMSNorm kernels",
        r"rms_?norm", ("no_aiter_rmsnorm",), within=_AITER,
    ),
    Library("aiter_rope", "AITER's RoPE kernels", r"[/_:]rope", ("no_aiter_rope",), within=_AITER),
    Library("aiter_linear", "AITER's linear kernels", _GEMM, ("no_aiter_linear",), within=_AITER),
    Library("aiter", "AITER", _AITER, ("no_aiter",)),
    Library("skinny_gemm", "ROCm's skinny kernels", r"wvSplitK|\bLLMM1", ("no_skinny_gemm",)),
    Library(
        "flashinfer_gdn", "FlashInfer's GDN kernel",
        r"gdn_prefill|^flashinfer/gdn|:fi_chunk_gated_delta", ("triton_gdn_prefill",),
        within=_FLASHINFER,
    ),
    Library(
        "flashinfer_moe", "FlashInfer's MoE kernels",
        r"(?:flashinfer|trtllm)\w*_moe|^flashinfer/\S*moe|fused_moe_(?:\d+|trtllm)"
        rf"|FusedMoeRunner|trtllm_batched_gemm|{_refused_moe('flashinfer_[a-z0-9]+')}"
        r"|\bflashinfer[\w ]{0,20} (?:fused ?)?moe\b|moe flashinfer",
        ("no_flashinfer_moe", "cutlass_moe", "triton_moe", "marlin_moe"),
    ),
    Library(
        "cutlass_moe", "the CUTLASS MoE kernels",
        r"(?<!flashinfer_)cutlass_(?:fp4_)?(?:moe|group)|blockwise_moe|get_cutlass_moe"
        rf"|{_refused_moe('(?:vllm_)?cutlass')}",
        ("triton_moe", "marlin_moe"),
    ),
    Library(
        "marlin_moe", "the Marlin MoE kernels",
        rf"marlin_moe|moe_\w*marlin|marlin_\w*moe|{_refused_moe('marlin')}",
        ("cutlass_moe", "triton_moe"),
    ),
    Library(
        "triton_moe", "the Triton MoE kernels",
        r"triton_kernels_moe|^(?:vllm/third_party/)?triton_kernels/|fused_moe_(?:triton_)?kernel"
        rf"|{_refused_moe('triton')}",
        ("marlin_moe",),
    ),
    Library(
        "other_moe", "an optional MoE kernel",
        r"(?:humming|(?<!flashinfer_)b12x)_moe\.py:", ("triton_moe", "marlin_moe"),
    ),
    Library(
        "flashinfer_linear", "FlashInfer's linear kernels",
        r"^flashinfer/gemm|kernels/\S*/flashinfer\.py:|flashinfer_\w*mm(?:_|\b)|\bmm_fp4|bmm_fp8"
        r"|fp4_gemm_cutlass|\[FP4 gemm Runner\]|^flashinfer/\S*fp4_quant",
        ("cutlass_linear", "marlin_linear"),
    ),
    Library(
        "cutlass_linear", "the CUTLASS linear kernels",
        r"cutlass_(?:scaled_|gemm|w4a8)|kernels/\S*/(?:cutlass|machete)\.py:|nvfp4_scaled_mm"
        r"|machete_(?:mm|prepack)|scaled_mm_(?:entry|c[23]x|sm\d)|VLLM_TEST_FORCE_FP8_MARLIN",
        ("marlin_linear", "triton_linear"),
    ),
    Library(
        "marlin_linear", "the Marlin linear kernels",
        r"(?<!wna16_)marlin_gemm|marlin_repack|kernels/\S*/marlin\.py:|:apply_\w*marlin_linear",
        ("cutlass_linear", "triton_linear"),
    ),
    Library(
        "triton_linear", "the Triton linear kernels",
        r"kernels/linear/\S*/triton\w*\.py:|:w8a8_triton_block_scaled_mm",
        ("cutlass_linear", "marlin_linear"),
    ),
    Library(
        "other_linear", "an optional linear kernel",
        r"kernels/linear/\S*/(?:humming|b12x|fbgemm|conch|pytorch)\.py:",
        ("cutlass_linear", "marlin_linear"),
    ),
    Library(
        "encoder_attention", "the attention backend of the media encoder",
        r"vit_attn_wrappers\.py:|mm_encoder_attention\.py:|:vit_\w*attn",
        ("torch_encoder_attention",), within=rf"flash_?att|{_FLASHINFER}|{_AITER}|triton",
    ),
    Library(
        "mla_attention", "an optional MLA attention backend",
        r"backends/mla/(?:flash\w*mla|cutlass_mla|tokenspeed_mla)\.py:|^flashinfer/mla"
        rf"|sm100_cutlass_mla|{_refused('(?:FLASH|CUTLASS)[A-Z_]*MLA')}",
        ("triton_mla",),
    ),
    Library(
        "flashinfer_attention", "FlashInfer's attention backend",
        r"attention/backends/flashinfer\w*\.py:|^flashinfer/(?:prefill|decode|attention|xqa)"
        r"|Batch(?:Prefill|Decode)With|batch_(?:prefill|decode)_|trtllm_\w*(?:fmha|attention)"
        rf"|TllmGenFmha|{_refused('FLASHINFER')}",
        ("flash_attention", "triton_attention"),
    ),
    Library(
        "flash_attention", "FlashAttention",
        r"attention/backends/flash_attn\w*\.py:|^(?:vllm/vllm_)?flash_attn/|_vllm_fa\d_C"
        rf"|flash-attn-src|flash_(?:fwd|api)|{_refused('FLASH_ATTN')}",
        ("triton_attention",),
    ),
    Library(
        "other_attention", "an optional attention backend",
        r"attention/backends/(?:flex_attention|xformers|rocm_attn|b12x|hpc_attn)\.py:|^xformers/"
        r"|attention/backends/triton_flash\w+\.py:",
        ("triton_attention",),
    ),
    Library(
        "triton_attention", "the Triton attention backend",
        rf"attention/backends/triton_attn\w*\.py:|{_refused('TRITON_ATTN')}",
        ("flash_attention",),
    ),
)
# fmt: on
# This applies only if no row above does. Its steps cover the commonest uses of FlashInfer.
_ANY_FLASHINFER = Library(
    "flashinfer",
    "FlashInfer",
    r"^flashinfer\w*/|^\S*(?:Error|Exception): .{0,200}\bflashinfer\b(?![-_]\w*/)"
    r"|Could not find nvcc and default cuda_home",
    ("no_flashinfer_sampler", "flash_attention", "triton_attention"),
)
_DRAFT_MODEL = Library(
    DRAFT_MODEL,
    "the draft model of speculative decoding",
    r"^vllm/\S*(?:spec_decode/|[_/]mtp\.py:|_eagle\d?\.py:)",
    ("no_speculation",),
)
_BY_NAME = {library.name: library for library in (*LIBRARIES, _ANY_FLASHINFER, _DRAFT_MODEL)}

# A step never returns to an earlier backend of its row, which may be the one that failed first.
_BACKEND_ORDERS = (
    ("flash_attention", "triton_attention"),
    ("cutlass_linear", "marlin_linear", "triton_linear"),
    ("cutlass_moe", "triton_moe", "marlin_moe"),
)
_HAS_CHEAPER_STEPS = {
    FaultKind.DEVICE_FAULT,
    FaultKind.GRAPH_CAPTURE,
    FaultKind.COMPILE_FAILURE,
    FaultKind.COLLECTIVE_FAILURE,
}
# Such a message names backends that vLLM has already ruled out, or that do not exist.
_NO_LIBRARY_RAN = re.compile(
    r"No valid \w+ backend|Failed to find a kernel|No .{0,30}(?:MoE backend|kernel) supports"
    r"|error: (?:unrecognized )?argument|(?:Unknown|Invalid) [\w ]{0,20}backend"
)


def find(fault: Diagnosis, text: str, frames: Sequence[str]) -> list[Library]:
    """Return the libraries that an error points to."""
    if (evidence := evidence_of(fault, text, frames)) is None:
        return []
    failed = []
    if fault.kind is not FaultKind.WEIGHT_MISMATCH and not _NO_LIBRARY_RAN.search(evidence.text):
        failed = evidence.matching(LIBRARIES) or evidence.matching([_ANY_FLASHINFER])
    # For other faults, the ladder has cheaper steps than giving up speculation.
    if fault.phase is Phase.STARTUP and fault.kind not in _HAS_CHEAPER_STEPS:
        failed += evidence.matching([_DRAFT_MODEL])
    return failed


def named_in(fault: Diagnosis) -> list[Library]:
    return libraries_in(fault, _BY_NAME)


def plan_for(fault: Diagnosis, tried: Collection[str]) -> Plan:
    """Return the steps away from the libraries that failed. `tried` has the earlier steps."""
    failed = named_in(fault)
    ruled_out = {library.name for library in failed} | _unfit_backends(fault.facts)
    for order in _BACKEND_ORDERS:
        latest = max((order.index(step) for step in order if step in tried), default=0)
        ruled_out |= set(order[:latest])
    steps = dict.fromkeys(step for library in failed for step in library.steps)
    return tuple((step,) for step in steps if step not in ruled_out)


def _unfit_backends(facts: Mapping[str, object]) -> set[str]:
    """Return the steps whose backend is known not to run this model on this device."""
    unfit = set()
    if facts.get("platform", "cuda") != "cuda":
        unfit |= {"flash_attention", "cutlass_linear", "marlin_linear", "cutlass_moe", "marlin_moe"}
    if facts.get("platform") in {"cpu", "neuron", "tpu"}:
        unfit |= {"triton_attention", "triton_mla", "triton_linear", "triton_moe"}
    quantization = str(facts.get("quantization", ""))
    if quantization == "None":
        unfit |= {"cutlass_moe", "marlin_moe"}
    elif "mxfp4" in quantization:
        unfit |= {"cutlass_moe"}
    elif "fp4" in quantization:
        unfit |= {"triton_moe", "triton_linear"}
    elif quantization.startswith(("awq", "gptq")):
        unfit |= {"cutlass_moe", "cutlass_linear"}
    return unfit
