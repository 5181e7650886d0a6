"""What Messages and Responses share: named events that build an answer, one block after another.

An event that only opens or closes a block waits for the next piece of output. So at any break,
the client has whole blocks and one open block, which the next engine's first block can extend.
"""

from abc import ABC, abstractmethod
from enum import Enum, auto

from vllm_supervisor.engines.openai.fields import Fields
from vllm_supervisor.engines.openai.streams.plain import doubt_of
from vllm_supervisor.engines.openai.streams.rules import Rules
from vllm_supervisor.engines.openai.streams.shown import Kind, Shown
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.sse import Event
from vllm_supervisor.proxy.core.streams import Doubt, Post, Subrequest


class Role(Enum):
    """What an event does, if it carries no output."""

    OPENING = auto()
    """It opens the whole answer. The client gets each such event once."""
    FRAME = auto()
    """It opens or closes a block."""
    END = auto()
    ERROR = auto()
    UNKNOWN = auto()


class BlockStream(ABC):
    def __init__(self, body: bytes, rules: Rules) -> None:
        self.tokens = self.held_bytes = 0
        self.is_done = self.is_whole = False
        self._body = body
        self._rules = rules
        self._shown = Shown()
        self._openings: dict[str, bytes] = {}
        self._waiting: list[Event] = []
        self._is_holding = False
        self._shown_tokens = 0
        self._is_rewriting = False
        """True after a break. Until then, the client gets the engine's own bytes."""
        self._may_extend = False
        """True from a break until the next block opens, since that may extend the open one."""

    @property
    def has_shown(self) -> bool:
        return self._shown.is_anything

    @property
    def why_not_resumable(self) -> str | None:
        return self._rules.why_not_resumable(self._shown)

    async def subrequests(self, post: Post) -> list[Subrequest]:
        self.is_done = False
        if self.has_shown:
            return await self._continuation(post)
        return [Subrequest(self._replay(), self)]

    def doubt(self, event: Event) -> Doubt | None:
        return doubt_of(event)

    def take(self, event: Event) -> bytes:
        return self._take(event, event.json()) if event.data else event.raw + b"\n\n"

    def rewind(self) -> None:
        self._waiting.clear()
        self._is_holding, self._is_rewriting = False, bool(self._openings)
        self._may_extend = True
        self.tokens, self.held_bytes = self._shown_tokens, 0

    def release(self) -> bytes:
        if not self._is_holding:
            return b""
        self._shown.note_early_release()
        return self._flush()

    @abstractmethod
    def ending(self) -> bytes: ...

    @abstractmethod
    def error_events(self, refusal: RefusalError) -> bytes: ...

    @abstractmethod
    def _read(self, data: Fields) -> tuple[Kind | Role, str]:
        """Return what an event carries or does, and its text."""

    @abstractmethod
    def _write(self, event: Event, data: Fields, role: Kind | Role) -> bytes:
        """Return the bytes that give this event to the client."""

    @abstractmethod
    async def _continuation(self, post: Post) -> list[Subrequest]: ...

    def _replay(self) -> bytes:
        return self._body

    def _take(self, event: Event, data: Fields) -> bytes:
        role, text = self._read(data)
        if role is Role.OPENING:
            is_first = data["type"] not in self._openings
            self._openings.setdefault(data["type"], event.data)
            return self._write(event, data, role) if is_first else b""
        if role is Role.ERROR:  # What waits may be half a tool call.
            self._waiting.clear()
            self.is_done = True
        elif isinstance(role, Kind):
            self.tokens += 1
            if self._rules.holds_back(role, self._shown):
                self._is_holding = self._shown.is_reasoning_over = True
        if role is Role.FRAME or (self._is_holding and role not in (Role.END, Role.ERROR)):
            self._waiting.append(event)
            self.held_bytes += len(event.raw) * self._is_holding
            return b""
        return self._flush() + self._send(event, data, role, text)

    def _flush(self) -> bytes:
        waiting, self._waiting = self._waiting, []
        self._is_holding, self.held_bytes, self._shown_tokens = False, 0, self.tokens
        parsed = ((event, event.json()) for event in waiting)
        return b"".join(self._send(event, data, *self._read(data)) for event, data in parsed)

    def _send(self, event: Event, data: Fields, role: Kind | Role, text: str) -> bytes:
        if isinstance(role, Kind):
            self._shown.add(role, text)
        elif role is Role.UNKNOWN:
            self._shown.is_anything = True
            self._shown.obstacle = (
                "the engine sent a kind of event that the supervisor does not know"
            )
        self.is_whole |= role is Role.END
        return self._write(event, data, role)
