"""What the steps of all engines have in common: their values, and their compile caches."""

import sys
from collections.abc import Mapping

from vllm_supervisor.core.command import Value
from vllm_supervisor.model.text import fits_system_call

FRESH_CACHE = "fresh_compile_cache"
LIBRARY_CACHES = {
    "TRITON_CACHE_DIR": "triton",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
}


def is_valid(value: Value, value_type: type | None) -> bool:
    if value is None or value_type is None:
        return value is None and value_type is None
    if isinstance(value, str):
        return value_type is str and fits_system_call(value)
    return isinstance(value, value_type) and 0 < value <= sys.float_info.max


def fresh_caches(
    folder: Value, parts: Mapping[str, str], environ: Mapping[str, str], home: str | None
) -> dict[str, str]:
    """`parts` gives each variable its subfolder. `home` is FlashInfer's base without a variable."""
    caches = {name: f"{folder}/{part}" for name, part in parts.items()}
    # FlashInfer's cache also has downloaded kernels, which an offline host cannot get again.
    base = environ.get("FLASHINFER_WORKSPACE_BASE") or home
    if base and "FLASHINFER_CUBIN_DIR" not in environ:
        caches["FLASHINFER_CUBIN_DIR"] = f"{base}/.cache/flashinfer/cubins"
    return caches
