"""The vLLM flags that decide what an answer is, so that no stream goes on across a change."""

from vllm_supervisor.engines.adapter import ModelIdentity
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.options import entry_words, split

_NAMES = """
    chat-template chat-template-content-format code-revision config-format convert
    default-chat-template-kwargs dtype generation-config hf-config-path hf-overrides kv-cache-dtype
    load-format logits-processors lora-modules model model-impl override-generation-config
    quantization quantization-config reasoning-parser reasoning-parser-plugin revision runner
    served-model-name tokenizer tokenizer-mode tokenizer-revision tool-call-parser
    tool-parser-plugin
"""
_FLAGS = [f"--{name}" for name in _NAMES.split()]


def model_identity(arguments: Arguments) -> ModelIdentity:
    in_config = (entry_words(key, value) for key, value in arguments.config.items())
    options = (
        o for words in (*in_config, arguments.words) for o in split(words, arguments.version)
    )
    named = [(o.flag.name if o.flag else o.spelling, o) for o in options]
    kept = [
        (name, *option.keys, *option.values)
        for name, option in named
        if name and any(flag.startswith(name) for flag in _FLAGS)  # vLLM takes abbreviations.
    ]
    # A model that we cannot find follows some unknown flag, so then every word counts.
    text = repr([arguments.model or arguments.words, sorted(kept, key=lambda option: option[0])])
    values = [arguments.model or "", *(value for _, *values in kept for value in values)]
    # --lora-modules has the form NAME=PATH.
    paths = {*values, *(value.partition("=")[2] for value in values)}
    return ModelIdentity(text, tuple(sorted(paths - {""})))
