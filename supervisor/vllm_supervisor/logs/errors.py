"""Rebuilds tracebacks from records, even when the lines of several processes are mixed."""

import re
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile

from vllm_supervisor.logs.dialect import LogDialect
from vllm_supervisor.logs.records import Record
from vllm_supervisor.logs.rules.rule import Rule
from vllm_supervisor.model.text import introduces_prompt

_MOST_FRAMES = 60
_MOST_DETAILS = 10
_MOST_WRITERS = 256
_LONGEST_STATEMENT = 300

_FRAME = re.compile(r'File "([^"]*)", line \d+(?:, in (\S+))?')
# People and other tools shorten a frame to this form.
_SHORT_FRAME = re.compile(r"(?:at |File )?(\S*/\S+\.py):\d+[:,]?(?: +(?:in )?([\w.<>]+))?$")
_LINK = ("During handling of the above exception", "The above exception was the direct cause")
_HEADLINE = re.compile(
    r"(?:(?:\w+\.)*\w*(?:[a-zA-Z]Error|Exception|KeyboardInterrupt|SystemExit)(?:\(\w+\))?"
    r"|(?:[a-z_]\w*\.)+(?:[A-Z]\w+|error|gaierror|timeout))(?::|$|\(['\"])"
)
# An unknown prefix ends in a digit, a bracket or a level. A person's sentence rarely does.
_BEHIND_A_PREFIX = re.compile(
    r"""(?!raise |except )[^"']{0,150}?(?:[\d\])|>]|ERROR)[:|]? +"""
    r"([\w.]*(?:[a-z]Error|Exception|OutOfResources): .*)"
)
# At the end of a traceback, any class name is taken for an exception.
_ANY_CLASS = re.compile(r"[A-Z][a-z]+(?:[A-Z][a-z]+)+(?:: |$)")
_ONLY_A_CLASS = re.compile(r"[\w.]+")
_INTRODUCTION = re.compile(r"[:,(]$|^what\(\): .{0,300}\]$|validation errors? for \w+$")
# Libraries add these lines to every error.
_HINT = re.compile(
    r"Search for |\w+ kernel errors might be|For (?:debugging|further|more) |Compile with `"
    r"|Set TORCH|Exception raised from|frame #\d|You can suppress|[=*-]{5}"
)
# A line with a level of its own is from another logger, which wrote to the same stream.
_OTHER_LOGGER = re.compile(r"\[(?:ERROR|WARN(?:ING)?|INFO|[EWI]\d{3,4} )")
# A shell prints these lines, which quote the command and so all its flags.
_SHELL_LINE = re.compile(r"\S+: line \d+: |\[\d+\][+-] |\S*[$#] |\S+@\S+:\S*[$#]")


@dataclass(eq=False)
class Chain:
    """A chain is a group of exceptions that were raised from one another."""

    lead: str = ""
    """The lead is the message before the first traceback. It often says if the error is fatal."""
    has_exception: bool = False


class Form(Enum):
    EXCEPTION = auto()
    LEAD = auto()
    """The exception's message was logged above its traceback, without the exception's type."""
    LINE = auto()
    """A line reports a failure outside any traceback."""


@dataclass(eq=False)
class Error:
    dialect: LogDialect = field(repr=False)
    record: Record
    line: int
    position: int
    chain: Chain
    form: Form = Form.EXCEPTION
    frames: tuple[str, ...] = ()
    """Each frame is written as `path:function`. The innermost frame is last."""
    details: list[str] = field(default_factory=list)
    """The details are the lines of the message after the first."""
    statement: str = ""
    """The source code that raised the exception, if the traceback shows it."""
    was_serving: bool = False
    is_familiar: bool = False
    """True if an earlier launch printed the same error during its start, and then served."""

    @property
    def text(self) -> str:
        return " ".join([self.record.message, *self.details])

    @property
    def goes_on(self) -> bool:
        """Say whether the first line only introduces the message."""
        return bool(_INTRODUCTION.search(self.record.message))

    @property
    def summary(self) -> str:
        """Return the message without the lines that may be another writer's, or general hints.

        A later line surely belongs to it if the first one introduces it, or if one logging call
        wrote both. While the engine serves, such a line could also be a part of a prompt.
        """
        message = self.record.message
        if self.is_bare and self.statement.startswith("assert"):
            return f"{message}: {self.statement}"
        if self.was_serving and introduces_prompt(message):
            return message
        if not (self.goes_on or (self.record.source and not self.was_serving)):
            return message
        own = (line for line in self.details if not _OTHER_LOGGER.match(line))
        return " ".join([message, *takewhile(lambda line: not _HINT.match(line), own)])

    @property
    def is_bare(self) -> bool:
        """Say whether this is an exception without a message."""
        return self.is_exception and bool(_ONLY_A_CLASS.fullmatch(self.record.message))

    @property
    def is_exception(self) -> bool:
        return self.form is Form.EXCEPTION

    @property
    def has_fatal_notice(self) -> bool:
        return bool(self.dialect.markers.fatal_notice.match(self.chain.lead))

    @property
    def was_caught(self) -> bool:
        """Say whether some code caught and logged this exception, and may then have continued."""
        source, fatal_source = self.record.source, self.dialect.markers.fatal_source
        is_fatal = self.has_fatal_notice or not source or fatal_source.search(source)
        return self.form is not Form.LINE and not is_fatal

    @property
    def is_noise(self) -> bool:
        """What a good launch printed too did not end this one, unless the engine says so."""
        return self.is_familiar and not self.has_fatal_notice

    @property
    def in_engine(self) -> bool:
        return bool(self.dialect.markers.engine_process.search(self.record.process))

    @property
    def in_worker(self) -> bool:
        return bool(self.dialect.markers.worker_process.search(self.record.process))

    def find_rule(self) -> Rule | None:
        if self.form is Form.LINE:
            return self.dialect.rules.for_line(self.record.message)
        summary = self.record.message if self.is_bare else self.summary
        return self.dialect.rules.for_exception(self.text, summary, self.frames, self.was_serving)


@dataclass
class _Writer:
    """A writer is one logging call in one process. Other lines may come between its lines."""

    chain: Chain = field(default_factory=Chain)
    frames: deque[str] | None = None
    error: Error | None = None
    linked: bool = False
    last_message: str = ""
    statement: str = ""

    def begin_traceback(self) -> None:
        # An exception's message may itself contain a traceback, as after "raised in subprocess:".
        nested = self.error is not None and self.error.text.endswith(":")
        if not (self.linked or nested):
            self.chain = Chain(self.last_message)
        self.frames, self.error, self.linked = deque(maxlen=_MOST_FRAMES), None, False


class Tracebacks:
    def __init__(self, dialect: LogDialect) -> None:
        self._dialect = dialect
        self._writers: dict[tuple[str, ...], _Writer] = {}
        self._introduced: dict[str, Error] = {}
        """For each stream, the error whose message the next line may continue."""

    def feed(self, stream: str, record: Record, line: int, position: int) -> Error | bool:
        """Return the record's exception if it has one, or else whether it is in a traceback."""
        message = record.message
        writer = self._writer((stream, record.process, record.level, record.source))
        introduced = self._introduced.pop(stream, None)
        if record.begins_message:
            writer.error = introduced = None
        if not message:
            return True
        if message.startswith(("Traceback (most", "Exception Group Traceback")):
            writer.begin_traceback()
            # `logger.exception(error)` logs the message first, and an excerpt may end there.
            if record.level and writer.chain.lead and not writer.chain.has_exception:
                lead, lead_line = record._replace(message=writer.chain.lead), max(1, line - 1)
                return Error(self._dialect, lead, lead_line, position, writer.chain, Form.LEAD)
        elif frame := _FRAME.match(message) or (not writer.error and _SHORT_FRAME.match(message)):
            if writer.frames is None:
                writer.begin_traceback()
            assert writer.frames is not None
            writer.frames.append(f"{frame[1][-150:]}:{(frame[2] or '')[:100]}")
            writer.statement = ""
        elif message.startswith(_LINK):
            writer.error, writer.linked = None, True
        elif _HEADLINE.match(message) or (writer.frames and _ANY_CLASS.match(message)):
            return self._end_traceback(writer, record, line, position)
        elif (inner := _BEHIND_A_PREFIX.match(message)) and not writer.error:
            return self._end_traceback(writer, record._replace(message=inner[1]), line, position)
        else:
            # Only the first line of a message may have got a process tag or a header.
            is_bare_line = not (record.process or record.level)
            error = introduced if introduced and is_bare_line else writer.error
            if error and len(error.details) < _MOST_DETAILS and not _SHELL_LINE.match(message):
                error.details.append(message[:1000])
                self.note_error(stream, error)
            else:
                writer.error = None
            if writer.frames and message.strip("^~ "):
                writer.statement = f"{writer.statement} {message}".strip()[:_LONGEST_STATEMENT]
            writer.last_message = message[:1000]
            # A traceback prints lines of source code, and those may quote any error message.
            is_string = bool(writer.frames) and message.startswith(('"', "'", 'f"'))
            return is_string or message.startswith(("raise ", "assert "))
        return True

    def note_error(self, stream: str, error: Error) -> None:
        """The stream's latest line belongs to this error."""
        if error.goes_on:
            self._introduced[stream] = error

    def _end_traceback(self, writer: _Writer, record: Record, line: int, position: int) -> Error:
        if writer.frames is None:
            writer.begin_traceback()
        frames = tuple(writer.frames or ())
        error = Error(self._dialect, record, line, position, writer.chain, frames=frames)
        error.statement = writer.statement if frames else ""
        writer.chain.has_exception = True
        writer.frames, writer.error, writer.last_message = None, error, ""
        return error

    def _writer(self, key: tuple[str, ...]) -> _Writer:
        writer = self._writers.pop(key) if key in self._writers else _Writer()
        self._writers[key] = writer
        if len(self._writers) > _MOST_WRITERS:
            del self._writers[next(iter(self._writers))]
        return writer
