"""Remembers the recent lines of a running launch, to quote them and to notice repeats."""

import re
from collections import deque

from vllm_supervisor.model.text import CUT_MARK

_MOST_LINES = 2000
_LONGEST_LINE = 600
_LINES_BEFORE, _LINES_AFTER = 80, 20
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# A web server logs each request like this, including each of our probes.
_ACCESS_LINE = re.compile(rb' - "[A-Z]{3,7} \S+ HTTP/[\d.]+" (?P<status>\d{3})[ A-Za-z-]*\r?$')
_MOST_FAILED_REQUESTS = 3

_REMEMBERED_MESSAGES = 4096
# Clocks, durations, rates and client ports differ each time that the same message is printed.
_VARIABLE_PARTS = re.compile(
    r"\b[IWE]\d{3,4}\b|(?<!\d)\d+(?:(?:[-:/]\d+){2,}(?:[.,]\d+)?|:\d+"
    r"|(?:\.\d+)? ?(?:ms|s|sec|seconds?|min|minutes?|[A-Za-z]{0,20}/s|s/it)\b)"
)


class Transcript:
    """Keeps the latest lines, so that an incident can quote them.

    Access lines would crowd out the lines that explain a fault. So only the last few are kept, and
    only those of requests that failed.
    """

    def __init__(self) -> None:
        self._lines: deque[tuple[int, bytes]] = deque(maxlen=_MOST_LINES)
        self._failed_requests: deque[tuple[int, bytes]] = deque(maxlen=_MOST_FAILED_REQUESTS)

    def add(self, number: int, line: bytes) -> None:
        access = _ACCESS_LINE.search(line) if b" HTTP/" in line else None
        if access and int(access["status"]) < 400:
            return
        # A progress bar redraws one line many times. Only its last state is kept.
        if self._lines and self._lines[-1][0] == number and self._lines[-1][1][-1:] != b"\n":
            self._lines.pop()
        line = shortened(line, _LONGEST_LINE)
        (self._failed_requests if access else self._lines).append((number, line))

    def around(self, number: int | None) -> list[str]:
        """Return the lines around this one, or the last lines if it is None or no longer kept."""
        lines = sorted([*self._lines, *self._failed_requests], key=lambda entry: entry[0])
        at = next((i for i, (n, _) in enumerate(lines) if n == number), len(lines))
        chosen = lines[max(0, at - _LINES_BEFORE) : at + _LINES_AFTER + 1]
        return [plain_text(line) for _, line in chosen]


def shortened(line: bytes, longest: int) -> bytes:
    """Cut at a space, because redaction would not recognise half of a secret."""
    if len(line) <= longest:
        return line
    return line[:longest].rpartition(b" ")[0] + f"{CUT_MARK}\n".encode()


def plain_text(line: bytes) -> str:
    return _COLOUR.sub("", line.decode(errors="replace")).rstrip()


class Novelty:
    """Counts the messages that are not repeats. A start that only repeats itself has stalled."""

    def __init__(self) -> None:
        self.count = 0
        self._seen: dict[int, None] = {}

    def see(self, message: str) -> None:
        key = hash(_VARIABLE_PARTS.sub("", message[:300]))
        if key in self._seen:
            return
        self.count += 1
        self._seen[key] = None
        if len(self._seen) > _REMEMBERED_MESSAGES:
            del self._seen[next(iter(self._seen))]
