"""Keeps the open item of a response, so that it can be closed with the text of several engines."""

from vllm_supervisor.engines.openai.fields import Fields, parse
from vllm_supervisor.proxy.core.sse import encode


class OpenItem:
    def __init__(self, item: Fields) -> None:
        self.id = item.get("id")
        self._item = item
        self._text = bytearray()
        self._logprobs: list[bytes] = []
        self._part_name = "response.content_part"

    def is_like(self, item: Fields) -> bool:
        return item.get("type") == self._item.get("type")

    def note(self, data: Fields) -> None:
        """The client gets this event, which belongs to the item."""
        name = str(data.get("type"))
        if name.endswith("text.delta"):
            self._text += str(data.get("delta") or "").encode(errors="surrogatepass")
            self._logprobs += map(encode, data.get("logprobs") or ())
        elif name.endswith("part.added"):
            self._part_name = name.removesuffix(".added")

    def closing_events(self) -> list[Fields]:
        """Return the events that close a message or a reasoning item. They are not numbered."""
        if self._item.get("type") not in ("message", "reasoning"):
            return []
        text = self._text.decode(errors="surrogatepass")
        where: Fields = {"item_id": self.id, "output_index": 0, "content_index": 0}
        part: Fields = {"type": "reasoning_text", "text": text}
        more: Fields = {}
        if self._item.get("type") == "message":
            logprobs = [_with_bytes(parse(entry)) for entry in self._logprobs]
            part |= {"type": "output_text", "annotations": [], "logprobs": logprobs or None}
            more = {"logprobs": []}
        item = self._item | {"status": "completed", "content": [part]}
        return [
            {"type": f"response.{part['type']}.done", **where, "text": text, **more},
            {"type": f"{self._part_name}.done", **where, "part": part},
            {"type": "response.output_item.done", "output_index": 0, "item": item},
        ]


def _with_bytes(entry: Fields) -> Fields:
    """A finished item gives the bytes of each token, and a delta does not."""
    entry["bytes"] = list(entry["token"].encode(errors="replace"))
    for alternative in entry.get("top_logprobs") or ():
        _with_bytes(alternative)
    return entry
