"""Follows a stream of OpenAI's Responses protocol.

A new engine is asked on the same route. Its events are renumbered, its first item extends the
item that was open, and its final response is replaced by one that has all the items.
"""

from collections.abc import Sequence

from vllm_supervisor.engines.openai.fields import (
    RESPONSES,
    Fields,
    object_in,
    objects_in,
    parse,
    with_field,
)
from vllm_supervisor.engines.openai.streams.blocks import BlockStream, Role
from vllm_supervisor.engines.openai.streams.prefix import (
    Engine,
    FinalMessage,
    continued_chat,
    prefix_of,
)
from vllm_supervisor.engines.openai.streams.response_item import OpenItem
from vllm_supervisor.engines.openai.streams.rules import Rules
from vllm_supervisor.engines.openai.streams.seam import Seam, Stops
from vllm_supervisor.engines.openai.streams.shown import Kind
from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.sse import Event, encode, named_event, parsed_event
from vllm_supervisor.proxy.core.streams import Post, Subrequest

_CREATED, _ITEM_ADDED, _ITEM_DONE = (
    f"response.{name}" for name in ("created", "output_item.added", "output_item.done")
)
_NAMES: dict[Kind | Role, tuple[str, ...]] = {
    Role.OPENING: ("created", "queued", "in_progress"),
    Role.FRAME: (
        *("output_item.done", "output_text.done", "reasoning_text.done"),
        *("content_part.added", "content_part.done", "reasoning_part.added", "reasoning_part.done"),
        *("function_call_arguments.done", "custom_tool_call_input.done"),
    ),
    Kind.TEXT: ("output_text.delta",),
    Kind.REASONING: ("reasoning_text.delta",),
    Kind.CALL: ("function_call_arguments.delta", "custom_tool_call_input.delta"),
    Role.END: ("completed", "incomplete"),
    Role.ERROR: ("failed",),
}
_ROLES = {f"response.{name}": role for role, names in _NAMES.items() for name in names}
_IDENTITY = ("id", "created_at", "max_output_tokens")
_AT_LIMIT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


class ResponseStream(BlockStream):
    def __init__(self, body: bytes, rules: Rules) -> None:
        super().__init__(body, rules)
        self._sequence = 0
        self._items: list[Fields] = []
        self._open: OpenItem | None = None
        self._is_continued = self._is_extending = False
        self._seam: Seam | None = None
        self._prompt_tokens = self._inherited = self._inherited_reasoning = 0

    def take(self, event: Event) -> bytes:
        if not (self._seam and event.data):
            return super().take(event)
        data = event.json()
        kind, text = self._read(data)
        if kind is Kind.CALL:
            self._seam = None
        elif isinstance(kind, Kind) and text:
            data["delta"] = self._seam.cross_text(kind, text)
            self._seam = self._seam if self._seam.is_open else None
            return self._take(parsed_event(data), data) if data["delta"] else b""
        return self._take(event, data)

    def rewind(self) -> None:
        super().rewind()
        self._is_extending = False

    def ending(self) -> bytes:
        if self.is_done:
            return b""
        end = {"type": "response.completed", "response": _AT_LIMIT}
        return self._close_item() + self._numbered(self._final(end))

    def error_events(self, refusal: RefusalError) -> bytes:
        error = refusal.document["error"]
        out = self._numbered(error | {"type": "error", "error": error})
        if _CREATED not in self._openings:
            return out
        reason = {"code": "server_error", "message": refusal.message}
        response = self._response() | {"status": "failed", "error": reason}
        return out + self._numbered({"type": "response.failed", "response": response})

    def _read(self, data: Fields) -> tuple[Kind | Role, str]:
        name = data.get("type")
        if name == _ITEM_ADDED:
            has_text = object_in(data, "item").get("type") in ("message", "reasoning")
            return Role.FRAME if has_text else Kind.CALL, ""
        if name == "error" or "error" in data:
            return Role.ERROR, ""
        return _ROLES.get(str(name), Role.UNKNOWN), data.get("delta") or ""

    def _write(self, event: Event, data: Fields, role: Kind | Role) -> bytes:
        name, out = data.get("type"), b""
        if name == _ITEM_ADDED:
            item, is_first, self._may_extend = object_in(data, "item"), self._may_extend, False
            self._is_extending = bool(is_first and self._open and self._open.is_like(item))
            if self._is_extending:
                return b""
            out = self._close_item() if is_first else b""
            self._open = OpenItem(item)
        elif role is Role.END:
            self.is_done = True
            if self._is_rewriting:
                out, data = self._close_item(), self._final(data)
        elif self._is_extending and role is Role.FRAME:
            return self._close_item() if name == _ITEM_DONE else b""
        elif self._open:
            self._open.note(data)
        if self._is_rewriting:
            return out + self._numbered(data)
        self._note_sent(data)
        return event.raw + b"\n\n"

    def _close_item(self) -> bytes:
        self._is_extending = False
        return b"".join(map(self._numbered, self._open.closing_events() if self._open else ()))

    def _numbered(self, data: Fields) -> bytes:
        if "output_index" in data:
            data["output_index"] = len(self._items)
        if "item_id" in data and self._open:
            data["item_id"] = self._open.id
        if data.get("type") == "response.failed":
            data["response"] = object_in(data, "response") | {"id": self._response().get("id")}
        out = named_event({"type": "error"} | data | {"sequence_number": self._sequence})
        self._note_sent(data)
        return out

    def _note_sent(self, data: Fields) -> None:
        self._sequence += 1
        if data.get("type") == _ITEM_DONE:
            self._items.append(object_in(data, "item"))
            self._open = None

    def _response(self) -> Fields:
        """Return the response as the client was first given it, with the items that it has."""
        return object_in(parse(self._openings.get(_CREATED, b"")), "response") | {
            "output": self._items
        }

    def _final(self, data: Fields) -> Fields:
        first, last = self._response(), object_in(data, "response")
        response = first | last | {name: first[name] for name in _IDENTITY if name in first}
        if self._is_continued:
            # Some older releases give a tool call only here.
            streamed = {item.get("type") for item in self._items}
            rest = [item for item in objects_in(last, "output") if item["type"] not in streamed]
            response["output"] = self._items + rest
        if self._inherited:
            response["usage"] = self._usage(object_in(last, "usage"))
        return data | {"response": response}

    def _usage(self, last: Fields) -> Fields:
        prompt, generated = self._prompt_tokens, self._inherited + last.get("output_tokens", 0)
        reasoning = object_in(last, "output_tokens_details").get("reasoning_tokens", 0)
        cached = object_in(last, "input_tokens_details").get("cached_tokens", 0)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": min(prompt, cached), "cache_write_tokens": 0},
            "output_tokens": generated,
            "output_tokens_details": {"reasoning_tokens": self._inherited_reasoning + reasoning},
            "total_tokens": prompt + generated,
        }

    def _replay(self) -> bytes:
        """An engine that stores responses must store this one under the id that the client has."""
        name = self._response().get("id")
        return with_field(self._body, b'"request_id":' + encode(name)) if name else self._body

    async def _continuation(self, post: Post) -> list[Subrequest]:
        # A stored response would have only its second part, and would mislead the next turn.
        fields: Fields = parse(self._body) | {"store": False}
        engine = Engine(post, fields, self._rules.server)
        prompt = await self._prompt_ids(fields, engine)
        prefix = await prefix_of(self._shown, self._rules, Stops(), engine)
        self._is_continued, self._seam, self._inherited = True, prefix.seam, len(prefix.ids)
        if fields.get("min_tokens"):
            fields["min_tokens"] = max(0, fields["min_tokens"] - self._inherited)
        reasoning = self._shown.reasoning
        self._inherited_reasoning = len(await engine.tokenize(reasoning)) if reasoning else 0
        if prefix.message:
            fields["input"] = _with_final_message(fields["input"], prefix.message)
        elif prefix.ids:
            fields = continued_chat(fields, prompt, prefix, self._rules.server)
        asked = fields.get("max_output_tokens")
        if limit := self._rules.server.length_limit(asked, self._prompt_tokens):
            fields["max_output_tokens"] = limit - self._inherited
        return [] if limit and limit <= self._inherited else [Subrequest(encode(fields), self)]

    async def _prompt_ids(self, fields: Fields, engine: Engine) -> Sequence[int]:
        """vLLM gives a prompt's ids only with a finished response, so we ask for a short one."""
        short = fields | {"stream": False, "max_output_tokens": 1, "min_tokens": 0}
        answer = await engine.ask(RESPONSES, short | {"enable_response_messages": True})
        self._prompt_tokens = object_in(answer, "usage").get("input_tokens", 0)
        ids = next(objects_in(answer, "input_messages"), {}).get("tokens") or []
        if not (self._rules.why_no_ids or self._shown.why_no_ids):
            # The stream would not show whether the engine uses ids, so one id is tried first.
            trial = short | {"kv_transfer_params": {"prompt_token_ids": ids[-1:]}}
            usage = object_in(await engine.ask(RESPONSES, trial), "usage") if ids else {}
            if usage.get("input_tokens") != 1:
                self._shown.why_no_ids = "the engine does not take this request as token ids"
        return list(ids)


def _with_final_message(given: str | list[Fields], message: FinalMessage) -> list[Fields]:
    items: list[Fields] = (
        [{"role": "user", "content": given}] if isinstance(given, str) else [*given]
    )
    begun = ""
    if items[-1].get("role") == "assistant" and items[-1].get("status") not in (None, "completed"):
        last = items.pop()  # The client has begun the answer itself.
        texts = (part.get("text", "") for part in objects_in(last, "content"))
        begun = last["content"] if isinstance(last["content"], str) else "".join(texts)
    elif message.reasoning:
        thought = {"type": "reasoning_text", "text": message.reasoning}
        items.append({"type": "reasoning", "id": "rs_0", "summary": [], "content": [thought]})
    text = {"type": "output_text", "text": message.after(begun), "annotations": []}
    final = {"type": "message", "id": "msg_0", "role": "assistant", "status": "in_progress"}
    return [*items, final | {"content": [text]}]
