"""A switch gives one of vLLM's flags or variables a fixed value, in the releases that have it."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from vllm_supervisor.engines.common.versions import Version
from vllm_supervisor.engines.vllm import flags, releases
from vllm_supervisor.engines.vllm.arguments import Arguments
from vllm_supervisor.engines.vllm.flags import Flag


class Variable(NamedTuple):
    name: str
    value: str = "0"

    @property
    def entry(self) -> str:
        """The name under which the table of releases has this switch."""
        return self.name if self.value.isdigit() else f"{self.name} {self.value}"

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


class Choice(NamedTuple):
    flag: Flag
    value: str

    @property
    def entry(self) -> str:
        return f"{self.flag.name} {self.value}"

    def edit(self, arguments: Arguments) -> Arguments:
        # vLLM refuses a backend that is given both as a flag and as a key of this object.
        if self.flag is flags.ATTENTION_BACKEND:
            config = arguments.object(flags.ATTENTION_CONFIG) or {}
            if config.get("backend"):
                edited = config | {"backend": self.value}
                is_same = str(config["backend"]).upper() == self.value
                return (
                    arguments if is_same else arguments.with_object(flags.ATTENTION_CONFIG, edited)
                )
        if (arguments.text(self.flag) or "").lower() == self.value.lower():
            return arguments
        return arguments.with_values(self.flag, self.value)

    def __str__(self) -> str:
        return self.entry


class FlagOff(NamedTuple):
    flag: Flag

    @property
    def entry(self) -> str:
        return self.flag.name

    def edit(self, arguments: Arguments) -> Arguments:
        is_off = arguments.switch(self.flag) is False
        return arguments if is_off else arguments.with_switch(self.flag, False)

    def __str__(self) -> str:
        return f"--no-{self.flag.name[2:]}"


class PassOff(NamedTuple):
    """Turns off one pass of vLLM's compiler."""

    key: str

    @property
    def entry(self) -> str:
        return f"{flags.COMPILATION_CONFIG.name} pass_config.{self.key}"

    def edit(self, arguments: Arguments) -> Arguments:
        config = arguments.object(flags.COMPILATION_CONFIG)
        passes: Any = (config or {}).get("pass_config") or {}
        if config is None or not isinstance(passes, dict) or passes.get(self.key) is False:
            return arguments
        edited = config | {"pass_config": passes | {self.key: False}}
        return arguments.with_object(flags.COMPILATION_CONFIG, edited)

    def __str__(self) -> str:
        return f'"pass_config": {{"{self.key}": false}} in {flags.COMPILATION_CONFIG.name}'


Switch = Variable | Choice | FlagOff | PassOff
Ways = tuple[tuple[Switch, ...], ...]
"""The ways in which different releases do one thing. The newest way comes first."""


def switches_at(version: Version, ways: Ways, variables: Collection[str]) -> tuple[Switch, ...]:
    """Return what this release has of the first way that it knows.

    If one of the `variables` that are set chooses the backend, its way comes first, because vLLM
    refuses a backend that is given both as a variable and as a flag.
    """
    known = [tuple(s for s in way if releases.has(version, s.entry)) for way in ways]
    chosen = [
        way
        for way in known
        if any(name in variables and not text.isdigit() for name, text in variables_of(way).items())
    ]
    return next(filter(None, [*chosen, *known]), ())


def edited_by(switches: Iterable[Switch], arguments: Arguments) -> Arguments:
    for switch in switches:
        if not isinstance(switch, Variable):
            arguments = switch.edit(arguments)
    return arguments


def variables_of(switches: Iterable[Switch]) -> Mapping[str, str]:
    return {switch.name: switch.value for switch in switches if isinstance(switch, Variable)}
