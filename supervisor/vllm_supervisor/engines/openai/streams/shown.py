"""Keeps the part of one answer that its client has been given."""

from enum import Enum, auto

BETWEEN_REASONINGS = "\n\n"


class Kind(Enum):
    """The kinds of output that vLLM's parsers split a model's text into."""

    REASONING = auto()
    TEXT = auto()
    CALL = auto()


class Shown:
    def __init__(self) -> None:
        self.is_anything = False
        self.has_call = False
        self.has_text = False
        """White space does not count. Many models write some before a tool call."""
        self.last_kind: Kind | None = None
        self.is_reasoning_over = False
        """True if the model had gone on to output that is held back."""
        self.obstacle: str | None = None
        """Why the answer cannot be continued, if only its stream has shown that."""
        self.why_no_ids: str | None = None
        """Why token ids will not continue it, if only an attempt has shown that."""
        self.missed_words = 0
        """How often in a row an engine has written another word than the client's last one."""
        self._reasoning, self._text = bytearray(), bytearray()
        self._gap = ""

    @property
    def reasoning(self) -> str:
        return self._reasoning.decode(errors="surrogatepass")

    @property
    def text(self) -> str:
        return self._text.decode(errors="surrogatepass")

    def add(self, kind: Kind, text: str = "") -> None:
        self.is_anything, self.missed_words = True, 0
        if kind is Kind.CALL:
            self.has_call = True
        elif kind is Kind.TEXT:
            self._text += text.encode(errors="surrogatepass")
            self.has_text = self.has_text or bool(text.strip())
        else:
            self._reasoning += text.removeprefix(self._gap).encode(errors="surrogatepass")
            self._gap = ""
            self.is_reasoning_over = False
            if self.has_text:
                self.why_no_ids = "the model went back to reasoning after some text"
        self.last_kind = kind

    def start_again(self) -> None:
        """The client keeps the reasoning that it has, but the model will not be told of it."""
        self._reasoning, self._text = bytearray(), bytearray()
        self.last_kind = self.why_no_ids = None
        self._gap = BETWEEN_REASONINGS

    def note_early_release(self) -> None:
        self.is_anything = True
        self.obstacle = "proxy-buffer had no room to hold back a tool call or structured output"
