"""Prints what the commands have to say. Results go to stdout, and remarks to stderr."""

import json
import sys
from collections.abc import Iterable

from vllm_supervisor.model.text import printable


def print_done(command: str, detail: str, as_json: bool, **more: object) -> None:
    """`more` holds further fields for the JSON form."""
    if as_json:
        print(json.dumps({"command": command, "detail": detail, **more}))
    else:
        print_lines(detail.split("\n"))


def print_lines(lines: Iterable[str]) -> None:
    """Print them at once, even into a pipe."""
    print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)


def remark(sentence: str) -> None:
    print(printable(sentence), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    remark(f"vllm-supervisor: {message}")
