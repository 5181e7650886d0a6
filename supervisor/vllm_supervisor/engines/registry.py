"""Lists the adapters. A new engine family has an entry here, and one in `saved_logs.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_supervisor.core.command import Command
from vllm_supervisor.engines.adapter import Adapter
from vllm_supervisor.engines.generic.adapter import GenericAdapter
from vllm_supervisor.engines.sglang import progress as sglang_progress
from vllm_supervisor.engines.sglang.adapter import SglangAdapter, WrappedSglangAdapter
from vllm_supervisor.engines.vllm.adapter import VllmAdapter
from vllm_supervisor.model.names import SITE_RULE

ADAPTERS: tuple[Adapter[Any], ...] = (
    VllmAdapter(),
    SglangAdapter(),
    WrappedSglangAdapter(),
    GenericAdapter(other_metrics=[sglang_progress.parse_metrics]),
)
STEP_NAMES = (*dict.fromkeys(name for each in ADAPTERS for name in each.step_names), SITE_RULE)


def recognise(argv: Sequence[str], environ: Mapping[str, str]) -> tuple[Adapter[Any], Command]:
    """Return the first adapter that knows this command. The generic one knows every command."""
    found = ((adapter, adapter.recognise(argv, environ)) for adapter in ADAPTERS)
    return next((adapter, command) for adapter, command in found if command is not None)
