"""Reads the JSON of a client's request, in which any field may have any type."""

from collections.abc import Iterator, Mapping
from typing import Any

from vllm_supervisor.util.json_objects import parse_object

Fields = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
MESSAGES = "/v1/messages"
RESPONSES = "/v1/responses"

MOST_PARSED_VALUES = 1_000_000
"""Text takes little memory when it is parsed, but each value takes up to about 200 bytes."""
_MEDIA = {"image", "image_url", "input_image", "image_embeds", "video_url", "prompt_embeds"}
_MEDIA |= {"audio_url", "input_audio", "audio_embeds", "file", "input_file"}
_SERVER_SIDE_TOOLS = ("mcp", "code_interpreter", "container", "web_search_preview")


def parse(data: bytes) -> Fields:
    """Return an empty dict if this is not a JSON object. The engine will say what is wrong."""
    return parse_object(data) or {}


def is_too_complex(body: bytes) -> bool:
    return len(body) > MOST_PARSED_VALUES and sum(map(body.count, b",[{")) > MOST_PARSED_VALUES


def with_field(body: bytes, field: bytes) -> bytes:
    """Return the client's own bytes with one more field. Of two with one name, the last counts."""
    return b"%s,%s}" % (body[: body.rindex(b"}")], field)


def object_in(fields: Fields, name: str) -> Fields:
    value = fields.get(name)
    return value if isinstance(value, dict) else {}


def objects_in(fields: Fields, *names: str) -> Iterator[Fields]:
    for value in map(fields.get, names):
        if isinstance(value, list):
            yield from (item for item in value if isinstance(item, dict))


def count_in(values: Mapping[str, object], name: str) -> int | None:
    value = values.get(name)
    return value if isinstance(value, int) else None


def stops_of(fields: Fields) -> tuple[str, ...]:
    stop = fields.get("stop")
    return tuple(
        s for s in (stop if isinstance(stop, list) else [stop]) if s and isinstance(s, str)
    )


def has_media(fields: Fields) -> bool:
    messages = objects_in(fields, "messages", "input")
    parts = [part for message in messages for part in objects_in(message, "content", "output")]
    parts += [inner for part in parts for inner in objects_in(part, "content")]  # A tool's result.
    return any(str(part.get("type")) in _MEDIA or not _MEDIA.isdisjoint(part) for part in parts)


def has_effects(fields: Fields) -> bool:
    """True if this request for a response goes on without its client, or runs tools there."""
    runs_tools = any(tool.get("type") in _SERVER_SIDE_TOOLS for tool in objects_in(fields, "tools"))
    return runs_tools or bool(fields.get("background"))
