"""Splits a command line into options, as vLLM's FlexibleArgumentParser does.

Lossless: joining the `words` of the options gives the command line back.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.flags import Flag, Takes
from vllm_supervisor.engines.vllm.version import (
    CAPTURE_CAP_SINCE,
    FALSE_IN_CONFIG_SINCE,
    NEWEST,
    OPTIMIZATION_LEVEL_SINCE,
)
from vllm_supervisor.model.values import parse_int

_NEGATIVE_NUMBER = re.compile(r"-\d*\.?\d+")


@dataclass(frozen=True)
class Option:
    """A flag with its values, or a positional argument, whose spelling is empty."""

    words: tuple[str, ...]
    spelling: str = ""
    flag: Flag | None = None
    values: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """What follows the dots in `-cc.pass_config.fuse=true`."""


def split(words: Sequence[str], version: Version) -> Iterator[Option]:
    at = 0
    while at < len(words):
        option = _first_option(words[at:], version)
        yield option
        at += len(option.words)


def entry_words(key: object, value: object, version: Version = NEWEST) -> list[str]:
    """The words that vLLM makes of one entry of a --config file."""
    flag = f"--{key}"
    if value is False:
        # vLLM looks for the exact spelling, so it still drops a key with underscores.
        known = flags.find(flag)
        has_negation = known and known.name == flag and known.takes is Takes.NOTHING
        return [f"--no-{key}"] if has_negation and version >= FALSE_IN_CONFIG_SINCE else []
    if value is True:
        return [flag]
    if isinstance(value, list):
        return [flag, *map(str, value)] if value else []
    return [flag, json.dumps(value, default=str) if isinstance(value, dict) else str(value)]


def merge_dotted(target: dict[str, Any], option: Option) -> None:
    """Add a dotted option to the object that its spelling builds up."""
    *parents, last = option.keys
    text = option.values[0] if option.values else ""
    value = text.split(",") if last.endswith("+") else _dotted_value(text)
    update = {last.removesuffix("+"): value}
    for key in reversed(parents):
        update = {key: update}
    merge(target, update, extend_lists=True)


def merge(target: dict[str, Any], update: dict[str, Any], *, extend_lists: bool) -> None:
    for key, value in update.items():
        if isinstance(value, dict) and isinstance(target.get(key), dict):
            merge(target[key], value, extend_lists=extend_lists)
        elif extend_lists and isinstance(value, list) and isinstance(target.get(key), list):
            target[key] += value
        else:
            target[key] = value


def _dotted_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        number = parse_int(text)
        return text if number is None else number


def _is_value(word: str) -> bool:
    return not word.startswith("-") or word == "-" or bool(_NEGATIVE_NUMBER.fullmatch(word))


def _first_option(words: Sequence[str], version: Version) -> Option:
    word = words[0]
    if word == "--":
        return Option(tuple(words))
    if _is_value(word):
        return Option((word,))
    if level := _level_option(words, version):
        return level

    name, equals, attached = word.partition("=")
    spelling, *keys = name.split(".")
    spelling = spelling.replace("_", "-")
    flag = flags.COMPILATION_CONFIG if spelling == "-O" else flags.find(spelling)
    if equals:
        return Option((word,), spelling, flag, (attached,), tuple(keys))

    if keys:
        values = tuple(words[1:2])  # A dotted key takes the next word, whatever it looks like.
    else:
        limit = {Takes.NOTHING: 0, Takes.ONE: 1}.get(flag.takes) if flag else None
        values = tuple(takewhile(_is_value, words[1:]))[:limit]
    return Option((word, *values), spelling, flag, values, tuple(keys))


def _level_option(words: Sequence[str], version: Version) -> Option | None:
    """Read `-O3`, `-O=3` or `-O 3`."""
    word = words[0]
    if word == "-O" and tuple(words[1:2]) in {("0",), ("1",), ("2",), ("3",)}:
        used, level = words[:2], words[1]
    elif word.startswith("-O") and word[2:3] not in {"", "."}:
        used, level = words[:1], word[2:].removeprefix("=")
    else:
        return None
    if version >= OPTIMIZATION_LEVEL_SINCE:
        return Option(tuple(used), "-O", flags.OPTIMIZATION_LEVEL, (level,))
    key = "mode" if version >= CAPTURE_CAP_SINCE else "level"
    return Option(tuple(used), "-O", flags.COMPILATION_CONFIG, (level,), (key,))
