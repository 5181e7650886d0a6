"""Passes on a stream that is not understood, such as a transcription, and finds its errors."""

import re

from vllm_supervisor.proxy.core.errors import RefusalError
from vllm_supervisor.proxy.core.sse import Event, event
from vllm_supervisor.proxy.core.streams import Doubt, Post, Subrequest

ABORTED = re.compile(rb'"finish_reason"\s*:\s*"abort"')
_ERROR_OBJECT = re.compile(rb'\s*\{\s*"error"')
_GENERATED = re.compile(rb'"(?:choices|output_ids)"')
_LAST_EVENTS = {b"message_delta", b"response.completed", b"response.incomplete"}


class PlainStream:
    """It can be replayed until one of its events has gone out."""

    held_bytes = 0
    is_whole = False

    def __init__(self, body: bytes, why_not_resumable: str) -> None:
        self.why_not_resumable = why_not_resumable
        self.has_shown = self.is_done = False
        self.tokens = 0
        self._body = body

    async def subrequests(self, post: Post) -> list[Subrequest]:
        return [Subrequest(self._body, self, has_end_mark=False)]

    def doubt(self, event: Event) -> Doubt | None:
        return doubt_of(event)

    def take(self, event: Event) -> bytes:
        self.has_shown |= not event.raw.startswith(b":")
        self.tokens += bool(_GENERATED.search(event.data)) or event.name.endswith(b"delta")
        self.is_done = event.data == b"[DONE]"
        return event.raw + b"\n\n"

    def rewind(self) -> None:
        pass

    def release(self) -> bytes:
        return b""

    def ending(self) -> bytes:
        return b""

    def error_events(self, refusal: RefusalError) -> bytes:
        return b"event: error\n" + event(refusal.document)


def doubt_of(event: Event) -> Doubt | None:
    data = event.data
    if event.name in {b"error", b"response.failed"} or _ERROR_OBJECT.match(data):
        return Doubt.ERROR
    if event.name:
        return Doubt.END if event.name in _LAST_EVENTS else None
    return Doubt.ERROR if b"abort" in data and ABORTED.search(data) else None
