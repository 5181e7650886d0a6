"""Reads facts from SGLang's log, and uses them to make a diagnosis more exact."""

import re
from collections.abc import Sequence

from vllm_supervisor.engines.common.libraries import with_libraries
from vllm_supervisor.engines.sglang import libraries
from vllm_supervisor.logs.facts import FactPatterns, Facts
from vllm_supervisor.model.records import Diagnosis

_NUMBER = r"\d+(?:\.\d+)?"


def _setting(name: str, fact: str, value: str = _NUMBER) -> tuple[str, str]:
    """SGLang logs its resolved settings as a dict, and older releases as a call."""
    return "server_args=", rf"\b{name}(?:': |=)'?(?P<{fact}>{value})"


_PATTERNS = FactPatterns(
    _setting("model_path", "model", "[^']+"),
    _setting("device", "platform", "cpu|cuda|xpu|npu"),
    _setting("quantization", "quantization", r"[\w-]+"),
    _setting("tp_size", "tensor_parallel_size"),
    _setting("speculative_algorithm", "speculation", r"(?!None)\w+"),
    _setting("mem_fraction_static", "mem_fraction_static"),
    _setting("chunked_prefill_size", "chunked_prefill_size"),
    _setting("page_size", "page_size"),
    _setting("cuda_graph_max_bs", "largest_decode_graph"),
    ("server_args=", r"\bdecode\W[^)}]{0,80}?max_bs(?:': |=)(?P<largest_decode_graph>\d+)"),
    ("Load weight end", r"type=(?P<architecture>\w+)"),
    ("Load weight end", rf"mem usage=(?P<weights_gib>{_NUMBER})"),
    ("max_total_num_tokens=", r"^max_total_num_tokens=(?P<kv_cache_tokens>\d+)"),
    ("max_total_num_tokens=", r", max_running_requests=(?P<max_running_requests>\d+)"),
    ("max_total_num_tokens=", r", context_len=(?P<max_model_len>\d+)"),
    ("--mem-fraction-static above", rf"above (?P<smallest_fraction>{_NUMBER})"),
    ("derived context_length", r"derived context_length \((?P<model_context>\d+)"),
    (
        "default chat sampling",
        r"'repetition_penalty': (?P<default_penalty>(?!1(?:\.0*)?[,}])[\d.]+)",
    ),
)
_ON_ROCM = re.compile(r"\bHIP error|\[aiter\]")


def gather_facts(facts: Facts, message: str, source: str) -> None:
    _PATTERNS.gather(facts, message)
    if _ON_ROCM.search(message, 0, 200):  # Its settings call such a device `cuda`.
        facts["platform"] = "rocm"


def refine(found: Diagnosis, text: str, frames: Sequence[str]) -> Diagnosis:
    return with_libraries(found, libraries.find(found, text, frames))
