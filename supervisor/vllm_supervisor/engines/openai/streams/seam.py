"""Handles the text at a seam, which is where one engine's part of an answer meets the next one's.

An engine's token ids may run ahead of its text: it keeps back what may become a stop string.
A new engine sees those ids as its prompt. So it never sends that text, and misses a stop string
that begins in it. Its reasoning parser also starts afresh, and may take reasoning for the answer.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from vllm_supervisor.engines.openai.fields import Fields
from vllm_supervisor.engines.openai.streams.shown import Kind

REASONING_FIELDS = ("reasoning", "reasoning_content")


@dataclass(frozen=True)
class Stops:
    strings: tuple[str, ...] = ()
    are_shown: bool = False
    delay_text: bool = True
    """False if the engine keeps back whole chunks instead, so that no text lags behind its ids."""
    may_match: bool = True
    """False while the answer is shorter than `min_tokens`."""

    @property
    def reach(self) -> int:
        """How many characters of a stop string can lie on one side of a seam."""
        return max(map(len, self.strings), default=1) - 1

    @property
    def kept_back(self) -> int:
        return self.reach if self.delay_text and not self.are_shown else 0


@dataclass(frozen=True)
class ClosingMark:
    """The first token of the mark with which an earlier engine ended the reasoning."""

    token: int
    text: str
    spaces: Sequence[int]
    """The tokens of white space that came before it."""

    def is_hidden_in(self, ids: Sequence[int], text: str) -> bool:
        """True if a chunk begins with this mark, and its parser has taken it out of the text."""
        first = next((token for token in ids if token not in self.spaces), None)
        return first == self.token and not text.lstrip().startswith(self.text)


class Seam:
    """Checks the first text of a continuation, and holds it until no stop string spans the seam."""

    def __init__(
        self,
        kind: Kind,
        stops: Stops,
        before: str,
        *,
        fail: Callable[[str], NoReturn] | None,
        owed: int = 0,
        repeated: str = "",
        on_other_word: Callable[[], NoReturn] | None = None,
        mark: ClosingMark | None = None,
    ) -> None:
        """`before` is the end of the answer so far, whose last `owed` characters the client lacks.

        `repeated` is text that the client has and the engine was not given. With `on_other_word`,
        the engine must write it again. `fail` is None if the engine begins a new answer, which
        may begin with any kind of output.
        """
        self.stopped_at: str | None = None
        self.is_open = True
        self.fail = fail
        self.kind = kind
        self._stops = stops
        self._repeated = repeated
        self._on_other_word = on_other_word
        self._mark = mark
        self._text = before[max(0, len(before) - max(stops.reach, owed)) :]
        self._seam = len(self._text)
        self._sent = max(0, self._seam - owed)
        self._is_checked = self._has_hidden_token = False

    def cross(self, choice: Fields, ids: Sequence[int] = ()) -> None:
        """Edit a choice of a chat or completion chunk, which has these token ids."""
        reasoning, text = texts_of(choice)
        has_call = bool((choice.get("delta") or {}).get("tool_calls"))
        if reasoning or text:
            self._check(Kind.REASONING if reasoning else Kind.TEXT, text, ids)
        self._has_hidden_token = True
        own, other = (reasoning, text) if self.kind is Kind.REASONING else (text, reasoning)
        is_last = bool(other or has_call or choice.get("finish_reason"))
        if own or is_last:
            _put(choice, self.kind, self._pass_on(own, is_last, choice.get("stop_reason")))
        if self.stopped_at:
            choice |= {"finish_reason": "stop", "stop_reason": self.stopped_at}

    def cross_text(self, kind: Kind, text: str) -> str:
        """Return what the client gets of a piece of text. This seam must have no stop strings."""
        self._check(kind, text)
        self.is_open = kind is self.kind
        return self._pass_on(text, False, None) if self.is_open else text

    def _check(self, kind: Kind, text: str, ids: Sequence[int] = ()) -> None:
        # The mark that ends the reasoning is a token without text. But so is half a character,
        # and so is what vLLM keeps back for a stop string.
        was_a_mark = self._has_hidden_token and text.isascii() and not self._stops.kept_back
        # A busy engine sends the mark in one chunk with the next text.
        has_the_mark = self._mark and self._mark.is_hidden_in(ids, text)
        has_ended = kind is Kind.TEXT and (was_a_mark or has_the_mark)
        if self.fail and not (self._is_checked or kind is self.kind or has_ended):
            self.fail("the reasoning parser lost its place")
        self._is_checked = True

    def _pass_on(self, text: str, is_last: bool, engine_stop: object) -> str:
        while text and text[0] == self._repeated[:1]:
            text, self._repeated = text[1:], self._repeated[1:]
        if self._repeated and (text or is_last):
            if self._on_other_word:
                self._on_other_word()
            self._repeated = ""
        self._text += text
        # The engine has cut its own stop string off, and ours may overlap it.
        cut_off = engine_stop if isinstance(engine_stop, str) and not self._stops.are_shown else ""
        whole = self._text + cut_off
        found = ((whole.find(stop), stop) for stop in self._stops.strings if self._stops.may_match)
        spanning = [(at + len(stop), at, stop) for at, stop in found if 0 <= at < self._seam]
        if spanning := [match for match in spanning if match[0] > self._seam]:
            end, start, self.stopped_at = min(spanning, key=lambda match: match[0])
            self.is_open = False
            return self._text[self._sent : end if self._stops.are_shown else start]
        may_span = len(self._text) - self._seam < self._stops.reach
        self.is_open = not is_last and (may_span or bool(self._repeated))
        return "" if self.is_open else self._text[self._sent :]


def texts_of(choice: Fields) -> tuple[str, str]:
    """Return the reasoning and the text in a choice of a chat or completion chunk."""
    if (delta := choice.get("delta")) is None:
        return "", choice.get("text") or ""
    reasoning = delta.get("reasoning") or delta.get("reasoning_content")
    return reasoning or "", delta.get("content") or ""


def _put(choice: Fields, kind: Kind, text: str) -> None:
    holder = choice.get("delta", choice)
    names = ("text",) if holder is choice else ("content",)
    fields = REASONING_FIELDS if kind is Kind.REASONING else names
    present = [name for name in fields if holder.get(name)]
    holder |= dict.fromkeys(present or fields[: bool(text)], text)
