"""Reads each kind of setting from its text. A ValueError says what was expected."""

import re
import shlex
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from vllm_supervisor.model.names import SHORTER_CONTEXT, SITE_RULE
from vllm_supervisor.model.target import Address

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_SUFFIXED_NUMBER = re.compile(r"(\d{1,30}(?:\.\d+)?)([kmgt])|(\d{1,30})([KMGT])")

_SHORTEST_SECRET = 16
_ASSIGNMENT = r"[A-Za-z_]\w*="

Variables = tuple[tuple[str, str], ...]
Plan = tuple[tuple[str, ...], ...]
"""Rungs of step names, the cheapest first. Each failure takes one rung, and the rungs add up."""


class Window(NamedTuple):
    """A time of day, in minutes after midnight. The window may span midnight."""

    opens: int
    closes: int

    def holds(self, minute: int) -> bool:
        return (minute - self.opens) % 1440 < (self.closes - self.opens) % 1440


def parse_int(text: str) -> int | None:
    """Read a count that may have a suffix: 32k is 32000, and 32K is 32768."""
    if match := _SUFFIXED_NUMBER.fullmatch(text.strip()):
        if match[2]:
            return int(float(match[1]) * 1000 ** (1 + "kmgt".index(match[2])))
        return int(int(match[3]) * 1024 ** (1 + "KMGT".index(match[4])))
    try:
        return int(text)
    except ValueError:
        return None


def seconds(value: str) -> float:
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?|\.\d+) ?(ms|[smhd]?)", value.strip().lower())
    if match is None or float(match[1]) == 0:
        raise ValueError("expected a duration above zero, such as 90, 90s, 5m or 2h")
    return float(match[1]) * _UNITS[match[2]]


def seconds_or_zero(value: str) -> float:
    return 0.0 if re.fullmatch(r"0+ ?(?:ms|[smhd])?", value.strip()) else seconds(value)


def webhook(value: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(value := value.strip())
        is_whole = parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0
        if is_whole and value.isprintable() and " " not in value:
            return value
    raise ValueError("expected an http or https URL")


def secret(value: str) -> str:
    """A secret from a file often ends in a newline, and perhaps not on every node."""
    if len(value := value.strip()) < _SHORTEST_SECRET:
        raise ValueError(
            f"expected {_SHORTEST_SECRET} or more characters; try `openssl rand -hex 16`"
        )
    return value


def port(value: str) -> int:
    if not (re.fullmatch(r"\d{1,5}", value.strip()) and 0 < int(value) < 2**16):
        raise ValueError("expected a port between 1 and 65535")
    return int(value)


def address(value: str) -> Address:
    match = re.fullmatch(r"(?:(?:\[([\w:.%]+)\]|([\w.-]*)):)?(\d{1,5})", value.strip())
    if match is None or not 0 < int(match[3]) < 2**16:
        raise ValueError("expected HOST:PORT, such as 127.0.0.1:9000 or [::]:9000")
    return Address(match[1] or match[2] or "", int(match[3]))


def url(value: str) -> str:
    parts = urlsplit(value)
    is_plain = parts.path.rstrip("/") in {"", "/v1"} and not (parts.username or parts.query)
    if parts.scheme not in {"http", "https"} or not parts.hostname or not is_plain:
        raise ValueError("expected a scheme, host and port, such as http://127.0.0.1:8000")
    if parts.port == 0:  # Reading the port is what checks its range.
        raise ValueError("the port cannot be 0")
    return value


def urls(value: str) -> tuple[str, ...]:
    parts = [] if value.strip().lower() == "none" else re.findall(r"[^\s,]+", value)
    return tuple(dict.fromkeys(map(url, parts)))


def variables(value: str) -> Variables:
    """Read assignments as a shell does. A comma that comes before a new name separates, too."""
    words = [] if value.strip().lower() == "none" else shlex.split(value)
    pairs = [pair for word in words for pair in re.split(f",(?={_ASSIGNMENT}|$)", word) if pair]
    if "\0" in value or not all(re.match(_ASSIGNMENT, pair) for pair in pairs):
        raise ValueError("expected variables, such as CUDA_VISIBLE_DEVICES=2,3 OMP_NUM_THREADS=8")
    return tuple(dict(pair.partition("=")[::2] for pair in pairs).items())


def stall_time(value: str) -> float | str:
    if (word := value.strip().lower()) in {"auto", "off"}:
        return word
    try:
        return seconds(value)
    except ValueError:
        raise ValueError("expected auto, off or a duration above zero, such as 20s") from None


def length(value: str) -> int:
    count = parse_int(value)
    if count is None or count < 1:
        raise ValueError("expected a number of tokens, such as 8192 or 32K")
    return count


def size(value: str) -> int:
    count = parse_int(re.sub(r"(?<=[KMG])i?B?$", "", value.replace(" ", "")))
    if count is None or count < 1:
        raise ValueError("expected a number of bytes, such as 512M or 2G")
    return count


def window(value: str) -> Window:
    clock = r"([01]?\d|2[0-3]|24(?=:00)):([0-5]\d)"
    if match := re.fullmatch(rf"{clock} ?[-\u2013] ?{clock}", value.strip()):
        found = Window(int(match[1]) * 60 + int(match[2]), int(match[3]) * 60 + int(match[4]))
        if (found.closes - found.opens) % 1440:
            return found
    raise ValueError("expected two different times of day, such as 03:00-04:00")


def steps(value: str) -> tuple[str, ...]:
    """Only the adapters know which steps exist, so the loader checks the names."""
    names = re.findall(r"[^\s,+]+", value.lower().replace("-", "_"))
    return tuple(name for name in names if name != "none")


def ladder(value: str) -> Plan:
    rungs = tuple(filter(None, map(steps, value.split(","))))
    if odd := {SHORTER_CONTEXT, SITE_RULE}.intersection(steps(value)):
        raise ValueError(f"{min(odd)} answers only its own fault, and cannot be a rung")
    return rungs
