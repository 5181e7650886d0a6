"""Follows a stream of Anthropic's Messages protocol.

This route can neither give a prompt's token ids nor continue a final message. vLLM serves it as
a chat, so a new engine is asked for that chat, and its chunks are turned into events again.
"""

from collections.abc import Iterator, Sequence

from vllm_supervisor.engines.openai.fields import CHAT, Fields, object_in, parse, stops_of
from vllm_supervisor.engines.openai.streams.blocks import BlockStream, Role
from vllm_supervisor.engines.openai.streams.choices import check_prompt, chunk_in, with_limit
from vllm_supervisor.engines.openai.streams.message_chat import MessageEvents, chats_for, end_events
from vllm_supervisor.engines.openai.streams.plain import doubt_of
from vllm_supervisor.engines.openai.streams.prefix import Engine, Prefix, continued_chat, prefix_of
from vllm_supervisor.engines.openai.streams.rules import Rules
from vllm_supervisor.engines.openai.streams.seam import Stops
from vllm_supervisor.engines.openai.streams.shown import Kind
from vllm_supervisor.proxy.core.errors import RefusalError, cannot_continue
from vllm_supervisor.proxy.core.sse import Event, encode, named_event, parsed_event
from vllm_supervisor.proxy.core.streams import Doubt, Post, Subrequest

_ROLES = {
    "message_start": Role.OPENING,
    "content_block_stop": Role.FRAME,
    "message_delta": Role.END,
    "message_stop": Role.END,
    "error": Role.ERROR,
}
_DELTAS: dict[str, tuple[Kind | Role, str]] = {
    "text_delta": (Kind.TEXT, "text"),
    "thinking_delta": (Kind.REASONING, "thinking"),
    "input_json_delta": (Kind.CALL, "partial_json"),
    "signature_delta": (Role.FRAME, "signature"),
}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class MessageStream(BlockStream):
    def __init__(self, body: bytes, rules: Rules) -> None:
        super().__init__(body, rules)
        self._index = 0
        self._open: str | None = None
        """The type of the block that is open for the client."""
        self._inherited = 0

    def doubt(self, event: Event) -> Doubt | None:
        doubt = doubt_of(event)
        has_no_reason = doubt is Doubt.END and not object_in(event.json(), "delta").get(
            "stop_reason"
        )
        return Doubt.ERROR if has_no_reason else doubt  # vLLM reports an abort in this way.

    def take(self, event: Event) -> bytes:
        return event.raw + b"\n\n" if event.name == b"ping" else super().take(event)

    def take_all(self, events: Iterator[Fields]) -> bytes:
        return b"".join(self._take(parsed_event(data), data) for data in events)

    def ending(self) -> bytes:
        if self.is_done:
            return b""
        if self.is_whole:
            return named_event({"type": "message_stop"})
        return self.take_all(end_events("max_tokens", None, self.usage(self._inherited)))

    def error_events(self, refusal: RefusalError) -> bytes:
        kind = "api_error" if refusal.status >= 500 else "invalid_request_error"
        return named_event({"type": "error", "error": refusal.document["error"] | {"type": kind}})

    def usage(self, generated: int) -> Fields:
        """Return the counts of the prompt as the client was first given them, and this count."""
        message = object_in(parse(self._openings.get("message_start", b"")), "message")
        return object_in(message, "usage") | {"output_tokens": generated}

    def _read(self, data: Fields) -> tuple[Kind | Role, str]:
        name = data.get("type")
        if name == "content_block_delta":
            delta = object_in(data, "delta")
            role, field = _DELTAS.get(str(delta.get("type")), (Role.UNKNOWN, ""))
            return role, delta.get(field) or ""
        if name == "content_block_start":
            has_text = object_in(data, "content_block").get("type") in ("text", "thinking")
            return Role.FRAME if has_text else Kind.CALL, ""
        return _ROLES.get(str(name), Role.UNKNOWN), ""

    def _write(self, event: Event, data: Fields, role: Kind | Role) -> bytes:
        name, out = data.get("type"), b""
        if name == "content_block_start":
            block = object_in(data, "content_block").get("type")
            is_first, self._may_extend = self._may_extend, False
            if is_first and block == self._open:
                return b""
            out = self._close_block() if is_first else b""
            self._open = block
        elif role is Role.END:
            self.is_done = name == "message_stop"
            out = self._close_block() if self._is_rewriting else b""
        if self._is_rewriting and "index" in data:
            out += named_event(data | {"index": self._index})
        else:
            out += event.raw + b"\n\n"
        if name == "content_block_stop":
            self._open, self._index = None, self._index + 1
        return out

    def _close_block(self) -> bytes:
        """Close the block that an earlier engine left open."""
        closing = MessageEvents.closing(self._open) if self._open else ()
        return b"".join(self._write(parsed_event(data), data, Role.FRAME) for data in closing)

    async def _continuation(self, post: Post) -> list[Subrequest]:
        fields, server = parse(self._body), self._rules.server
        engine = Engine(post, fields, server)
        chat, prompt = await self._same_chat(fields, engine)
        prefix = await prefix_of(self._shown, self._rules, Stops(stops_of(chat)), engine)
        self._inherited = len(prefix.ids)
        limit = server.length_limit(fields["max_tokens"], len(prompt))
        options = {"stream": True, "stream_options": {"include_usage": True}}
        rest = continued_chat(chat, prompt, prefix, server)
        request = with_limit(rest | options, limit, self._inherited)
        return (
            [Subrequest(encode(request), _FromChat(self, prompt, prefix), CHAT)] if request else []
        )

    async def _same_chat(self, fields: Fields, engine: Engine) -> tuple[Fields, list[int]]:
        """Return the chat whose prompt is as long as the first engine's was, and that prompt."""
        failure = cannot_continue("its prompt could not be made again on the chat route")
        length = sum(self.usage(0).get(name) or 0 for name in _INPUT_COUNTS)
        for chat in chats_for(fields):
            chat["return_token_ids"] = True
            try:
                answer = await engine.ask(CHAT, chat | {"max_tokens": 1, "min_tokens": 0})
            except RefusalError as refusal:
                failure = refusal
                continue
            if len(prompt := answer.get("prompt_token_ids") or []) == length:
                return chat, prompt
        raise failure


class _FromChat:
    def __init__(self, stream: MessageStream, prompt: Sequence[int], prefix: Prefix) -> None:
        self._stream = stream
        self._prompt = prompt
        self._prefix = prefix
        self._events = MessageEvents()
        self._generated = 0

    @property
    def is_done(self) -> bool:
        return self._stream.is_done

    def doubt(self, event: Event) -> Doubt | None:
        return doubt_of(event)

    def take(self, event: Event) -> bytes:
        if (chunk := chunk_in(event, self._events.is_finished)) is None:
            return self._end()
        check_prompt(chunk.get("prompt_token_ids"), self._prompt, self._prefix)
        if not chunk.get("choices"):
            self._generated = object_in(chunk, "usage").get("completion_tokens") or self._generated
            return b""
        choice, seam = chunk["choices"][0], self._prefix.seam
        self._generated += len(choice.get("token_ids") or ())
        if seam and seam.is_open and "role" not in choice["delta"]:
            seam.cross(choice)
        out = self._stream.take_all(self._events.of_choice(choice))
        return out + self._end() if seam and seam.stopped_at else out

    def _end(self) -> bytes:
        generated = len(self._prefix.ids) + self._generated
        return self._stream.take_all(self._events.end(self._stream.usage(generated)))
