"""The table of SGLang's releases. `make check-sglang-versions` compares it with the packages."""

from vllm_supervisor.engines.common.versions import KnownReleases, Version
from vllm_supervisor.engines.sglang import flags

KNOWN = KnownReleases("SGLang", (0, 5, 5), (1, 0, 1))

PHASE_FLAGS_SINCE: Version = (0, 5, 14)
"""Decode and prefill graphs have flags of their own."""
CHAT_FROM_IDS_SINCE: Version = (0, 5, 13)
"""A chat takes `input_ids`, and /tokenize takes a chat."""
READY_SINCE: Version = (0, 5, 20)
"""There is a route /ready."""

# Every known release has the other flags and variables that steps set.
ADDED: dict[str, Version] = {
    flags.NO_AUTOTUNE: (0, 5, 7),
    flags.FP8_GEMM_BACKEND: (0, 5, 7),
    flags.NO_FUSED_ALL_REDUCE: (0, 5, 10),
    "SGLANG_CACHE_DIR": (0, 5, 11),
    "SGLANG_JIT_CACHE_DIR": (0, 5, 18),
}


def has(version: Version, name: str) -> bool:
    return version >= ADDED.get(name, KNOWN.oldest)
