"""Lists the engines whose saved logs `diagnose` reads. It imports far less than the registry."""

from collections.abc import Callable
from typing import NamedTuple

from vllm_supervisor.core.command import Command
from vllm_supervisor.engines.sglang import command as sglang_command
from vllm_supervisor.engines.sglang.logs import SGLANG_LOGS
from vllm_supervisor.engines.vllm import command as vllm_command
from vllm_supervisor.engines.vllm.logs import VLLM_LOGS
from vllm_supervisor.logs.dialect import LogDialect
from vllm_supervisor.model.records import Diagnosis

_SAMPLE = 2**17


class LoggedEngine(NamedTuple):
    logs: LogDialect
    command_of: Callable[[Diagnosis], Command]
    """It returns a command with what the log shows of the real one."""


DEFAULT_ENGINE = LoggedEngine(VLLM_LOGS, vllm_command.logged_command)
_ENGINES = (DEFAULT_ENGINE, LoggedEngine(SGLANG_LOGS, sglang_command.logged_command))


def engine_of(text: str) -> LoggedEngine:
    """One engine may import the other's modules, so the most signs win. The default wins a tie."""
    sample = text if len(text) < 2 * _SAMPLE else text[:_SAMPLE] + text[-_SAMPLE:]
    return max(_ENGINES, key=lambda engine: len(engine.logs.signs.findall(sample)))
