"""Cuts a byte stream into lines, and a line into its header and message."""

import json
import re
from typing import NamedTuple

LONGEST_LINE = 8192
"""Bytes kept of a line. The rest is passed on to the operator, but not read."""

_BREAK = re.compile(rb"([\r\n])")
_PROGRESS_BAR = re.compile(rb"\d%|it/s|s/it|B/s")
_COLOUR = re.compile(r"\x1b\[[0-9;]{0,20}[A-Za-z]")
_HEADER = re.compile(
    r"(?:[^()]{0,80}?\((?P<process>[\w:.-]{1,60}) pid=\d+[^)]{0,40}\) )?"
    r"(?:\[rank\d+\]: ?)?"
    r"(?:(?P<level>DEBUG|INFO|WARNING|ERROR|CRITICAL) [\d-]+ [\d:.]+ \[[^\]]{1,200}\] ?)?"
)


class Record(NamedTuple):
    process: str
    level: str
    message: str


class LineSplitter:
    """Ends a line at LF, and at CR only after a progress bar.

    A client can put a bare CR into vLLM's log. Taking it for a line end would let the client
    write a line of its own.
    """

    def __init__(self) -> None:
        self._pending = b""

    def feed(self, chunk: bytes) -> list[tuple[bytes, bool]]:
        """Each finished line, and whether an LF finished it."""
        lines = []
        pieces = _BREAK.split(chunk)
        for text, end in zip(pieces[::2], [*pieces[1::2], b""], strict=True):
            line = (self._pending + text)[:LONGEST_LINE]
            if end == b"\n" or (end and _PROGRESS_BAR.search(line[-120:])):
                lines.append((line, end == b"\n"))
                line = b""
            self._pending = line + b" " if end and line else line
        return lines

    def flush(self) -> list[tuple[bytes, bool]]:
        """The last line of a process that died before finishing it."""
        line, self._pending = self._pending, b""
        return [(line, False)] if line else []


def parse_line(line: bytes) -> list[Record]:
    """One record, or several where vLLM's JSON format packs a traceback into one line."""
    text = _COLOUR.sub("", line.decode(errors="replace")).rstrip()
    if text.startswith("{") and (records := _parse_json(text)):
        return records
    header = _HEADER.match(text)
    assert header is not None
    return [Record(header["process"] or "", header["level"] or "", text[header.end() :])]


def _parse_json(text: str) -> list[Record]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return []
    process, level = str(fields.get("processName", "")), str(fields.get("levelname", ""))
    body = "\n".join(str(fields[key]) for key in ("message", "exc_info") if fields.get(key))
    return [Record(process, level, message) for message in body.split("\n") if message]
