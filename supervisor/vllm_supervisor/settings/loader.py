"""Gathers the settings from flags, variables and the YAML file, and checks them."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, NamedTuple, get_type_hints

import yaml
from pydantic import Field, TypeAdapter, ValidationError, create_model
from pydantic_settings import BaseSettings, EnvSettingsSource

from vllm_supervisor.engines.registry import STEP_NAMES
from vllm_supervisor.model import values
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.records import SiteRule
from vllm_supervisor.model.settings import DEFINITIONS, ENV_PREFIX, FLAG_PREFIX, NAMES, Settings
from vllm_supervisor.model.text import REDACTED, did_you_mean
from vllm_supervisor.settings.files import entries, is_null, place_of
from vllm_supervisor.settings.rules import read_rules

FILE_VERSION = "1"

# Kubernetes injects these for every Service whose name starts with vllm-supervisor.
_SERVICE_VARIABLE = re.compile(r"(?:\w+_)?(?:SERVICE_HOST|SERVICE_PORT\w*|PORT(?:_\d+_\w+)?)")
_SHAPES = {"": "a single value", ",+": "names", ",": "URLs", " ": "lines such as `NAME: value`"}
_TYPES = get_type_hints(Settings)
_TEXT_FIELDS: dict[str, Any] = dict.fromkeys(DEFINITIONS, (str, ""))
_Texts = create_model("Texts", __base__=BaseSettings, **_TEXT_FIELDS)


class Given(NamedTuple):
    """The text of a setting, and the flag, variable or line that gave it."""

    value: str
    origin: str


class Loaded(NamedTuple):
    settings: Settings
    given: Mapping[str, Given]
    """The settings that the operator has set, by the names of their fields."""


def load(flags: Mapping[str, str], environ: Mapping[str, str] = os.environ) -> Loaded:
    """Build the settings from flags, given without their prefix, and the two other sources."""
    source = EnvSettingsSource(_Texts, env_prefix=ENV_PREFIX)
    source.env_vars = {name.lower(): text for name, text in environ.items() if text}
    given = {field: Given(text, ENV_PREFIX + field.upper()) for field, text in source().items()}
    for name, value in flags.items():
        given[field_named(name, FLAG_PREFIX, "flag")] = Given(value, FLAG_PREFIX + name)
    in_file, rules = _read_file(given["config"].value) if "config" in given else ({}, ())
    given = in_file | given
    parsed = {field: _parse(field, given[field]) for field in DEFINITIONS if field in given}
    return Loaded(Settings(**parsed, rules=rules), given)


def field_named(name: str, prefix: str, what: str) -> str:
    dashed = name.replace("_", "-").lower()
    if dashed not in NAMES:
        known = [prefix + known for known in NAMES] if prefix else [*NAMES, "rules"]
        suggestion = did_you_mean(prefix + dashed, known)
        raise UsageError(f"unknown {what} {prefix}{name[:80]}{suggestion}")
    return NAMES[dashed]


def stray_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield a warning for each variable that has our prefix and is not a setting.

    This is not an error, because a platform may add variables that the operator cannot remove.
    """
    known = [ENV_PREFIX + field.upper() for field in DEFINITIONS]
    for name in environ:
        suffix = name.removeprefix(ENV_PREFIX)
        if suffix != name and name.upper() not in known and not _SERVICE_VARIABLE.fullmatch(suffix):
            yield f"ignoring the unknown variable {name}{did_you_mean(name, known)}"


def _parse(field: str, given: Given) -> Any:
    definition = DEFINITIONS[field]
    shape: Any = Annotated[_TYPES[field], Field(ge=definition.at_least)]
    try:
        if definition.names_steps:
            _check_step_names(given.value)
        return TypeAdapter(shape).validate_python((definition.parse or str)(given.value))
    except ValidationError as error:
        problem = error.errors()[0]["msg"].replace("Input should", "it should")
    except ValueError as error:
        problem = str(error)
    shown = REDACTED if definition.is_secret else given.value
    raise UsageError(f"{given.origin}: {shown[:80]!r} will not do: {problem}")


def _check_step_names(text: str) -> None:
    if wrong := next((name for name in values.steps(text) if name not in STEP_NAMES), None):
        raise ValueError(f"there is no step {wrong[:40]}{did_you_mean(wrong, STEP_NAMES)}")


def _read_file(path: str) -> tuple[dict[str, Given], tuple[SiteRule, ...]]:
    given: dict[str, Given] = {}
    rules: tuple[SiteRule, ...] = ()
    seen: set[str] = set()
    for key, node in entries(path):
        place = place_of(node, path)
        field = key if key in {"version", "rules"} else field_named(key, "", f"key at {place}:")
        if field in seen and field != "version":
            raise UsageError(f"{place}: {key} is already set")
        seen.add(field)
        separators = DEFINITIONS[field].separators if field in DEFINITIONS else ""
        if field == "rules":
            rules = read_rules(node, path)
        elif field == "config":
            raise UsageError(f"{place}: one config file cannot name another")
        elif (text := _as_text(node, separators)) is None:
            raise UsageError(f"{place}: {key} takes {_SHAPES[separators]}")
        elif field == "version":
            if text != FILE_VERSION:
                raise UsageError(f"{place}: this release reads version {FILE_VERSION} files only")
        elif not is_null(node):
            given[field] = Given(text, f"{place}: {key}")
    return given, rules


def _as_text(node: yaml.Node, separators: str) -> str | None:
    """Return the value as a flag would give it. Each separator allows one level of lists."""
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    if isinstance(node, yaml.MappingNode) and separators == " ":  # It holds variables.
        pairs = [(_as_text(name, ""), _as_text(value, "")) for name, value in node.value]
        is_flat = all(None not in pair for pair in pairs)
        return shlex.join(f"{name}={value}" for name, value in pairs) if is_flat else None
    if not (separators and isinstance(node, yaml.SequenceNode)):
        return None
    items = [_as_text(item, separators[1:]) for item in node.value]
    return None if None in items else separators[0].join(filter(None, items))
