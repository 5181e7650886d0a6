"""Follows the stream of a chat or a completion, which has one or more choices.

The first engine gets the client's request whole. After a break, each choice that is not finished
gets a request of its own, and their chunks are merged into the one stream.
"""

from array import array
from collections import defaultdict
from collections.abc import Sequence

from vllm_supervisor.engines.openai.fields import Fields, object_in, parse, stops_of, with_field
from vllm_supervisor.engines.openai.streams.choice import Choice, Options
from vllm_supervisor.engines.openai.streams.plain import doubt_of
from vllm_supervisor.engines.openai.streams.prefix import Engine, Prefix, continued_chat
from vllm_supervisor.engines.openai.streams.rules import Rules
from vllm_supervisor.engines.openai.streams.seam import Stops
from vllm_supervisor.proxy.core.errors import RefusalError, cannot_continue, message_in
from vllm_supervisor.proxy.core.sse import DONE, Event, encode, event
from vllm_supervisor.proxy.core.streams import Doubt, Post, Subrequest

_IDENTITY = ("id", "object", "created", "model")
_DEFAULT_LENGTH = 16
"""The length of a completion that sets no max_tokens."""


class ChoiceStream:
    def __init__(self, body: bytes, fields: Fields, rules: Rules, is_chat: bool) -> None:
        self._has_ids = rules.server.streams_chat_ids or not is_chat
        shows_stops = bool(fields.get("include_stop_str_in_output"))
        options = Options(
            rules,
            Stops(stops_of(fields), shows_stops, delay_text=rules.keeps_back_text),
            min_tokens=fields.get("min_tokens") or 0,
            has_tools=bool(fields.get("tools")),
            hides_ids=self._has_ids and not (rules.obstacle or fields.get("return_token_ids")),
        )
        self.has_shown = False
        self.tokens = self.held_bytes = 0
        self.why_not_resumable = rules.obstacle
        self._body = body
        self._options = options
        self._is_chat = is_chat
        self._per_prompt = 1 if rules.obstacle else fields.get("n") or 1
        self._count = self._per_prompt * (1 if is_chat else len(_prompts_of(fields)))
        self._wants_usage = bool(object_in(fields, "stream_options").get("include_usage"))
        self._choices: defaultdict[int, Choice] = defaultdict(lambda: Choice(options))
        self._prompts: dict[int, Sequence[int]] = {}
        self._generated: dict[int, int] = {}
        """How many tokens each choice has by its last engine's count. Old releases omit ids."""
        self._identity: Fields = {}
        self._last_chunks = b""
        self._has_usage = self._has_ended = False

    @property
    def is_whole(self) -> bool:
        finished = sum(choice.is_finished for choice in self._choices.values())
        return finished == self._count and not self._options.rules.obstacle

    async def subrequests(self, post: Post) -> list[Subrequest]:
        if not self.has_shown:
            for choice in self._choices.values():
                choice.begin()
            asks_for_ids = self._options.hides_ids
            body = (
                with_field(self._body, b'"return_token_ids":true') if asks_for_ids else self._body
            )
            return [Subrequest(body, _WholeRequest(self))]
        fields, subrequests = parse(self._body), []
        engine = Engine(post, fields, self._options.rules.server)
        if not (self._has_ids or self._prompts):
            self._prompts[0] = array("I", await engine.chat_prompt(fields))
        for index in range(self._count):
            if not (choice := self._choices[index]).is_finished:
                prompt = self._prompt_of(index)
                prefix = await choice.prepare(prompt, engine)
                if request := self._request_for(index, fields, prefix):
                    subrequests.append(Subrequest(encode(request), _OneChoice(self, index)))
                else:
                    self._finish_at_limit(index)
        return subrequests

    def rewind(self) -> None:
        for choice in self._choices.values():
            choice.rewind()
        self.tokens, self.held_bytes = sum(c.chunks for c in self._choices.values()), 0

    def release(self) -> bytes:
        out = b"".join(choice.release() for choice in self._choices.values())
        self.held_bytes = 0
        for choice in self._choices.values():
            self._note_state(choice)
        return out

    def ending(self) -> bytes:
        if self._has_ended:
            return b""
        if self._has_usage or not self._wants_usage:
            return self._last_chunks + DONE
        prompt = sum(map(len, self._prompts.values()))
        generated = sum(self._generated.get(i, c.tokens) for i, c in self._choices.items())
        usage = self._identity | {"choices": [], "usage": _usage(prompt, generated)}
        return self._last_chunks + event(usage) + DONE

    def error_events(self, refusal: RefusalError) -> bytes:
        return event(refusal.document) + DONE

    def take_unsplit(self, taken: Event) -> bytes:
        """Take an event of the reply to the client's own request."""
        chunk = taken.json()
        if not isinstance(choices := chunk.get("choices"), list):
            self._has_ended = taken.data == b"[DONE]"
            return taken.raw + b"\n\n"
        self._identity = self._identity or {k: chunk[k] for k in _IDENTITY if k in chunk}
        chunk |= self._identity
        if len(choices) == 1:
            return self._take_choice(chunk, choices[0])
        self._has_usage |= not choices
        parts = (self._take_choice(chunk | {"choices": [each]}, each) for each in choices)
        return b"".join(parts) if choices else event(chunk)

    def take_split(self, index: int, chunk: Fields) -> bytes:
        """Take a chunk of the reply to the request for one choice."""
        choice, usage = self._choices[index], chunk.get("usage")
        inherited = len(choice.prefix.ids)
        if not chunk.get("choices"):
            if usage:
                self._wants_usage = True  # The server may be set to send it unasked.
                self._generated[index] = inherited + usage["completion_tokens"]
            return b""
        piece = chunk["choices"][0]
        if inherited:
            given = chunk.pop("prompt_token_ids", None) or piece.pop("prompt_token_ids", None)
            check_prompt(given, self._prompt_of(index), choice.prefix)
        if usage and inherited:
            generated = inherited + (usage.get("completion_tokens") or 0)
            chunk["usage"] = _usage(len(self._prompt_of(index)), generated)
        piece["index"] = index
        return self._take_choice(chunk | self._identity, piece)

    def is_finished(self, index: int) -> bool:
        return self._choices[index].is_finished

    def is_stopped_at_seam(self, index: int) -> bool:
        return self._choices[index].is_stopped_at_seam

    def _take_choice(self, chunk: Fields, piece: Fields) -> bytes:
        index = piece.get("index") or 0
        choice, holder = self._choices[index], chunk if self._is_chat else piece
        if "prompt_token_ids" in holder:
            take = holder.pop if self._options.hides_ids else holder.get
            if (ids := take("prompt_token_ids")) and not self._options.rules.obstacle:
                self._prompts[index // self._per_prompt] = array("I", ids)
        chunks, held_bytes = choice.chunks, choice.held_bytes
        out = choice.take(chunk, piece)
        self.tokens += choice.chunks - chunks
        self.held_bytes += choice.held_bytes - held_bytes
        self._note_state(choice)
        return out

    def _note_state(self, choice: Choice) -> None:
        """One choice that cannot be continued is enough, but only until it is finished."""
        self.has_shown |= choice.shown.is_anything
        rules = self._options.rules
        if choice.is_finished:
            unfinished = (c.shown for c in self._choices.values() if not c.is_finished)
            reasons = (rules.why_not_resumable(s) for s in unfinished if s.is_anything)
            self.why_not_resumable = rules.obstacle or next(filter(None, reasons), None)
        elif choice.shown.is_anything and not self.why_not_resumable:
            lacks_ids = self._has_ids and not self._prompts
            why = rules.why_not_resumable(choice.shown)
            self.why_not_resumable = why or ("the engine gave no token ids" if lacks_ids else None)

    def _prompt_of(self, index: int) -> Sequence[int]:
        return self._prompts.get(index // self._per_prompt, ())

    def _request_for(self, index: int, fields: Fields, prefix: Prefix) -> Fields | None:
        """Return the request for the rest of one choice, or None if it has used up its length."""
        prompt, server = self._prompt_of(index), self._options.rules.server
        asked = fields.get("max_completion_tokens") or fields.get("max_tokens")
        if self._is_chat:
            request = continued_chat(fields, prompt, prefix, server) | {
                "return_token_ids": self._has_ids
            }
        else:
            own = _prompts_of(fields)[index // self._per_prompt]
            given = [*prompt, *prefix.ids] if prefix.ids else own
            request = fields | {"prompt": given, "return_token_ids": True}
            if "max_tokens" not in fields or server.null_length_is_default:
                asked = asked or _DEFAULT_LENGTH
        if self._per_prompt > 1:
            request["n"] = 1
            if fields.get("seed") is not None:
                request["seed"] += index % self._per_prompt  # vLLM gives each choice this seed.
        if self._count > 1:
            request.pop(server.request_id_field, None)
        if prefix.message and (request.get("truncate_prompt_tokens") or 0) > 0:
            request["truncate_prompt_tokens"] += len(prefix.ids)
        elif prefix.ids and not prefix.message:
            request.pop("truncate_prompt_tokens", None)
        return with_limit(request, server.length_limit(asked, len(prompt)), len(prefix.ids))

    def _finish_at_limit(self, index: int) -> None:
        piece: Fields = {"delta": {}} if self._is_chat else {"text": ""}
        piece |= {"index": index, "finish_reason": "length"}
        self._last_chunks += self._take_choice(self._identity | {"choices": [piece]}, piece)


class _WholeRequest:
    def __init__(self, stream: ChoiceStream) -> None:
        self.is_done = False
        self._stream = stream

    def doubt(self, event: Event) -> Doubt | None:
        return doubt_of(event)

    def take(self, event: Event) -> bytes:
        self.is_done = event.data == b"[DONE]"
        return self._stream.take_unsplit(event)


class _OneChoice:
    def __init__(self, stream: ChoiceStream, index: int) -> None:
        self.is_done = False
        self._stream = stream
        self._index = index

    def doubt(self, event: Event) -> Doubt | None:
        return doubt_of(event)

    def take(self, event: Event) -> bytes:
        if (chunk := chunk_in(event, self._stream.is_finished(self._index))) is None:
            self.is_done = True
            return b""
        out = self._stream.take_split(self._index, chunk)
        self.is_done = self._stream.is_stopped_at_seam(self._index)
        return out


def chunk_in(event: Event, is_finished: bool) -> Fields | None:
    """Return the chunk in an event of a continuation, or None at the end of its reply."""
    if doubt_of(event):
        raise cannot_continue(f"the new engine broke it off: {message_in(event.data)}")
    if event.data != b"[DONE]":
        return event.json()
    if not is_finished:
        raise cannot_continue("the new engine ended its stream before the end of the answer")
    return None


def check_prompt(given: list[int] | None, prompt: Sequence[int], prefix: Prefix) -> None:
    """An engine that ignores our token ids would repeat the answer from its beginning."""
    fail = prefix.seam.fail if prefix.seam and not prefix.message else None
    if fail and given and given != [*prompt, *prefix.ids]:
        fail("the engine did not take up the answer's tokens")


def with_limit(request: Fields, limit: int | None, used: int) -> Fields | None:
    """Lower the request's limits by the tokens that are used, or return None if none are left."""
    if request.get("min_tokens"):
        request["min_tokens"] = max(0, request["min_tokens"] - used)
    if limit is None:
        return request
    request.pop("max_completion_tokens", None)
    return request | {"max_tokens": limit - used} if limit > used else None


def _prompts_of(fields: Fields) -> list[object]:
    prompt = fields.get("prompt")
    is_batch = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], int)
    return prompt if isinstance(prompt, list) and is_batch else [prompt]


def _usage(prompt: int, generated: int) -> Fields:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
    }
