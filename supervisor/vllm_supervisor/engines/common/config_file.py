"""Reads an engine's own --config file, and gives a launch an edited copy of it."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from vllm_supervisor.model.errors import EngineConfigError, UsageError
from vllm_supervisor.util.files import open_memory_file
from vllm_supervisor.util.text_file import read_text, yaml_problem


class ConfigFormat(NamedTuple):
    """Each method takes the engine's own arguments. All but `paths` and `caveats` may block."""

    engine: str
    entry_words: Callable[[Any, Any], list[str]]
    """This returns the arguments that the engine makes of one key and its value."""
    may_be_empty: bool = False

    def paths(self, words: Sequence[str]) -> tuple[str, ...]:
        return () if (index := _index_of_path(words)) is None else (words[index],)

    def caveats(self, words: Sequence[str]) -> list[str]:
        warning = f"{self.engine} ignores --config=FILE; write --config FILE, with a space"
        return [warning] if any(word.startswith("--config=") for word in words) else []

    def read(self, words: Sequence[str]) -> dict[Any, Any]:
        if (index := _index_of_path(words)) is None:
            return {}
        path, whose = words[index], f"{self.engine}'s --config"
        try:
            content = yaml.safe_load(read_text(path))
            content = {} if content is None and self.may_be_empty else content
            entries = content.items() if isinstance(content, dict) else ()
            if any("\0" in word for entry in entries for word in self.entry_words(*entry)):
                raise UsageError(f"{path} holds a NUL character")
        except UsageError as error:
            raise EngineConfigError(f"{whose}: {error}") from None
        except (yaml.YAMLError, ValueError, TypeError, RecursionError) as error:
            raise EngineConfigError(f"{whose}: {yaml_problem(path, error)}") from None
        if not isinstance(content, dict):
            raise EngineConfigError(f"{whose}: {path} holds no `flag: value` lines")
        return content

    def still_has(self, words: Sequence[str], content: Mapping[Any, Any]) -> bool:
        """False after a step has edited the content, or if the file has changed since we read it.

        A restart must not bring up a different server.
        """
        with suppress(UsageError):
            return self.read(words) == content
        return False


@contextmanager
def with_config_copy(
    program: Sequence[str], words: Sequence[str], content: Mapping[Any, Any]
) -> Iterator[list[str]]:
    """Yield the command's words, with the path of a copy of its --config content.

    The copy may hold an API key, so it lives in memory, behind a link that has the suffix on which
    the engines insist.
    """
    if (index := _index_of_path(words)) is None:
        yield [*program, *words]
        return
    with (
        os.fdopen(open_memory_file("engine-config"), "w") as copy,
        tempfile.TemporaryDirectory(
            prefix="vllm-supervisor-", ignore_cleanup_errors=True
        ) as folder,
    ):
        yaml.safe_dump(dict(content), copy, sort_keys=False)
        copy.flush()
        link = Path(folder, "config.yaml")
        link.symlink_to(f"/proc/{os.getpid()}/fd/{copy.fileno()}")
        yield [*program, *words[:index], str(link), *words[index + 1 :]]


def _index_of_path(words: Sequence[str]) -> int | None:
    return words.index("--config") + 1 if "--config" in words[:-1] else None
