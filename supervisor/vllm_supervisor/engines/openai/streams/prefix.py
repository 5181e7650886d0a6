"""Finds the way to tell a new engine what the client already has, from the text alone.

The best way is token ids: the prompt's, and then those of the text with the model's own marks
around its reasoning. `complete` accepts two more. The text can be a final message that the engine
continues, or, if the client has nothing but reasoning, the model can begin again.
"""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

from vllm_supervisor.engines.openai.fields import Fields, object_in, parse
from vllm_supervisor.engines.openai.server import Server
from vllm_supervisor.engines.openai.streams.rules import Rules, needs_complete
from vllm_supervisor.engines.openai.streams.seam import REASONING_FIELDS, Seam, Stops
from vllm_supervisor.engines.openai.streams.shown import BETWEEN_REASONINGS, Kind, Shown
from vllm_supervisor.proxy.core.errors import RefusalError, cannot_continue, rejected_by_new_engine
from vllm_supervisor.proxy.core.sse import encode
from vllm_supervisor.proxy.core.streams import Post, SeamError

_LAST_WORD = re.compile(r"\s*[!-~]{0,16}\Z(?<=[\s!-~])|.\Z")
_MOST_MISSED_WORDS = 8
_SOME_REASONING, _SOME_TEXT = "SOMEREASONING", "SOMETEXT"


class FinalMessage(NamedTuple):
    reasoning: str
    text: str

    def after(self, begun: str) -> str:
        """A template that wants a space before a message writes it, and must not get two."""
        return begun + self.text if begun else self.text.lstrip(" ")


class Prefix(NamedTuple):
    """What an engine is told of an answer. If it has no ids, the engine begins a new one."""

    ids: Sequence[int] = ()
    seam: Seam | None = None
    message: FinalMessage | None = None
    """If there is one, the engine gets this, and the ids only say how long it is."""


class Engine:
    """Asks a new engine the questions that a continuation needs answered."""

    def __init__(self, post: Post, request: Fields, server: Server) -> None:
        self._post = post
        self._server = server
        self._model = {"model": request["model"]} if "model" in request else {}
        self._template_options = object_in(request, "chat_template_kwargs")

    async def ask(self, route: str, fields: Fields) -> Fields:
        status, answer = await self._post(route, encode(self._model | fields))
        if status != 200:
            raise rejected_by_new_engine(status, answer)
        return parse(answer)

    async def tokenize(self, text: str) -> list[int]:
        return list(await self._get("/tokenize", "tokens", prompt=text, add_special_tokens=False))

    async def detokenize(self, ids: Sequence[int]) -> str:
        name, options = self._server.detokenized_field, self._server.detokenize_options
        return str(await self._get("/detokenize", name, tokens=list(ids), **options))

    async def chat_prompt(self, chat: Fields) -> list[int]:
        return list(await self._get("/tokenize", "tokens", **chat | {"stream": False}))

    async def reasoning_marks(self) -> tuple[str, str] | None:
        """Return what the model writes before and after its reasoning, as its template has it."""
        question = {"role": "user", "content": "Hi"}
        answer = {"role": "assistant", "content": _SOME_TEXT}
        answer |= dict.fromkeys(REASONING_FIELDS, _SOME_REASONING)
        try:
            prompt, whole = await self._render(question), await self._render(question, answer)
        except RefusalError:  # Some templates refuse to end with the assistant's message.
            return None
        before, _, rest = whole.partition(_SOME_REASONING)
        closing, is_found, _ = rest.partition(_SOME_TEXT)
        if is_found and closing.strip() and before.startswith(prompt.rstrip()):
            return before[len(prompt) :], closing
        return None

    async def _render(self, *messages: Fields) -> str:
        ids = await self._get(
            "/tokenize",
            "tokens",
            messages=messages,
            add_generation_prompt=len(messages) == 1,
            chat_template_kwargs={"enable_thinking": True} | self._template_options,
        )
        return await self.detokenize(ids)

    async def _get(self, route: str, name: str, /, **fields: object) -> Any:
        if (value := (await self.ask(route, fields)).get(name)) is None:
            raise cannot_continue(f"the new engine's answer on {route} has no {name}")
        return value


def try_another_way(shown: Shown, why: str) -> NoReturn:
    shown.why_no_ids = why
    raise SeamError


def _try_the_word_again(shown: Shown) -> NoReturn:
    shown.missed_words += 1
    raise SeamError


def _give_up(why: str) -> NoReturn:
    raise cannot_continue(why)


def _last_word(text: str, shown: Shown, rules: Rules) -> str:
    """Return the end of the text that the engine must write again, because it may be half a token.

    vLLM keeps back a fixed number of characters for stop strings. A model that is given half of
    a token goes on to nonsense, so it gets a few tries at writing a word that begins that way.
    """
    if not rules.keeps_back_text or shown.missed_words >= _MOST_MISSED_WORDS:
        return ""
    return word[0] if (word := _LAST_WORD.search(text[-32:])) else ""


async def prefix_of(shown: Shown, rules: Rules, stops: Stops, engine: Engine) -> Prefix:
    if shown.last_kind is None:
        return _new_answer(shown)
    if not (why := rules.why_no_ids or shown.why_no_ids):
        if prefix := await _as_ids(shown, rules, stops, engine):
            return prefix
        why = "the chat template does not show how the model marks its reasoning"
    if shown.has_text and not rules.takes_final_message:
        raise cannot_continue(why)
    if not rules.server.is_complete:
        raise cannot_continue(needs_complete(why))
    if not shown.has_text:
        shown.start_again()
        return _new_answer(shown)
    text, word = shown.text, _last_word(shown.text, shown, rules)
    if not text.removesuffix(word).strip():  # A final message cannot be empty.
        word = ""
    # Many templates cut white space off the end of a message.
    message = FinalMessage(shown.reasoning, text.removesuffix(word).rstrip())
    seam = Seam(
        Kind.TEXT,
        stops,
        text,
        fail=_give_up,
        repeated=text[len(message.text) :],
        on_other_word=partial(_try_the_word_again, shown) if word else None,
    )
    return Prefix(await engine.tokenize("".join(message)), seam, message)


def continued_chat(fields: Fields, prompt: Sequence[int], prefix: Prefix, server: Server) -> Fields:
    """Return the chat request that goes on after the prefix. Its limits are not yet lowered."""
    if prefix.ids and prefix.seam and prefix.seam.kind is Kind.TEXT:
        fields = fields | server.options_in_text
    if message := prefix.message:
        *messages, last = fields["messages"]
        if fields.get("continue_final_message"):  # The client has begun the answer itself.
            begun = last["content"]
            more = (
                message.text if isinstance(begun, str) else [{"type": "text", "text": message.text}]
            )
            messages.append(last | {"content": begun + more})
        else:
            names = REASONING_FIELDS if message.reasoning else ()
            final = {"role": "assistant", "content": message.after("")}
            messages += [last, final | dict.fromkeys(names, message.reasoning)]
        options = {"continue_final_message": True, "add_generation_prompt": False}
        return fields | options | {"messages": messages}
    if prefix.ids:
        return fields | server.chat_from_ids([*prompt, *prefix.ids])
    return fields


def _new_answer(shown: Shown) -> Prefix:
    if not shown.is_anything:
        return Prefix()
    gap = BETWEEN_REASONINGS
    return Prefix(seam=Seam(Kind.REASONING, Stops(), gap, fail=None, owed=len(gap)))


async def _as_ids(shown: Shown, rules: Rules, stops: Stops, engine: Engine) -> Prefix | None:
    generated, reasoning, kind = shown.text, shown.reasoning, Kind.TEXT
    word = _last_word(generated, shown, rules)
    if reasoning:
        if (marks := await engine.reasoning_marks()) is None:
            return None
        opening, closing = marks
        if generated:
            generated = _joined(closing, generated)
        elif shown.is_reasoning_over:
            generated = closing.rstrip()
        else:
            kind, word = Kind.REASONING, _last_word(reasoning, shown, rules)
        generated = _joined(_joined(opening, reasoning), generated)
    seam = Seam(
        kind,
        stops,
        generated,
        fail=partial(try_another_way, shown),
        repeated=word,
        on_other_word=partial(_try_the_word_again, shown),
    )
    given = generated.removesuffix(word)
    return Prefix(await engine.tokenize(given) if given else (), seam)


def _joined(first: str, second: str) -> str:
    """A parser may or may not pass on the white space beside a mark. It must not come twice."""
    is_twice = first[-1:].isspace() and second[:1].isspace()
    return (first.rstrip() if is_twice else first) + second
