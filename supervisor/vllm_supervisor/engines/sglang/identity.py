"""Sorts SGLang's flags by what they bear on: the answers, the engine's faults, or neither."""

from vllm_supervisor.engines.adapter import ModelIdentity
from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.arguments import Arguments

_OF_THE_ANSWERS = """
    chat-template completion-template dtype hf-chat-template-name json-model-override-args
    kv-cache-dtype load-format lora-paths model-impl preferred-sampling-params quantization
    reasoning-parser revision sampling-defaults served-model-name tokenizer-mode tokenizer-path
    tool-call-parser
"""
# A change to one of these keeps the steps. A flag that is not listed counts as related.
_UNRELATED_TO_FAULTS = """
    chat-template completion-template config download-dir enable-cache-report enable-metrics
    fastapi-root-path host log-level log-level-http log-requests log-requests-level port
    random-seed reasoning-parser served-model-name tool-call-parser
"""


def model_identity(arguments: Arguments) -> ModelIdentity:
    """No stream goes on across a change of this."""
    names = [f"--{name}" for name in _OF_THE_ANSWERS.split()]
    kept = sorted(
        (option.flag, *option.values)
        for option in arguments.options
        if option.flag and any(name.startswith(option.flag) for name in names)  # An abbreviation.
    )
    values = {arguments.model or "", *(value for _, *values in kept for value in values)}
    paths = {*values, *(value.partition("=")[2] for value in values)}  # An adapter is NAME=PATH.
    return ModelIdentity(repr([arguments.model, kept]), tuple(sorted(paths - {""})))


def engine_options(arguments: Arguments) -> list[tuple[str, ...]]:
    """Return the flags that bear on faults, whatever their order and wherever they are given."""
    unrelated = (f"--{name}" for name in _UNRELATED_TO_FAULTS.split())
    related = arguments.without(*unrelated, *flags.SECRETS, *flags.TLS).options
    return sorted((option.flag or flags.MODEL, *option.values) for option in related)
