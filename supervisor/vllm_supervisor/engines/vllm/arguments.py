"""The arguments of `vllm serve`: what they amount to, and edits that change one flag alone."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags
from vllm_supervisor.engines.vllm.flags import Flag
from vllm_supervisor.engines.vllm.options import (
    Option,
    entry_words,
    merge,
    merge_dotted,
    split,
)
from vllm_supervisor.engines.vllm.version import NEWEST
from vllm_supervisor.model.values import parse_int


@dataclass(frozen=True)
class Arguments:
    words: tuple[str, ...]
    config: Mapping[Any, Any] = field(default_factory=dict)
    """The content of the --config file. The command line beats it, flag by flag."""
    version: Version = NEWEST

    @property
    def model(self) -> str | None:
        """None also where it follows a flag unknown here, whose value it might be."""
        positional = (option.words[-1] for option in self._options if not option.spelling)
        return next(positional, None) or self.text(flags.MODEL)

    def values(self, flag: Flag) -> tuple[str, ...]:
        plain = [option for option in self._occurrences(flag) if not option.keys]
        return plain[-1].values if plain else ()

    def every_value(self, flag: Flag) -> list[str]:
        """The values of each occurrence, the overridden ones too."""
        return [value for option in self._occurrences(flag) for value in option.values]

    def text(self, flag: Flag) -> str | None:
        value = next(iter(self.values(flag)), "")
        return None if value in {"", "None"} else value

    def text_of(self, name: str) -> str | None:
        """The value of the flag with this full name, even if `flags` does not list it."""
        named = (o for o in self._options if name == (o.flag.name if o.flag else o.spelling))
        return next(reversed([option.values[0] for option in named if option.values]), None)

    def number(self, flag: Flag) -> int | None:
        return parse_int(self.text(flag) or "")

    def fraction(self, flag: Flag) -> float | None:
        try:
            value = float(self.text(flag) or "")
        except ValueError:
            return None
        return value if 0 < value <= 1 else None

    def switch(self, flag: Flag) -> bool | None:
        occurrences = self._occurrences(flag)
        return not occurrences[-1].spelling.startswith("--no-") if occurrences else None

    def object(self, flag: Flag) -> dict[str, Any] | None:
        """The effective value of a JSON flag: empty when unset, None when it is no JSON object.

        Dotted keys do not add to a JSON value, they replace it. Each spelling builds its own
        object, and the spelling that is introduced last wins.
        """
        by_spelling: dict[str, dict[str, Any]] = {}
        for option in self._occurrences(flag):
            if option.keys:
                merge_dotted(by_spelling.setdefault(option.spelling, {}), option)
        if by_spelling:
            return by_spelling.popitem()[1]
        try:
            value = json.loads(self.text(flag) or "{}")
        except ValueError:
            return None
        return value if isinstance(value, dict) else None

    def without(self, flag: Flag) -> "Arguments":
        """Drop every spelling of a flag, from the command line and from the config."""
        kept: list[Option] = []
        exposed = False
        for option in split(self.words, self.version):
            if option.flag is flag:
                exposed = True
                continue
            # The dropped flag may have been all that kept a list flag from swallowing the model.
            is_model = exposed and not option.spelling and option.words[0] != "--"
            kept.insert(0 if is_model else len(kept), option)
            exposed = False
        config = {
            key: value
            for key, value in self.config.items()
            if all(option.flag is not flag for option in self._entry_options(key, value))
        }
        words = tuple(word for option in kept for word in option.words)
        return replace(self, words=words, config=config)

    def with_values(self, flag: Flag, *values: str | int) -> "Arguments":
        return self._with(flag, flag.name, *map(str, values))

    def with_switch(self, flag: Flag, on: bool) -> "Arguments":
        return self._with(flag, flag.name if on else f"--no-{flag.name[2:]}")

    def with_object(self, flag: Flag, value: Mapping[str, Any]) -> "Arguments":
        return self.with_values(flag, json.dumps(value, separators=(",", ":")))

    def with_words(self, words: Sequence[str]) -> "Arguments":
        """Add flags of any kind. The keys of a JSON flag that we know join the user's own."""
        edited, added = self, Arguments(tuple(words), version=self.version)
        for option in added._options:
            flag = option.flag
            if flag and (option.keys or flag is flags.COMPILATION_CONFIG):
                merged = edited.object(flag) or {}
                merge(merged, added.object(flag) or {}, extend_lists=False)
                edited = edited.with_object(flag, merged)
            else:
                edited = edited._with(flag, *option.words)
        return edited

    def changes_from(self, original: "Arguments") -> list[str]:
        """What was added or removed, in words. Nothing that the user alone wrote is quoted."""
        added = [option for option in self._options if option not in original._options]
        remaining = {option.flag for option in self._options}
        removed = {o.flag.name for o in original._options if o.flag and o.flag not in remaining}
        return [shlex.join(option.words) for option in added] + [
            f"without {name}" for name in sorted(removed)
        ]

    def _with(self, flag: Flag | None, *words: str) -> "Arguments":
        rest = self.without(flag) if flag else self
        end = rest.words.index("--") if "--" in rest.words else len(rest.words)
        return replace(rest, words=(*rest.words[:end], *words, *rest.words[end:]))

    def _entry_options(self, key: Any, value: Any) -> list[Option]:
        return list(split(entry_words(key, value, self.version), self.version))

    def _occurrences(self, flag: Flag) -> list[Option]:
        return [option for option in self._options if option.flag is flag]

    @cached_property
    def _options(self) -> list[Option]:
        in_config = [o for entry in self.config.items() for o in self._entry_options(*entry)]
        return [*in_config, *split(self.words, self.version)]
