"""The supervisor's own settings: a flag beats a variable, which beats the YAML file."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, ValidationError
from pydantic_settings import BaseSettings, EnvSettingsSource, SettingsConfigDict

from vllm_supervisor.core.policy import Policy
from vllm_supervisor.text import did_you_mean
from vllm_supervisor.vocabulary import Address, UsageError

FLAG_PREFIX = "--supervisor-"
ENV_PREFIX = "VLLM_SUPERVISOR_"
FILE_VERSION = "1"

_LARGEST_FILE = 2**20
_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
# Kubernetes injects these for every Service whose name starts with vllm-supervisor.
_SERVICE_VARIABLE = re.compile(r"(?:\w+_)?(?:SERVICE_HOST|SERVICE_PORT\w*|PORT(?:_\d+_\w+)?)")


def _seconds(value: object) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+) ?(ms|[smhd]?)", str(value).strip().lower())
    if match is None or float(match[1]) == 0:
        raise ValueError("expected a duration above zero, such as 90, 90s, 5m or 2h")
    return float(match[1]) * _UNITS[match[2]]


def _address(value: object) -> Address:
    match = re.fullmatch(r"(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})", str(value).strip())
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9000 or [::]:9000")
    return Address(match[1] or match[2] or "", int(match[3]))


def _url(value: str) -> str:
    parts = urlsplit(value)
    is_plain = parts.path.rstrip("/") in {"", "/v1"} and not (parts.username or parts.query)
    if parts.scheme not in {"http", "https"} or not parts.hostname or not is_plain:
        raise ValueError("expected a scheme, host and port, such as http://127.0.0.1:8000")
    if parts.port == 0:  # Reading the port is what checks its range.
        raise ValueError("the port cannot be 0")
    return value


Duration = Annotated[float, BeforeValidator(_seconds)]


def _setting(default: object, meaning: str, **limits: Any) -> Any:
    return Field(default=default, description=meaning, **limits)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, frozen=True)

    config: str | None = _setting(None, "A YAML file of these settings.")
    listen: Annotated[Any, PlainValidator(_address)] | None = _setting(
        None, "HOST:PORT of the read-only routes; by default vLLM's host, and its port + 1000."
    )
    engine_url: Annotated[str, AfterValidator(_url)] | None = _setting(
        None, "Where to probe, for a command that does not show it."
    )
    probe_client_cert: str | None = _setting(
        None, "A PEM file with a certificate and its key, for --ssl-cert-reqs 2."
    )
    probe_interval: Duration = _setting("4s", "The pause between two probes.")
    hang_timeout: Duration = _setting("60s", "Time with no answer to a probe and no progress.")
    max_hang_timeout: Duration = _setting(
        "20m", "How far a running compiler or another excuse can extend hang-timeout."
    )
    startup_timeout: Duration = _setting("2h", "The most a start may take.")
    startup_stall_timeout: Duration = _setting(
        "15m", "Ends a start with no new output, I/O or memory growth."
    )
    stop_timeout: Duration = _setting(
        "8s", "Time from SIGTERM to SIGKILL, on top of vLLM's --shutdown-timeout."
    )
    max_restarts: int = _setting(10, "Restarts in a row before giving up.", ge=0)
    stable_after: Duration = _setting("10m", "Serving this long resets the count of restarts.")
    backoff: Duration = _setting("2s", "The first wait before an unchanged repeat; it doubles.")
    max_backoff: Duration = _setting("60s", "The longest such wait.")
    costly_steps_within: Duration = _setting(
        "1h", "no_speculation and eager are taken only for a fault this soon after the launch."
    )
    rare_fault_after: Duration = _setting(
        "24h", "A device fault after this much serving restarts unchanged."
    )
    log_format: Annotated[Literal["auto", "console", "json"], BeforeValidator(str.lower)] = (
        _setting("auto", "auto, console or json; auto is console on a terminal and JSON elsewhere.")
    )

    @property
    def policy(self) -> Policy:
        return Policy(**self.model_dump(include=set(Policy.__dataclass_fields__)))

    def admin_address(self, default: Address) -> Address:
        """`listen`, with the default filling in whatever it leaves out."""
        if self.listen is None:
            return default
        return Address(self.listen.host or default.host, self.listen.port)


NAMES = {field.replace("_", "-"): field for field in Settings.model_fields}


class _Given(NamedTuple):
    value: str
    origin: str


def load(flags: Mapping[str, str]) -> Settings:
    """Build the settings from flags, given without their prefix, and the two other sources."""
    given = {
        field: _Given(value, ENV_PREFIX + field.upper())
        for field, value in EnvSettingsSource(Settings)().items()
    }
    for name, value in flags.items():
        given[field_named(name, FLAG_PREFIX, "flag")] = _Given(value, FLAG_PREFIX + name)
    if "config" in given:
        given = dict(_read_file(given["config"].value)) | given
    values: dict[str, Any] = {field: item.value for field, item in given.items()}
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        value, origin = given[str(problem["loc"][0])]
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        raise UsageError(f"{origin}: {value[:80]!r} will not do: {message}") from None


def field_named(name: str, prefix: str, what: str) -> str:
    dashed = name.replace("_", "-").lower()
    if dashed not in NAMES:
        suggestion = did_you_mean(prefix + dashed, (prefix + known for known in NAMES))
        raise UsageError(f"unknown {what} {prefix}{name[:80]}{suggestion}")
    return NAMES[dashed]


def stray_variables(environ: Mapping[str, str]) -> Iterator[str]:
    """A warning for each variable that looks like ours and is not.

    It is no error, because a platform may add variables that the operator cannot remove.
    """
    known = [ENV_PREFIX + field.upper() for field in Settings.model_fields]
    for name in environ:
        suffix = name.removeprefix(ENV_PREFIX)
        if suffix != name and name.upper() not in known and not _SERVICE_VARIABLE.fullmatch(suffix):
            yield f"ignoring the unknown variable {name}{did_you_mean(name, known)}"


def read_text(path: str) -> str:
    """Read a small text file in whichever encoding an editor saved it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except (OSError, RuntimeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is larger than 1 MiB, so it is no config file")
    try:
        return data.decode("utf-16" if data[:2] in {b"\xff\xfe", b"\xfe\xff"} else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def yaml_problem(path: str, error: Exception) -> str:
    """One line. PyYAML's own message spans several, and quotes the file, secrets and all."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        problem = re.sub(r" '[^']{3,}'", "", error.problem or "")
        return f"{path}:{error.problem_mark.line + 1}: not valid YAML: {problem}"
    return f"{path}: not valid YAML: {getattr(error, 'reason', type(error).__name__)}"


def _read_file(path: str) -> Iterator[tuple[str, _Given]]:
    seen: set[str] = set()
    for key, node in _entries(path):
        place = f"{path}:{node.start_mark.line + 1}"
        if not isinstance(node, yaml.ScalarNode):
            raise UsageError(f"{place}: {key} takes a single value")
        if key == "version":
            if node.value != FILE_VERSION:
                raise UsageError(f"{place}: this release reads version {FILE_VERSION} files only")
            continue
        field = field_named(key, "", f"key at {place}:")
        if field == "config":
            raise UsageError(f"{place}: one config file cannot name another")
        if field in seen:
            raise UsageError(f"{place}: {key} is already set")
        seen.add(field)
        if not node.tag.endswith(":null"):
            yield field, _Given(node.value, f"{place}: {key}")


def _entries(path: str) -> list[tuple[str, yaml.Node]]:
    """Nodes, not values: they have line numbers, show a repeated key, and guess no types."""
    # Tabs and no-break spaces come with text copied from a web page, and YAML refuses them.
    text = read_text(path).replace("\t", " ").replace("\xa0", " ")
    try:
        documents = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(yaml_problem(path, error)) from None
    filled = [document for document in documents if not document.tag.endswith(":null")]
    if not all(isinstance(document, yaml.MappingNode) for document in filled):
        raise UsageError(f"{path}: expected lines such as `hang-timeout: 90s`")
    return [(str(key.value), node) for document in filled for key, node in document.value]
