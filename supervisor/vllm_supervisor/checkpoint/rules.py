"""Checks a checkpoint's config against its tensors' names, types and shapes.

A finding must be certain. False alarms on good checkpoints would teach people to ignore the check.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from vllm_supervisor.logs.explain import LONGEST_CAUSE
from vllm_supervisor.logs.shapes import (
    PACKED_BITS,
    PARALLELISM_WILL_NOT_HELP,
    USE_ANOTHER_CHECKPOINT,
)
from vllm_supervisor.model.faults import FaultKind
from vllm_supervisor.model.names import Phase
from vllm_supervisor.model.records import Diagnosis, plain_diagnosis

_INTEGER_TYPES = {"U8", "I8", "U16", "I16", "U32", "I32"}
_PLAIN_TYPES = {"F16", "BF16", "F32"}
_PACKED_NAMES = (".qweight", ".weight_packed", "_proj_blocks")
_QUANTIZATION_KEYS = ("quant_method", "quant_algo", "config_groups", "load_in_4bit", "load_in_8bit")
_LAYER = re.compile(r"model\.layers\.(\d{1,6})\.")
# In these model families, tensor names and shapes follow from config.json in the same way.
_DENSE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite"}
_DENSE |= {"olmo2", "olmo3", "phi3", "smollm3"}
_MIXTURES = {"mixtral", "qwen2_moe", "qwen3_moe", "glm4_moe", "gpt_oss"}
_MOST_SAMPLES = 4096


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]


@dataclass
class Inventory:
    """Summarises the headers as they are read, because a big model has 100,000 tensors."""

    config: Mapping[str, Any]
    has_quantization_file: bool = False
    saved_by_mlx: bool = False
    has_biases: bool = False
    packed: Tensor | None = None
    layers: set[int] = field(default_factory=set)
    samples: list[Tensor] = field(default_factory=list)

    def add(self, name: str, dtype: str, shape: list[int]) -> None:
        is_weight = name.endswith(".weight")
        if (
            dtype in _INTEGER_TYPES
            and len(shape) > 1
            and (is_weight or name.endswith(_PACKED_NAMES))
        ):
            # The output projection makes the clearest example, because its width is in the config.
            if self.packed is None or ("down_proj" in name and "down_proj" not in self.packed.name):
                self.packed = Tensor(name, dtype, shape)
        elif not is_weight:
            self.has_biases |= name.endswith(".biases")
        elif "expert" not in name:
            if layer := _LAYER.match(name):
                self.layers.add(int(layer[1]))
            if dtype in _PLAIN_TYPES and len(self.samples) < _MOST_SAMPLES:
                self.samples.append(Tensor(name, dtype, shape))


def finding(kind: FaultKind, cause: str, explanation: str, *advice: str) -> Diagnosis:
    found = plain_diagnosis(kind, Phase.STARTUP, cause[:LONGEST_CAUSE])
    return replace(found, explanation=explanation, advice=advice)


def judge(inventory: Inventory) -> Diagnosis | None:
    """Return the first problem with the tensors, or None if there is none."""
    return _undeclared_quantization(inventory) or next(_config_mismatches(inventory), None)


def sharpen(diagnosis: Diagnosis, found: Diagnosis | None, was_loading: bool) -> Diagnosis:
    """Add the check's finding to the diagnosis of a failed start, if it could be the cause."""
    related = {FaultKind.WEIGHT_MISMATCH, FaultKind.MODEL_UNAVAILABLE, FaultKind.MODEL_UNSUPPORTED}
    is_related = diagnosis.kind in related or (
        diagnosis.kind is FaultKind.ENGINE_CRASH and was_loading
    )
    if found is None or diagnosis.phase is not Phase.STARTUP or not is_related:
        return diagnosis
    explanation = f"The check of the checkpoint found: {found.root_cause}. {found.explanation}"
    # A crash may have another cause, so its own explanation is kept.
    if diagnosis.kind is FaultKind.ENGINE_CRASH:
        return replace(
            diagnosis, explanation=f"{diagnosis.explanation} {explanation}", advice=found.advice
        )
    return replace(diagnosis, explanation=explanation, advice=found.advice)


def _undeclared_quantization(inventory: Inventory) -> Diagnosis | None:
    tensor, config = inventory.packed, inventory.config
    if tensor is None or inventory.has_quantization_file or _declares_quantization(config):
        return None
    cause = f"{tensor.name} is {tensor.dtype} with shape {tensor.shape}"
    text_config = config.get("text_config")
    width = (text_config if isinstance(text_config, dict) else config).get("intermediate_size")
    bits = None
    if ".mlp.down_proj.weight" in tensor.name and isinstance(width, int) and width > 0:
        bits = Fraction(int(tensor.dtype[1:]) * tensor.shape[-1], width)
    packed = f"{bits}-bit weights" if bits in PACKED_BITS else "weights"

    declared_by_mlx = isinstance(config.get("quantization"), dict)
    if tensor.dtype == "U32":
        is_sure = inventory.saved_by_mlx or inventory.has_biases or declared_by_mlx
        return finding(
            FaultKind.WEIGHT_MISMATCH,
            cause,
            f"These are {packed} packed in uint32: {'' if is_sure else 'most likely '}an MLX "
            "checkpoint for Apple hardware, which the engine cannot load.",
            USE_ANOTHER_CHECKPOINT,
            PARALLELISM_WILL_NOT_HELP,
        )
    return finding(
        FaultKind.WEIGHT_MISMATCH,
        f"{cause}, but config.json names no quant_method",
        f"These are quantised {packed}, and the engine will build unquantised layers for them.",
        "Restore the quantization_config that was published with the checkpoint.",
        "If the model's card gives your engine a flag that names the method, start with that flag.",
    )


def _declares_quantization(config: Mapping[str, Any], depth: int = 4) -> bool:
    """Return whether the config names a quantisation method.

    MLX also writes a quantization_config, but it holds only the bits, a group size and a mode.
    """
    return any(key in config for key in _QUANTIZATION_KEYS) or any(
        isinstance(value, dict) and _declares_quantization(value, depth - 1)
        for value in config.values()
        if depth
    )


def _config_mismatches(inventory: Inventory) -> Iterator[Diagnosis]:
    config = inventory.config
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _DENSE | _MIXTURES or "auto_map" in config:
        return
    explanation = "config.json and the weights do not describe the same model."
    advice = "Take both from the same revision of the same repository."
    expected = _expected_shapes(config, family in _DENSE)
    for name, _, shape in inventory.samples:
        wanted = expected.get(_LAYER.sub("", name))
        # Draft models and bitsandbytes keep these names and change the rank or one dimension.
        if wanted and len(shape) == len(wanted) and 1 not in shape[1:]:
            for (key, size), actual in zip(wanted, shape, strict=True):
                if isinstance(size, int) and size != actual:
                    cause = f"{name} has shape {shape}, but config.json gives {key} = {size}"
                    yield finding(FaultKind.WEIGHT_MISMATCH, cause, explanation, advice)

    layers = config.get("num_hidden_layers")
    if isinstance(layers, int) and inventory.layers and max(inventory.layers) + 1 < layers:
        cause = (
            f"config.json gives {layers} layers, but the weights have {max(inventory.layers) + 1}"
        )
        yield finding(FaultKind.WEIGHT_MISMATCH, cause, explanation, advice)


def _expected_shapes(config: Mapping[str, Any], dense: bool) -> dict[str, list[tuple[str, Any]]]:
    def size(key: str) -> tuple[str, Any]:
        return key, config.get(key)

    hidden, unchecked = size("hidden_size"), ("", None)
    heads, kv_heads = config.get("num_attention_heads"), config.get("num_key_value_heads")
    head_size = config.get("head_dim")
    # Only these families compute a missing head size. Others have a default of their own.
    derives = config["model_type"] in {"llama", "mistral", "qwen2", "mixtral"}
    if head_size is None and derives and isinstance(hidden[1], int) and isinstance(heads, int):
        head_size = hidden[1] // heads if heads else None
    kv_rows = (
        kv_heads * head_size if isinstance(kv_heads, int) and isinstance(head_size, int) else None
    )
    shapes = {
        "model.embed_tokens.weight": [size("vocab_size"), hidden],
        "input_layernorm.weight": [hidden],
        "self_attn.k_proj.weight": [("num_key_value_heads x head_dim", kv_rows), unchecked],
    }
    if dense:
        shapes["mlp.down_proj.weight"] = [hidden, size("intermediate_size")]
        shapes["mlp.up_proj.weight"] = [size("intermediate_size"), hidden]
    return shapes
