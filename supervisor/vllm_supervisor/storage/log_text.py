"""Turns the engine's output into lines that may be stored. It does no I/O and reads no clock.

There are two stages. `LineGatherer` and `AccessLimit` are cheap enough for the event loop.
`Redactor` is slow, so it runs in a thread, behind a queue that may drop blocks.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from vllm_supervisor.logs.recent import plain_text, shortened
from vllm_supervisor.logs.records import SUPERVISOR
from vllm_supervisor.model.text import PromptFilter, last_quotes, printable, redact

LONGEST_LINE = 2000
ACCESS_LINES_A_MINUTE = 100
_LONGEST_UNFINISHED = 2**16
# Neither pattern matches a quote that could begin a prompt, since the redactor must see that.
_REDRAWN = re.compile(rb"""[^'"\n]*\r(?=[^\r\n])""")
_ACCESS_LINE = re.compile(
    rb"""\n[^\n'"]{0,200} - "[A-Z]{3,7} [^\s'"]+ HTTP/[\d.]+" """
    rb"""(?:\x1b\[\d+m)?\d{3}[^\n'"]{0,50}(?=\n)"""
)


class Block(NamedTuple):
    lines: bytes
    """Whole lines, each with its LF."""
    then_quotes: Mapping[str, bool]
    """What `last_quotes` says of the text that was left out after these lines."""

    def quotes_if_dropped(self) -> dict[str, bool]:
        return {**_quotes_in(self.lines), **self.then_quotes}


def note(sentence: str) -> str:
    """Return a line of our own for the engine's log. `diagnose` skips such lines."""
    return f"[{SUPERVISOR}] {sentence}"


class LineGatherer:
    """Joins the chunks of one stream into whole lines, and keeps only the start of a huge one."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._head = b""
        """The start of the unfinished line, if its middle has been left out."""
        self._quotes: dict[str, bool] = {}

    def feed(self, chunk: bytes) -> Iterator[Block]:
        data = self._unfinished + chunk
        if self._head and b"\n" in chunk:
            end = data.index(b"\n") + 1
            yield Block(self._head + b"\n", self._quotes | _quotes_in(data[:end]))
            data, self._head, self._quotes = data[end:], b"", {}
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            yield Block(lines + newline, {})
        if len(rest) > _LONGEST_UNFINISHED and not self._head:
            rest = _last_drawn(rest)
        if len(rest) > _LONGEST_UNFINISHED:
            self._head = self._head or rest[: LONGEST_LINE + 1]
            self._quotes |= _quotes_in(rest)
            rest = b""
        self._unfinished = rest

    def finish(self) -> Iterator[Block]:
        """A process that dies while it writes leaves a line with no end."""
        if self._unfinished or self._head:
            yield from self.feed(b"\n")


class AccessLimit:
    """Keeps a web server's access lines from crowding out the lines that explain a fault."""

    def __init__(self) -> None:
        self._minute_ends_at = 0.0
        self._seen = 0

    def thin(self, lines: bytes) -> bytes:
        if b" HTTP/" not in lines:
            return lines
        return _ACCESS_LINE.sub(self._keep_or_drop, b"\n" + lines)[1:]

    def advance(self, now: float) -> int:
        """Begin a new minute if the last one is over, and return how many lines it left out."""
        if now < self._minute_ends_at:
            return 0
        left_out = max(0, self._seen - ACCESS_LINES_A_MINUTE)
        self._minute_ends_at, self._seen = now + 60, 0
        return left_out

    def _keep_or_drop(self, line: re.Match[bytes]) -> bytes:
        self._seen += 1
        return line[0] if self._seen <= ACCESS_LINES_A_MINUTE else b""


class Redactor:
    """Removes secrets, prompts and control characters from the lines of one stream."""

    def __init__(self, secrets: Collection[str]) -> None:
        self._secrets = secrets
        self._prompts = PromptFilter()

    def clean(self, block: Block) -> Iterator[str]:
        secrets = tuple(self._secrets)  # Another thread may add one.
        for line in map(_last_drawn, block.lines.split(b"\n")[:-1]):
            text = self._prompts.clean(redact(plain_text(shortened(line, LONGEST_LINE)), secrets))
            if len(line) > LONGEST_LINE:
                self._prompts.skip(_quotes_in(line + b"\n"))
            yield printable(text.expandtabs())
        self._prompts.skip(block.then_quotes)


def _last_drawn(line: bytes) -> bytes:
    """A progress bar redraws one line many times. Only its last state is kept."""
    earlier = _REDRAWN.match(line) if b"\r" in line else None
    return line[earlier.end() :] if earlier else line


def _quotes_in(data: bytes) -> dict[str, bool]:
    return last_quotes(data.decode(errors="replace"))
