"""Translates between Anthropic's Messages protocol and a chat, as vLLM itself does."""

import json
from collections.abc import Iterator

from vllm_supervisor.engines.openai.fields import Fields, object_in, objects_in
from vllm_supervisor.engines.openai.streams.seam import texts_of
from vllm_supervisor.util.json_objects import parse_object

_SAME_NAMES = (
    *("model", "temperature", "top_p", "top_k", "min_tokens"),
    *("cache_salt", "watermarking", "chat_template_kwargs"),
)
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BILLING_HEADER = "x-anthropic-billing-header"
"""vLLM leaves out a system text that begins with this."""
_SIGNATURE = "0" * 32
"""Clients expect one after each thinking block. vLLM's are random, and it checks none."""


def chats_for(request: Fields) -> Iterator[Fields]:
    """Yield the chats that vLLM may have made of this request. They vary with model and release."""
    options = _options(request)
    has_inline_system = any(m.get("role") == "system" for m in objects_in(request, "messages"))
    is_disabled = object_in(request, "thinking").get("type") in ("disabled", "between_tools")
    for merges_system in (False, True) if has_inline_system else (False,):
        messages = list(_messages(request, merges_system))
        joined = _with_joined_results(messages)
        for each in [messages] if joined == messages else [joined, messages]:
            chat = options | {"messages": each}
            if is_disabled:
                yield from (chat | {"reasoning_effort": effort} for effort in ("none", "low"))
            yield chat
            if "thinking_token_budget" in chat:  # A server without a reasoning parser refuses it.
                yield chat | {"thinking_token_budget": None}


def _with_joined_results(messages: list[Fields]) -> list[Fields]:
    """Newer releases put the tools that a result names, and its text, into one message."""
    joined: list[Fields] = []
    for message in messages:
        if message["role"] == "tool" and isinstance(message["content"], list):
            result = next(m for m in reversed(joined) if m["role"] == "tool")
            text = [{"type": "text", "text": result["content"]}] if result["content"] else []
            result["content"] = message["content"] + text
        else:
            joined.append(dict(message))
    return joined


def _options(request: Fields) -> Fields:
    output, choice = object_in(request, "output_config"), object_in(request, "tool_choice")
    options = {name: request.get(name) for name in _SAME_NAMES} | {
        "stop": request.get("stop_sequences"),
        "reasoning_effort": output.get("effort"),
        "thinking_token_budget": object_in(request, "thinking").get("budget_tokens"),
    }
    if schema := object_in(output, "format").get("schema"):
        named = {"name": "json_schema", "schema": schema}
        options["response_format"] = {"type": "json_schema", "json_schema": named}
    if tools := [_tool(tool) for tool in objects_in(request, "tools")]:
        forced = {"type": "function", "function": {"name": choice.get("name")}}
        options["tools"] = tools
        options["tool_choice"] = _TOOL_CHOICES.get(choice.get("type", "auto"), forced)
        options["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    return {name: value for name, value in options.items() if value is not None}


def _tool(tool: Fields) -> Fields:
    schema = tool["input_schema"]
    function = {name: tool.get(name) for name in ("name", "description")}
    function["parameters"] = schema | {"type": schema.get("type", "object")}
    function |= {name: tool[name] for name in ("strict", "defer_loading") if name in tool}
    return {"type": "function", "function": function}


def _messages(request: Fields, merges_system: bool) -> Iterator[Fields]:
    messages = list(objects_in(request, "messages"))
    system = _system_text(request, "system")
    if merges_system:
        system += "".join(_system_text(m, "content") for m in messages if m["role"] == "system")
    if system:
        yield {"role": "system", "content": system}
    for message in messages:
        if message["role"] == "system":
            if not merges_system and (text := _system_text(message, "content")):
                yield {"role": "system", "content": text}
        elif isinstance(message["content"], str):
            yield {"role": message["role"], "content": message["content"]}
        else:
            yield from _of_blocks(message["role"], list(objects_in(message, "content")))


def _system_text(holder: Fields, name: str) -> str:
    value = holder.get(name)
    texts = [value] if isinstance(value, str) else [b.get("text") for b in objects_in(holder, name)]
    return "".join(text for text in texts if text and not text.startswith(_BILLING_HEADER))


def _of_blocks(role: str, blocks: list[Fields]) -> Iterator[Fields]:
    message: Fields = {"role": role}
    parts: list[Fields] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": text} if text:
                parts.append({"type": "text", "text": text})
            case {"type": "image", "source": dict(source)}:
                parts.append(_image(source))
            case {"type": "thinking", "thinking": str(thinking)}:
                message["reasoning"] = message.get("reasoning", "") + thinking
            case {"type": "tool_use"}:
                arguments = json.dumps(block.get("input") or {})
                function = {"name": block.get("name") or "", "arguments": arguments}
                call = {"id": block.get("id"), "type": "function", "function": function}
                message.setdefault("tool_calls", []).append(call)
            case {"type": "tool_result"}:
                yield from _tool_result(block)
    if parts:
        is_plain = len(parts) == 1 and "text" in parts[0]
        message["content"] = parts[0]["text"] if is_plain else parts
    if parts or role != "user":
        yield message


def _tool_result(block: Fields) -> Iterator[Fields]:
    def of_type(name: str) -> list[Fields]:
        return [part for part in objects_in(block, "content") if part.get("type") == name]

    result = {"role": "tool", "tool_call_id": block.get("tool_use_id") or ""}
    text = block.get("content")
    if not isinstance(text, str):
        text = "\n".join(part.get("text", "") for part in of_type("text"))
    yield result | {"content": text}
    if images := [_image(object_in(part, "source")) for part in of_type("image")]:
        yield {"role": "user", "content": images}
    if names := [part.get("tool_name") or part.get("name") for part in of_type("tool_reference")]:
        yield result | {"content": [{"type": "tool_reference", "name": name} for name in names]}


def _image(source: Fields) -> Fields:
    inline = f"data:{source.get('media_type', 'image/jpeg')};base64,{source.get('data', '')}"
    url = source.get("url", "") if source.get("type") == "url" else inline
    return {"type": "image_url", "image_url": {"url": url}}


class MessageEvents:
    """Turns the chunks of one chat into events. The stream gives their blocks the right index."""

    def __init__(self) -> None:
        self.is_finished = False
        self._open: str | None = None
        self._call: object = None
        self._arguments: list[str] | None = None
        self._after_call = ""
        """Text that came during a tool call. It must not split the call's block."""
        self._last: Fields = {}

    @staticmethod
    def closing(block: str) -> Iterator[Fields]:
        if block == "thinking":
            yield _delta("signature_delta", "signature", _SIGNATURE)
        yield {"type": "content_block_stop", "index": 0}

    def of_choice(self, choice: Fields) -> Iterator[Fields]:
        reasoning, text = texts_of(choice)
        if reasoning:
            yield from self._add_text("thinking", reasoning)
        if self._open == "tool_use":
            self._after_call += text
        elif text:
            yield from self._add_text("text", text)
        for call in objects_in(choice["delta"], "tool_calls"):
            function = object_in(call, "function")
            if function.get("name") and (self._open != "tool_use" or call["index"] != self._call):
                block = {"type": "tool_use", "id": call.get("id"), "name": function["name"]}
                yield from self._begin(block | {"input": {}})
                self._call, self._arguments = call["index"], []
            if self._arguments is not None and (arguments := function.get("arguments")):
                self._arguments.append(arguments)
                yield _delta("input_json_delta", "partial_json", arguments)
        if choice.get("finish_reason"):
            self.is_finished, self._last = True, choice

    def end(self, usage: Fields) -> Iterator[Fields]:
        yield from self._close()
        stop, calls = self._last.get("stop_reason"), self._arguments
        if self._last["finish_reason"] == "length":
            reason, stop = "max_tokens", None
        elif isinstance(stop, str) and parse_object("".join(calls or ())) is None:
            reason = "stop_sequence"
        else:
            reason, stop = "end_turn" if calls is None else "tool_use", None
        yield from end_events(reason, stop, usage)

    def _add_text(self, block: str, text: str) -> Iterator[Fields]:
        if self._open != block:
            yield from self._begin({"type": block, block: ""})
        yield _delta(f"{block}_delta", block, text)

    def _begin(self, block: Fields) -> Iterator[Fields]:
        yield from self._close()
        self._open = block["type"]
        yield {"type": "content_block_start", "index": 0, "content_block": block}

    def _close(self) -> Iterator[Fields]:
        if self._open:
            yield from self.closing(self._open)
        self._open, text, self._after_call = None, self._after_call, ""
        if text:
            yield from self._add_text("text", text)
            yield from self._close()


def end_events(reason: str, stop: str | None, usage: Fields) -> Iterator[Fields]:
    yield {
        "type": "message_delta",
        "delta": {"stop_reason": reason, "stop_sequence": stop},
        "usage": usage,
    }
    yield {"type": "message_stop"}


def _delta(kind: str, field: str, text: str) -> Fields:
    return {"type": "content_block_delta", "index": 0, "delta": {"type": kind, field: text}}
