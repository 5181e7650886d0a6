"""Defines the base of the commands whose flags we can read and rewrite."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Protocol, TypeVar
from zlib import crc32

from vllm_supervisor.core.command import Change, Command
from vllm_supervisor.engines.common.steps import FRESH_CACHE
from vllm_supervisor.model.records import SiteRule

A = TypeVar("A", bound="EngineArguments")
E = TypeVar("E", bound="EngineCommand[Any]")


class EngineArguments(Protocol):
    @property
    def words(self) -> tuple[str, ...]: ...

    def changes_from(self: A, original: A) -> Sequence[str]: ...


@dataclass(frozen=True)
class EngineCommand(Command, Generic[A]):
    program: tuple[str, ...]
    arguments: A
    variables: Mapping[str, str] = field(default_factory=dict)
    fresh_cache: str = field(default="fresh", compare=False)
    """A folder that no compiler has used, for the step fresh_compile_cache."""
    inherited: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """The operator's own variables."""

    @property
    def argv(self) -> tuple[str, ...]:
        return self.program + self.arguments.words

    @property
    def environ(self) -> Mapping[str, str]:
        return self.variables

    @property
    def variables_in_force(self) -> dict[str, str]:
        """`env NAME=value` in the command beats our variables, which beat the inherited ones."""
        return self.environ_over({**self.inherited, **self.variables})

    def for_peer(self, change: Change) -> Change:
        """A number stands for the folder, so that the other nodes change theirs when we do."""
        if change.step != FRESH_CACHE:
            return change
        return replace(change, value=crc32(str(change.value).encode(errors="replace")))

    def from_peer(self, change: Change, rules: Sequence[SiteRule]) -> Change | None:
        """The number from `for_peer` becomes a folder beside this node's own `fresh_cache`."""
        if change.step != FRESH_CACHE:
            return super().from_peer(change, rules)
        if not (isinstance(change.value, int) and 0 <= change.value < 2**32):
            return None
        parent = self.fresh_cache.rpartition("/")[0]
        return replace(change, value=f"{parent}/fresh-{change.value:08x}")

    def edited(self: E, arguments: A, variables: Mapping[str, str]) -> E:
        """Return the command with these arguments instead, and with these variables too."""
        # A variable that is set by `env NAME=value` in the command would override ours.
        overridden = tuple(f"{name}=" for name in variables)
        program = tuple(word for word in self.program if not word.startswith(overridden))
        return replace(
            self, program=program, arguments=arguments, variables={**self.variables, **variables}
        )

    def changes_from(self, original: Command) -> tuple[str, ...]:
        assert isinstance(original, type(self))
        variables = changed_variables(self.variables, original.variables)
        return (*variables, *self.arguments.changes_from(original.arguments))


def changed_variables(now: Mapping[str, str], before: Mapping[str, str]) -> list[str]:
    return [f"{name}={shlex.quote(text)}" for name, text in now.items() if before.get(name) != text]
