"""SGLang's arguments: what they amount to, and edits that change one flag alone."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.releases import KNOWN
from vllm_supervisor.model.values import parse_int

_FLAG = re.compile(r"--?[^\d.\s-]")


class Option(NamedTuple):
    flag: str
    """It is empty for the words before the first flag."""
    values: tuple[str, ...]
    words: tuple[str, ...]


def split(words: Sequence[str]) -> list[Option]:
    """Only the first word can be positional, so a flag has all the words up to the next flag."""
    starts = [at for at, word in enumerate(words) if at == 0 or _FLAG.match(word)]
    return [_option(words[at:end]) for at, end in zip(starts, [*starts[1:], None], strict=False)]


def entry_words(key: object, value: object) -> list[str]:
    """Return the words that SGLang makes of one entry of a --config file."""
    if isinstance(value, bool | list):
        return [f"--{key}", *map(str, value if isinstance(value, list) else ())] if value else []
    return [f"--{key}", json.dumps(value, default=str) if isinstance(value, dict) else str(value)]


def _option(words: Sequence[str]) -> Option:
    if not _FLAG.match(words[0]):
        return Option("", tuple(words), tuple(words))
    spelling, equals, attached = words[0].partition("=")
    return Option(flags.name_of(spelling), (*[attached] * len(equals), *words[1:]), tuple(words))


@dataclass(frozen=True)
class Arguments:
    words: tuple[str, ...]
    config: Mapping[Any, Any] = field(default_factory=dict)
    """The content of the --config file. The command line beats it, flag by flag."""
    version: Version = KNOWN.newest

    @cached_property
    def options(self) -> list[Option]:
        in_config = (o for entry in self.config.items() for o in split(entry_words(*entry)))
        return [*in_config, *split(self.words)]

    @property
    def model(self) -> str | None:
        named = [o.values[0] for o in self.options if o.flag in {"", flags.MODEL} and o.values]
        return named[-1] if named else None

    def has(self, flag: str) -> bool:
        return any(option.flag == flag for option in self.options)

    def values(self, flag: str) -> tuple[str, ...]:
        return next((o.values for o in reversed(self.options) if o.flag == flag), ())

    def every_value(self, *names: str) -> list[str]:
        """Return the values of each occurrence, the overridden ones too."""
        return [value for option in self.options if option.flag in names for value in option.values]

    def text(self, flag: str) -> str | None:
        return next(iter(self.values(flag)), None) or None

    def number(self, flag: str) -> int | None:
        return parse_int(self.text(flag) or "")

    def fraction(self, flag: str) -> float | None:
        try:
            value = float(self.text(flag) or "")
        except ValueError:
            return None
        return value if 0 < value <= 1 else None

    def without(self, *names: str) -> "Arguments":
        """Drop every spelling of these flags, from the command line and from the config."""
        kept = (option for option in split(self.words) if option.flag not in names)
        config = {k: v for k, v in self.config.items() if flags.name_of(f"--{k}") not in names}
        return replace(self, words=tuple(w for o in kept for w in o.words), config=config)

    def with_flag(self, flag: str, *values: object) -> "Arguments":
        """Return the same arguments if the flag has these values already."""
        texts = tuple(map(str, values))
        is_same = self.has(flag) and self.values(flag) == texts
        return self if is_same else self.with_words([flag, *texts])

    def with_words(self, words: Sequence[str]) -> "Arguments":
        rest = self.without(*(option.flag for option in split(words)))
        return replace(rest, words=(*rest.words, *words))

    def changes_from(self, original: "Arguments") -> list[str]:
        """Say what was added or removed. Nothing that the user alone wrote is quoted."""
        added = [shlex.join(o.words) for o in self.options if o not in original.options]
        removed = {option.flag for option in original.options if not self.has(option.flag)}
        return [*added, *(f"without {flag}" for flag in sorted(removed))]
