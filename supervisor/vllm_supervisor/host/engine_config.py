"""vLLM's own --config file: reading it, and giving a launch an edited copy."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from vllm_supervisor.command.arguments import config_index
from vllm_supervisor.command.options import entry_words
from vllm_supervisor.command.recognise import Command
from vllm_supervisor.settings.files import read_text, yaml_problem
from vllm_supervisor.vocabulary import EngineConfigError, UsageError


def with_config(command: Command) -> Command:
    arguments = command.arguments
    if arguments is None or (index := config_index(arguments.words)) is None:
        return command
    return replace(command, arguments=replace(arguments, config=_read(arguments.words[index])))


@contextmanager
def launchable(command: Command) -> Iterator[list[str]]:
    """The command's words, with a --config path whose content is the command's own.

    That is the user's file, unless a step has edited the content or the file has changed since we
    started: a restart must not bring up a different server. The copy may hold an API key, so it
    lives in memory, behind a link that has the suffix on which vLLM insists.
    """
    argv = list(command.argv)
    arguments = command.arguments
    index = config_index(arguments.words) if arguments else None
    if arguments is None or index is None or _matches(arguments.words[index], arguments.config):
        yield argv
        return
    with (
        os.fdopen(os.memfd_create("vllm-config"), "w") as copy,
        tempfile.TemporaryDirectory(
            prefix="vllm-supervisor-", ignore_cleanup_errors=True
        ) as folder,
    ):
        yaml.safe_dump(dict(arguments.config), copy, sort_keys=False)
        copy.flush()
        link = Path(folder, "config.yaml")
        link.symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
        argv[len(command.program) + index] = str(link)
        yield argv


def _matches(path: str, config: object) -> bool:
    with suppress(UsageError):
        return _read(path) == config
    return False


def _read(path: str) -> dict[Any, Any]:
    try:
        content = yaml.safe_load(read_text(path))
        entries = content.items() if isinstance(content, dict) else ()
        if any("\0" in word for entry in entries for word in entry_words(*entry)):
            raise UsageError(f"{path} holds a NUL character")
    except UsageError as error:
        raise EngineConfigError(f"vLLM's --config: {error}") from None
    except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
        raise EngineConfigError(f"vLLM's --config: {yaml_problem(path, error)}") from None
    if not isinstance(content, dict):
        raise EngineConfigError(f"vLLM's --config: {path} holds no `flag: value` lines")
    return content
