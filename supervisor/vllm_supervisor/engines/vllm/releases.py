"""The table of vLLM's releases: which flags, variables, backends and defaults each one has.

A name is a flag or a variable. After a space, it may have one of its values, or a key of its JSON.
`make check-versions` compares the table with the packages that vLLM has published.
"""

from typing import NamedTuple

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm.version import OLDEST


class Span(NamedTuple):
    added: Version = OLDEST
    removed: Version | None = None


def _since(minor: int, patch: int = 0) -> Span:
    return Span((0, minor, patch))


def _until(minor: int, since: Version = OLDEST) -> Span:
    return Span(since, (0, minor, 0))


_ALWAYS = Span()

NAMES = {
    # Graphs, scheduling and speculation.
    "--enforce-eager": _ALWAYS,
    "--async-scheduling": _ALWAYS,
    "--optimization-level": _since(12),
    "--cuda-graph-sizes": _until(13),
    "--cudagraph-capture-sizes": _since(11, 1),
    "--max-cudagraph-capture-size": _since(11, 1),
    "--compilation-config mode": _since(11, 1),
    "--compilation-config cudagraph_mode": _ALWAYS,
    "--compilation-config cudagraph_capture_sizes": _ALWAYS,
    "--compilation-config max_cudagraph_capture_size": _since(11, 1),
    "--compilation-config prefill_cudagraph_capture_token_sizes": _since(34),
    "--compilation-config max_prefill_cudagraph_capture_tokens": _since(34),
    "--compilation-config decode_cudagraph_capture_request_sizes": _since(34),
    "--compilation-config max_decode_cudagraph_capture_requests": _since(34),
    "--speculative-config": _ALWAYS,
    "--speculative-config enable_adaptive_verification": _since(28),
    "--speculative-config kv_cache_dtype": _since(26),
    "--spec-method": _since(22),
    "--spec-model": _since(22),
    "--spec-tokens": _since(22),
    "--per-request-spec-decode-metrics": _since(29),
    # Limits and memory.
    "--max-model-len": _ALWAYS,
    "--max-num-seqs": _ALWAYS,
    "--max-num-active-seqs": _since(31),
    "--max-num-batched-tokens": _ALWAYS,
    "--max-lora-rank": _ALWAYS,
    "--gpu-memory-utilization": _ALWAYS,
    "--enable-extensible-kv-cache": _since(34),
    "VLLM_CACHE_ROOT": _ALWAYS,
    "VLLM_WORKER_MULTIPROC_METHOD": _ALWAYS,
    "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": _ALWAYS,
    "VLLM_WSL2_ENABLE_PIN_MEMORY": _since(24),
    "VLLM_ENABLE_CUDA_COMPATIBILITY": _since(17),
    "VLLM_USE_V2_MODEL_RUNNER": _until(34, since=(0, 12, 0)),
    # Attention.
    "--attention-backend FLASH_ATTN": _since(13),
    "--attention-backend TRITON_ATTN": _since(13),
    "--attention-backend TRITON_MLA": _since(13),
    "--attention-config backend": _since(13),
    "VLLM_ATTENTION_BACKEND FLASH_ATTN": _until(15),
    "VLLM_ATTENTION_BACKEND TRITON_ATTN": _until(15),
    "VLLM_ATTENTION_BACKEND TRITON_MLA": _until(15),
    "--mm-encoder-attn-backend TORCH_SDPA": _since(11, 1),
    "--gdn-prefill-backend triton": _since(18),
    # Linear and MoE kernels.
    "--linear-backend cutlass": _since(22),
    "--linear-backend marlin": _since(22),
    "--linear-backend triton": _since(22),
    "--moe-backend cutlass": _since(17),
    "--moe-backend marlin": _since(17),
    "--moe-backend triton": _since(17),
    "VLLM_TEST_FORCE_FP8_MARLIN": _until(29),
    "VLLM_MXFP4_USE_MARLIN": _until(24, since=(0, 11, 1)),
    "VLLM_NVFP4_GEMM_BACKEND cutlass": _until(24, since=(0, 11, 1)),
    "VLLM_NVFP4_GEMM_BACKEND marlin": _until(24, since=(0, 15, 0)),
    "VLLM_USE_DEEP_GEMM": _ALWAYS,
    # FlashInfer.
    "--enable-flashinfer-autotune": _since(16),
    "VLLM_USE_FLASHINFER_SAMPLER": _ALWAYS,
    "VLLM_USE_FLASHINFER_MOE_FP16": _until(24),
    "VLLM_USE_FLASHINFER_MOE_FP8": _until(24),
    "VLLM_USE_FLASHINFER_MOE_FP4": _until(24),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_BF16": _until(24),
    "VLLM_USE_FLASHINFER_MOE_MXFP4_MXFP8": _until(24),
    "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": _since(14),
    "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": _since(11, 1),
    # Collectives.
    "--disable-custom-all-reduce": _ALWAYS,
    "--compilation-config pass_config.fuse_allreduce_rms": _since(12),
    "--compilation-config pass_config.enable_fi_allreduce_fusion": _until(13),
    "--all2all-backend allgather_reducescatter": _since(11, 1),
    "VLLM_ALL2ALL_BACKEND allgather_reducescatter": _until(16),
    "VLLM_ALLREDUCE_USE_FLASHINFER": _since(17),
    "VLLM_ALLREDUCE_USE_SYMM_MEM": _ALWAYS,
    "VLLM_USE_NCCL_SYMM_MEM": _ALWAYS,
    # Ray.
    "VLLM_RAY_EXTRA_ENV_VARS_TO_COPY": _since(17),
    # ROCm.
    "VLLM_ROCM_USE_SKINNY_GEMM": _ALWAYS,
    "VLLM_ROCM_USE_AITER": _ALWAYS,
    "VLLM_ROCM_USE_AITER_MOE": _ALWAYS,
    "VLLM_ROCM_USE_AITER_LINEAR": _ALWAYS,
    "VLLM_ROCM_USE_AITER_TRITON_GEMM": _since(11, 1),
    "VLLM_ROCM_USE_AITER_FP8BMM": _ALWAYS,
    "VLLM_ROCM_USE_AITER_FP4BMM": _since(15),
    "VLLM_ROCM_USE_AITER_RMSNORM": _ALWAYS,
    "VLLM_ROCM_USE_AITER_TRITON_ROPE": _since(11, 1),
    "VLLM_ROCM_USE_AITER_MLA": _ALWAYS,
    "VLLM_ROCM_USE_AITER_MHA": _ALWAYS,
    "VLLM_ROCM_USE_AITER_UNIFIED_ATTENTION": _since(11, 1),
    "VLLM_ROCM_USE_AITER_CUSTOM_AR": _since(25),
}

# Each default on a GPU, by the release that introduced it.
DEFAULTS: dict[str, dict[Version, float]] = {
    "--gpu-memory-utilization": {OLDEST: 0.9, (0, 20, 0): 0.92, (0, 34, 0): 1.0},
    "--max-lora-rank": {OLDEST: 16},
    "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": {(0, 11, 1): 394 << 20},
}
PLAIN_CACHE_UTILIZATION = 0.92
"""The highest default of --gpu-memory-utilization without the extensible KV cache."""


def has(version: Version, name: str) -> bool:
    added, removed = NAMES[name]
    return added <= version and (removed is None or version < removed)


def lacks(version: Version, name: str) -> bool:
    """A name that is not in the table belongs to another program, so no release lacks it."""
    return name in NAMES and not has(version, name)


def default(version: Version, name: str) -> float | None:
    values = [value for since, value in DEFAULTS[name].items() if since <= version]
    return values[-1] if values else None
