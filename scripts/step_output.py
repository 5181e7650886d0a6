"""Takes every step for one release of vLLM, and lists the flags and variables that result."""

from collections.abc import Iterator
from typing import Any

from vllm_supervisor.core.command import Change, Value
from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.command import VllmCommand
from vllm_supervisor.engines.vllm.options import split
from vllm_supervisor.engines.vllm.steps import STEPS

SAMPLE_VALUES: dict[type | None, Value] = {None: None, int: 64, float: 0.5, str: "/fresh"}


def names_written(release: Version) -> Iterator[tuple[str, str]]:
    """Yield each step with each name that it sets, in the form that the table of releases uses."""
    plain = VllmCommand(("vllm", "serve"), Arguments((), version=release))
    for step, traits in STEPS.items():
        command = plain.with_change(Change(step, SAMPLE_VALUES[traits.value_type]))
        for name, text in command.variables.items():
            if name.startswith("VLLM_"):
                yield step, f"{name} {text}" if text[0].isalpha() else name
        for option in split(command.arguments.words, release):
            assert option.flag, f"the step {step} sets {option.spelling}, which is not in flags.py"
            if option.flag is flags.COMPILATION_CONFIG:
                details = list(_keys(command.arguments.object(option.flag) or {}))
            else:
                details = [value for value in option.values if value[0].isalpha()]
            for detail in details or [""]:
                yield step, f"{option.flag.name} {detail}".rstrip()


def _keys(config: dict[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        yield from (f"{key}.{inner}" for inner in value) if isinstance(value, dict) else [key]
