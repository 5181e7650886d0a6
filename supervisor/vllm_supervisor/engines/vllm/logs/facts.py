"""Reads facts from vLLM's log, and uses them to make a diagnosis more exact."""

import re
from collections.abc import Sequence
from dataclasses import replace

from vllm_supervisor.engines.common.libraries import with_libraries
from vllm_supervisor.engines.vllm import libraries
from vllm_supervisor.engines.vllm.logs.hints import with_hints
from vllm_supervisor.logs import shapes
from vllm_supervisor.logs.facts import FactPatterns, Facts, in_full_capture
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.records import Diagnosis

_DEFAULTS = r"^(?:Default vLLM|Using default chat) sampling param.*"
_PATTERNS = FactPatterns(
    ("version ", r"^(?:vLLM API server|[▄▀█ ]+) version (?P<version>\d[\w.+]+)"),
    ("LLM engine (v", r"LLM engine \(v(?P<version>\d[\w.+]+)\)"),
    ("detected platform", r"detected platform (?P<platform>\w+)"),
    ("with config", r"with config: model='(?P<model>[^']+)'"),
    ("with config", r" quantization=(?P<quantization>[\w-]+)"),
    ("with config", r" tensor_parallel_size=(?P<tensor_parallel_size>\d+)"),
    ("with config", r" pipeline_parallel_size=(?P<pipeline_parallel_size>\d+)"),
    ("with config", r" data_parallel_size=(?P<data_parallel_size>\d+)"),
    ("with config", r" max_seq_len=(?P<max_model_len>\d+)"),
    # The last of the compiler's ranges ends at the largest batch size.
    (
        "chunked_prefill=True",
        r"'compile_ranges_\w+': \[(?:\d+, )*(?P<max_num_batched_tokens>\d+)]",
    ),
    ("non-default args", r"'model(?:_tag)?': '(?P<model>[^']+)'"),
    ("non-default args", r"'quantization': '(?P<quantization>[\w-]+)'"),
    ("non-default args", r"'tensor_parallel_size': (?P<tensor_parallel_size>\d+)"),
    ("Starting to load model", r"load model (?P<model>\S+?)\.\.\."),
    ("Resolved architecture", r": (?P<architecture>\w+)"),
    ("Using max model len", r"len (?P<max_model_len>\d+)"),
    ("in world size 1 ", r"world size (?P<tensor_parallel_size>1) is assigned"),
    ("Model loading took", r"took (?P<weights_gib>\d+(?:\.\d*)?) Gi?B"),
    ("Available KV cache memory", r": (?P<kv_cache_gib>-?\d+(?:\.\d*)?) GiB"),
    ("KV cache size", r"size: (?P<kv_cache_tokens>\d[\d,]*) tokens"),
    ("Capturing", r"^Capturing \w+ graphs \([^)]*?(?P<capture_mode>PIECEWISE|FULL)\)"),
    ("maximum model length is", r"length is (?P<longest_context_that_fits>\d+)"),
    ("stored in KV cache", r"stored in KV cache \((?P<longest_context_that_fits>\d+)\)"),
    ("KV cache is needed", r"\((?P<kv_cache_needed_gib>\d+(?:\.\d*)?) GiB KV cache is needed"),
    ("KV cache is needed", r"available KV cache memory \((?P<kv_cache_gib>\d+(?:\.\d*)?) GiB"),
    ("Chunked prefill is enabled", r"tokens=(?P<max_num_batched_tokens>\d+)"),
    ("Setting attention block size", r"size to (?P<block_tokens>\d+) tokens"),
    ("Raising max_num_batched_tokens", r" to (?P<media_item_tokens>\d+) to accommodate"),
    ("Encoder cache will", r"of (?P<encoder_tokens>\d+) tokens, and \w+ with (?P<media_items>\d+)"),
    ("Mamba cache blocks", r"blocks \((?P<mamba_blocks>\d+)\)"),
    ("is less than", r"\((?P<free_gib>\d+(?:\.\d*)?)/(?P<total_gib>\d+(?:\.\d*)?) GiB\)"),
    ("derived max_model_len", r"derived max_model_len \(\w+=(?P<model_context>\d+)"),
    ("sampling param", rf"{_DEFAULTS}'max_tokens': (?P<default_max_tokens>\d+)"),
    (
        "sampling param",
        rf"{_DEFAULTS}'(?:presence|frequency)_penalty': (?P<default_penalty>-?[0.]*[1-9][\d.]*)",
    ),
    ("--logfile", r"neuronx-cc.*--logfile(?:=|', '| )(?P<compiler_log>[^\s'\",\]]+)"),
)
_PLATFORM_SIGN = re.compile(
    r"(?P<neuron>libneuronxla|neuronx|\bNeuron:)|(?P<ascend>vllm[_-]ascend|torch_npu)"
    r"|(?P<tpu>tpu_(?:inference|worker))|(?P<xpu>\bxpu(?:_worker)?\.py)"
    r"|(?P<rocm>\brocm\.py|\bHIP error|\[aiter\])|(?P<cuda>\bcuda\.py:\d)"
    r"|(?P<cpu>\bcpu_(?:worker|model_runner)\.py)"
)


def gather_facts(facts: Facts, message: str, source: str) -> None:
    if "platform" not in facts and (sign := _PLATFORM_SIGN.search(f"{source} {message[:200]}")):
        facts["platform"] = sign.lastgroup or ""
    if message.startswith("Graph capturing finished"):
        facts.pop("capture_mode", None)
    _PATTERNS.gather(facts, message)
    # vLLM captures the PIECEWISE graphs first, and then the FULL ones.
    if message.startswith("Capturing") and "PIECEWISE): 100%" in message:
        facts["piecewise_captured"] = True
    elif message.startswith("Forcing --disable_chunked_mm_input"):
        facts["whole_media_items"] = True
    elif message.startswith(("Extensible KV cache off", "Disabling the extensible KV cache")):
        facts["extensible_kv_cache"] = False


def refine(found: Diagnosis, text: str, frames: Sequence[str]) -> Diagnosis:
    found = with_hints(_with_known_cause(found, text, frames), text)
    if frames and "vllm/v1/worker/gpu/" in frames[-1]:
        found = replace(found, facts={**found.facts, "in_new_runner": True})
    return with_libraries(found, libraries.find(found, text, frames))


def _with_known_cause(found: Diagnosis, text: str, frames: Sequence[str]) -> Diagnosis:
    if found.kind is FaultKind.DEVICE_FAULT and in_full_capture(found.facts):
        return replace(
            found,
            explanation="A kernel faulted while vLLM captured the FULL graphs. It had already "
            "captured the PIECEWISE graphs, so the model likely runs with piecewise graphs alone.",
            advice=("""Start with --compilation-config '{"cudagraph_mode": "PIECEWISE"}'.""",),
        )
    is_mamba_on_rocm = found.facts.get("platform") == "rocm" and any("mamba" in f for f in frames)
    if found.kind is FaultKind.WEIGHT_MISMATCH and is_mamba_on_rocm and shapes.transposed(text):
        return replace(
            found,
            explanation=f"{found.explanation} The Hygon DCU build is known to do that with Mamba "
            "weights on ROCm.",
            advice=(
                "On a Hygon DCU, set VLLM_USE_NN=0 and TRITON_MOVE_LOAD_TOFRONT_DOT=0. Its users "
                "report that Qwen3-Next needs both, but this is not confirmed.",
                shapes.PARALLELISM_WILL_NOT_HELP,
            ),
        )
    return found
