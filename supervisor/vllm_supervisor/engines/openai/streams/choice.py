"""Follows one choice of a chat or a completion, whose chunks may carry token ids.

A chunk that shows the client nothing is never relied on. After a break, the answer goes on from
the last token that did show.
"""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_supervisor.engines.openai.fields import Fields
from vllm_supervisor.engines.openai.streams.prefix import Engine, Prefix, prefix_of, try_another_way
from vllm_supervisor.engines.openai.streams.rules import Rules, needs_complete
from vllm_supervisor.engines.openai.streams.seam import ClosingMark, Seam, Stops, texts_of
from vllm_supervisor.engines.openai.streams.shown import Kind, Shown
from vllm_supervisor.proxy.core.errors import cannot_continue
from vllm_supervisor.proxy.core.sse import event

_COMPARED_TEXT = 32
_TOKENS_PER_CHARACTER = 4
_MOST_TOKENS_TRIED = 8


class Options(NamedTuple):
    """What all the choices of a request have in common."""

    rules: Rules
    stops: Stops
    min_tokens: int
    has_tools: bool
    hides_ids: bool
    """True if we asked for token ids and the client did not."""


class Choice:
    def __init__(self, options: Options) -> None:
        self.shown = Shown()
        self.is_finished = False
        self.chunks = self.held_bytes = 0
        self.ids = array("I")
        self.prefix = Prefix()
        """What the current engine was told of the answer."""
        self._options = options
        self._seam: Seam | None = None
        self._waiting: list[bytes] = []
        self._has_role = self._is_holding = False
        self._shown_chunks = 0
        self._shown_ids = range(0)
        """The places of the ids in the last chunk that showed something."""
        self._mark: ClosingMark | None = None
        """It is kept, because the next engine may die before it writes the mark again."""
        self._shows_tokens = False
        self._last_text = ""
        self._first_offset = self._next_offset = 0

    @property
    def is_stopped_at_seam(self) -> bool:
        """True if a stop string has ended the answer, and its engine does not know that."""
        return bool(self.prefix.seam and self.prefix.seam.stopped_at)

    @property
    def tokens(self) -> int:
        """In a stream without ids, each chunk counts as one token."""
        return len(self.ids) or self.chunks

    def take(self, chunk: Fields, choice: Fields) -> bytes:
        """Edit a chunk and its only choice, and return the bytes for the client."""
        hides_ids, delta = self._options.hides_ids, choice.get("delta")
        ids = choice.pop("token_ids", None) if hides_ids else choice.get("token_ids")
        if delta and "role" in delta and _is_only_a_role(choice, delta, ids):
            is_first, self._has_role = not self._has_role, True
            return event(chunk) if is_first else b""
        if seam := self._seam:
            seam.cross(choice, ids or ())
            self._seam = seam if seam.is_open else None
        before = len(self.ids)
        self.ids.extend(ids or ())
        self.chunks += 1
        if logprobs := choice.get("logprobs"):
            self._shift_offsets(logprobs)

        reasoning, text = texts_of(choice)
        has_call = bool(delta and delta.get("tool_calls"))
        finish = choice.get("finish_reason")
        shows_tokens = bool(logprobs or (ids and not hides_ids))
        has_content = bool(reasoning or text or has_call or finish)
        # vLLM sends an empty delta only to carry the ids that we asked for.
        is_only_ours = delta == {} and hides_ids and not (shows_tokens or finish)
        out = b"" if is_only_ours else event(chunk)
        rules, kind = self._options.rules, Kind.CALL if has_call else Kind.TEXT
        if (has_call or text) and not self._is_holding and rules.holds_back(kind, self.shown):
            # If this chunk has the end of the reasoning too, the client does not have it yet.
            self._is_holding, self.shown.is_reasoning_over = True, not reasoning.strip()
        # A token without text may be half a character, or the beginning of a tool call.
        lacks_text = shows_tokens and not (has_content or rules.obstacle or self.shown.obstacle)
        if not finish and (self._is_holding or lacks_text):
            self._waiting.append(out)
            self.held_bytes += len(out)
            return b""
        if finish:
            self.is_finished = self.shown.is_anything = True
        if has_content or shows_tokens:
            self._note_shown(reasoning, text, has_call)
            self._note_shown_tokens(range(before, len(self.ids)), shows_tokens, logprobs)
        if not self._waiting:
            return out
        waiting = self._take_waiting()
        return out if finish == "abort" else waiting + out

    def release(self) -> bytes:
        if not self._waiting:
            return b""
        self.shown.note_early_release()
        return self._take_waiting()

    def rewind(self) -> None:
        if not self.is_finished:
            self._take_waiting()
            self.chunks, self._first_offset = self._shown_chunks, self._next_offset

    async def prepare(self, prompt: Sequence[int], engine: Engine) -> Prefix:
        """Decide what the next engine is told, and expect its chunks from now on."""
        options = self._options
        stops = replace(options.stops, may_match=options.min_tokens <= self._shown_ids.stop)
        prefix = await self._exact_prefix(prompt, stops, engine)
        if prefix is None:
            if self._shows_tokens and not options.rules.server.is_complete:
                raise cannot_continue(needs_complete("its text and its tokens do not line up"))
            prefix = await prefix_of(self.shown, options.rules, stops, engine)
            self._shown_ids = range(0)
        self.ids = array("I", prefix.ids)
        self.prefix, self._seam = prefix._replace(ids=self.ids[:]), prefix.seam
        return prefix

    def begin(self) -> None:
        """The client has nothing, so the next engine gets the client's own request."""
        del self.ids[:]

    async def _exact_prefix(
        self, prompt: Sequence[int], stops: Stops, engine: Engine
    ) -> Prefix | None:
        """Return the model's own ids, up to where their text ends as the client's does.

        The last tokens of a chunk may be half a character, or held by a parser.
        """
        options, shown = self._options, self.shown
        # What vLLM kept back for a stop string has not been through its parsers.
        has_unparsed_text = stops.kept_back and (options.has_tools or shown.reasoning)
        if options.rules.why_no_ids or shown.why_no_ids or has_unparsed_text:
            return None
        kind = Kind.REASONING if shown.last_kind is Kind.REASONING else Kind.TEXT
        length = (_COMPARED_TEXT + stops.reach) * _TOKENS_PER_CHARACTER
        last = self._shown_ids
        for place in reversed(last[-1:] if self._shows_tokens else last[-_MOST_TOKENS_TRIED:]):
            count = place + 1
            text = await engine.detokenize([*prompt[-8:], *self.ids[:count]][-length:])
            sent = text[: max(0, len(text) - stops.kept_back)]
            if kind is Kind.REASONING and not sent.endswith(self._last_text):
                sent = sent.rstrip()  # Reasoning parsers keep trailing white space back.
            is_half_a_character = text.endswith("\ufffd") and not self._last_text.endswith("\ufffd")
            if is_half_a_character or not sent.endswith(self._last_text):
                continue
            if options.has_tools and await self._hides_text(self.ids[last.start : count], engine):
                continue
            if kind is Kind.REASONING and shown.is_reasoning_over:
                self._mark = await self._mark_after(count, engine) or self._mark
            owed = text[len(sent) :]
            seam = Seam(
                kind,
                stops,
                shown.text + owed if kind is Kind.TEXT else owed,
                fail=lambda why: try_another_way(shown, why),
                owed=len(owed),
                mark=self._mark,
            )
            self._shown_ids = range(count - 1, count)
            return Prefix(self.ids[:count], seam)
        return None

    async def _mark_after(self, count: int, engine: Engine) -> ClosingMark | None:
        """The reasoning has `count` ids. Its mark is the next token that is not white space."""
        ids = self.ids[count : count + _MOST_TOKENS_TRIED]
        for place, token in enumerate(ids):
            if text := (await engine.detokenize([token])).strip():
                return ClosingMark(token, text, spaces=ids[:place])
        return None

    async def _hides_text(self, ids: Sequence[int], engine: Engine) -> bool:
        """A seam after the mark that opens a tool call would turn the call into text."""
        text = (await engine.detokenize(ids)).lstrip("\ufffd").rstrip()
        return not (self.shown.reasoning + self.shown.text).rstrip().endswith(text)

    def _take_waiting(self) -> bytes:
        waiting, self._waiting = self._waiting, []
        self._is_holding, self.held_bytes = False, 0
        return b"".join(waiting)

    def _note_shown(self, reasoning: str, text: str, has_call: bool) -> None:
        shown = self.shown
        shown.is_anything = True
        if reasoning:
            shown.add(Kind.REASONING, reasoning)
        if text:
            shown.add(Kind.TEXT, text)
        if has_call:
            shown.add(Kind.CALL)
        self._last_text = (text or reasoning)[-_COMPARED_TEXT:] or self._last_text

    def _note_shown_tokens(self, ids: range, shows_tokens: bool, logprobs: Fields | None) -> None:
        self._shown_chunks, self._shown_ids, self._shows_tokens = self.chunks, ids, shows_tokens
        if logprobs and (offsets := logprobs.get("text_offset")) and offsets[-1] >= 0:
            self._next_offset = offsets[-1] + len(logprobs["tokens"][-1])

    def _shift_offsets(self, logprobs: Fields) -> None:
        """In a completion, each engine counts the characters from its own first token."""
        if self._first_offset and (offsets := logprobs.get("text_offset")):
            logprobs["text_offset"] = [offset + self._first_offset for offset in offsets]


def _is_only_a_role(choice: Fields, delta: Fields, ids: list[int] | None) -> bool:
    has_more = any(value for name, value in delta.items() if name != "role")
    return not (has_more or ids or choice.get("finish_reason"))
