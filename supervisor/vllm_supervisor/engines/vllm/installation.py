"""Finds vLLM on the disk, and says how it shows on a machine."""

import shutil
import sys
from pathlib import Path

from vllm_supervisor.engines.vllm.steps import CACHES
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.process.activity import Footprint

FOOTPRINT = Footprint(
    title_prefix="VLLM::", cache_variables=tuple(CACHES), home_caches=(".cache/vllm",)
)


def find_vllm() -> str:
    found = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    if found is None:
        raise UsageError(
            "found no `vllm` on PATH or beside this program; install vLLM, "
            "or name it with `vllm-supervisor run -- /path/to/vllm serve ...`"
        )
    return found
