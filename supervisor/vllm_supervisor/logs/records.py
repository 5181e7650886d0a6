"""Parses one line of a log into records, and removes what a log collector or a forum has added."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from vllm_supervisor.model.text import with_empty_prompts

SUPERVISOR = "vllm-supervisor"
"""The supervisor's own events have this process name. The source of such a record is the event."""
LONGEST_MESSAGE = 4096
CLOCK = r"\d\d:\d\d:\d\d(?:[.,:]\d+)?"
LEVELS = "DEBUG|INFO|WARNING|ERROR|CRITICAL"


class Record(NamedTuple):
    message: str
    process: str = ""
    level: str = ""
    source: str = ""
    """The source is the file and line that logged the message."""
    begins_message: bool = False
    """True if a prefix shows that this line does not continue the message before it."""


@dataclass(frozen=True, kw_only=True)
class LineFormat:
    """Describes one engine family's lines. The fields of type `str` are regular expressions."""

    prefix: str
    """The engine, or a program that wraps it, may print this before the header.

    The group `begins_message` marks a prefix that only the first line of a message has.
    """
    header: str
    """The engine's logger prints this before a message. Its groups are `level` and `source`."""
    header_start: str
    """This is enough of the header to find it in the middle of a line. It has no named groups."""
    headerless_line: str
    """This matches the start of a line that the engine prints without a header."""
    client_text: re.Pattern[str]
    """This matches logged text that a client chose. Group 1 holds the engine's words before it."""
    request_log_source: re.Pattern[str]
    """This matches the modules that log whole requests."""
    quiet_message: re.Pattern[str] | None = None
    """For an engine that prints no levels, this matches the messages that count as INFO."""


_COLOUR = re.compile(
    r"(?:\x1b|\\x1b|\\u001b|\\033|#033|\^\[|[␛�])?\[(?:\d{1,3};){0,4}\d{1,3}m|\x1b\[[AKm]"
)
_COLLECTOR_PREFIX = "|".join(
    (
        rf"\[?\d{{4}}[-/]\d\d[-/]\d\d[T ]{CLOCK}(?:Z|[+-]\d\d:?\d\d)?\]?(?: \|)?",  # A timestamp.
        r"std(?:out|err) [FP]",  # CRI.
        r"[A-Za-z][\w.-]{0,80} +\|",  # Compose.
        r"\[pod/[^\]]{1,200}\]",  # kubectl --prefix.
        rf"[A-Z][a-z]{{2}} [ \d]\d {CLOCK}",  # The date of journald and syslog.
        r"[\w.-]{1,80} (?:[\w./@-]{1,80}\[\d+\]|kernel):",  # Their host and unit.
        r"\[ *\d+\.\d{3,}\]",  # dmesg.
        r"\^C|>| *[|+]",  # Ctrl-C, a quotation in a forum, and an exception group.
    )
)
# Ray names a process as `(Name pid=1)`, and engines have copied that form.
_PROCESS_TAG = r"[(\[]?(?P<tag>[A-Za-z][\w:.-]{0,60}(?: rank=\d+)? pid=\d+)(?:, [^)\]]{1,60})?[)\]]"
# These are the headers of uvicorn, of Python's default logger and of glog.
_LIBRARY_HEADER = re.compile(
    rf"(?P<level>{LEVELS})(?:: +|:(?=[\w.]+:)| +(?:\[[\w./]+:\d+\] )?(?!\d))"
    r"|\[(?P<bracketed>DEBUG|INFO|WARNING)\] ?"
    rf"|(?P<glog>[VIW])\d{{4}} {CLOCK} \d+ [\w./-]+:\d+\] ?"
)
_RECORD_START = (
    r"[(\[][A-Za-z][\w:.-]{0,60}(?: rank=\d+)? pid=\d+[,)\]]|\[rank\d+\]:"
    rf"|(?:{LEVELS}): +[\w:.]+ - \""
)
_HEADERLESS_LINE = (
    r'Traceback \(most recent call last\):|File "[^"]{1,400}", line \d+'
    r"|During handling of the above exception|The above exception was the direct cause"
    r"|Memory access fault by GPU|!!!!!!! Segfault|Fatal Python error:|what\(\):|FATAL:"
    r"|NCCL (?:WARN|INFO)"
)
_EXCEPTION_AFTER_FRAME = re.compile(r" (?=(?:[\w.]{0,200}(?:Error|Exception|Interrupt))(?:: | *$))")
_MOST_PREFIXES = 8


class RecordParser:
    def __init__(self, line_format: LineFormat) -> None:
        self._format = line_format
        self._prefix = re.compile(
            rf"(?:{_PROCESS_TAG}|(?P<rank>\[rank\d+\]):) ?"
            rf"|(?:{line_format.prefix}|{_COLLECTOR_PREFIX})(?: |\t|$|(?<=\^C))"
        )
        self._header = re.compile(line_format.header)
        self._record_start = re.compile(f"{_RECORD_START}|{line_format.header_start}")
        self._headerless_line = re.compile(f"{_HEADERLESS_LINE}|{line_format.headerless_line}")

    def parse(self, line: bytes) -> list[Record]:
        return self._parse(line.decode(errors="replace"), depth=0)

    def _parse(self, text: str, depth: int) -> list[Record]:
        # This cheap test is enough, because a line that sets a colour also resets it.
        if "[0m" in text or "0;0m" in text or "\x1b" in text:
            text = _COLOUR.sub("", text)
        text = text.replace("\r", " ").replace("\xa0", " ").rstrip()
        first = self._strip_prefixes(text)
        if (
            first.message.startswith("{")
            and depth < 2
            and (inner := self._parse_json(first, depth))
        ):
            return inner
        if first.message.startswith(f"[{SUPERVISOR}]"):
            return []
        # A client's text may contain anything, even whole forged records.
        message, client_text = first.message, self._format.client_text
        is_request = self._format.request_log_source.search(first.source)
        if (is_request or client_text.match(message)) and len(text) < LONGEST_MESSAGE:
            return []
        if client_text.search(message):
            message = client_text.sub(r"\1", message)
        # A prompt may contain a pasted traceback, which must not become records of its own.
        records = list(self._split_at_headers(Record(with_empty_prompts(message), *first[1:])))
        may_have_lost_newlines = len(records) > 1 or not first.source
        if may_have_lost_newlines or first.level == "ERROR":
            records = [part for record in records for part in self._split_headerless(record)]
        return [r if len(r.message) <= LONGEST_MESSAGE else self._shortened(r) for r in records]

    def _shortened(self, record: Record) -> Record:
        """No rule reads a quiet message, and its facts may stand anywhere in it."""
        is_quiet = (quiet := self._format.quiet_message) and quiet.match(record.message)
        return record if is_quiet else record._replace(message=record.message[:LONGEST_MESSAGE])

    def _strip_prefixes(self, text: str, process: str = "") -> Record:
        at, begins_message = 0, False
        for _ in range(_MOST_PREFIXES):
            prefix = self._prefix.match(text, at)
            if prefix is None or prefix.end() == at:
                break
            at, process = prefix.end(), prefix["tag"] or process or prefix["rank"] or ""
            begins_message |= prefix.lastgroup == "begins_message"
        if header := self._header.match(text, at):
            level, source = header["level"], header["source"]
        elif header := _LIBRARY_HEADER.match(text, at):
            glog_level = "WARNING" if header["glog"] == "W" else "DEBUG"
            level, source = header["level"] or header["bracketed"] or glog_level, ""
        else:
            message, quiet = text[at:].lstrip(), self._format.quiet_message
            level = "INFO" if quiet and quiet.match(message) else ""
            return Record(message, process, level, "", begins_message)
        return Record(text[header.end() :].lstrip("|+ "), process, level, source, begins_message)

    def _split_at_headers(self, record: Record) -> Iterator[Record]:
        """Find the records that follow an unknown prefix, a progress bar or a lost newline."""
        text = record.message
        may_hold_more = "]" in text or " pid=" in text or "INFO" in text
        starts = [m.start() for m in self._record_start.finditer(text)] if may_hold_more else []
        yield record._replace(message=text[: starts[0]].rstrip()) if starts else record
        process = ""
        for start, end in pairwise([*starts, len(text)]):
            part = self._strip_prefixes(text[start:end].rstrip(), process)
            # A process tag with nothing after it belongs to the header that follows.
            process = part.process if not (part.message or part.level) else ""
            if not process:
                yield part

    def _split_headerless(self, record: Record) -> Iterator[Record]:
        """Find the lines without a header that a lost newline has joined to this record."""
        text = record.message
        starts = [match.start() for match in self._headerless_line.finditer(text, 1)]
        header = record[1:]
        for start, end in pairwise([0, *starts, len(text)]):
            part = text[start:end].rstrip()
            pieces = _EXCEPTION_AFTER_FRAME.split(part, 1) if part.startswith('File "') else [part]
            yield from (Record(piece, *header) for piece in pieces)
            header = header if record.level == "ERROR" else (record.process, "", "", False)

    def _parse_json(self, outer: Record, depth: int) -> list[Record]:
        """Parse the JSON of Docker, of journald, of Python's JSON logger, or of the supervisor."""
        try:
            fields = json.loads(outer.message)
        except (ValueError, RecursionError):
            return []
        if fields.get("logger") == SUPERVISOR:
            return [Record(str(fields.get("detail")), SUPERVISOR, "", str(fields.get("event")))]
        keys = ("log", "MESSAGE", "textPayload", "message", "exc_info")
        body = "\n".join(fields[key] for key in keys if isinstance(fields.get(key), str))
        lines = body.rstrip("\n").split("\n")
        if "levelname" not in fields:
            return [record for line in lines for record in self._parse(line, depth + 1)]
        process = f"{fields.get('processName', '')} pid={fields.get('process')}"
        source, level = str(fields.get("name", "")), str(fields["levelname"])
        messages = (with_empty_prompts(line.strip()) for line in lines)
        return [Record(message[:LONGEST_MESSAGE], process, level, source) for message in messages]
