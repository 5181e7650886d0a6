"""Signs the messages of a group, and reads only those that are signed.

A message is JSON text with its HMAC-SHA256. It is not encrypted, and so it has no secrets.
"""

import hmac
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

from vllm_supervisor.core.group.messages import GroupOrder, Report
from vllm_supervisor.core.group.replays import Ticket
from vllm_supervisor.util.json_objects import parse_object

ROUTE = "/group/v1"
LARGEST_MESSAGE = 2**18

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    report: Report
    counter: int
    ticket: Ticket | None = None
    known_revision: int | None = None
    """The revision of the last reply. While it is current, the leader delays its reply."""


@dataclass(frozen=True)
class Reply:
    ticket: Ticket
    order: GroupOrder | None = None
    """It is None if the report was not taken, and must be sent again with the ticket."""
    revision: int | None = None


class NotSignedError(Exception):
    pass


class UnreadableError(Exception):
    """The sender has the secret, so it is most likely another release of the supervisor."""


class Codec(Generic[T]):
    """The context is signed too. For a reply, it is the signature of its request."""

    def __init__(self, kind: type[T], secret: str) -> None:
        self._adapter = TypeAdapter(kind)
        self._key = f"{kind.__name__} {secret}".encode(errors="backslashreplace")

    def encode(self, message: T, context: str = "") -> dict[str, str]:
        text = self._adapter.dump_json(message).decode()
        return {"message": text, "signature": self._sign(text, context)}

    def decode(self, body: bytes, context: str = "") -> tuple[T, str]:
        """Return the message and its signature."""
        envelope = parse_object(body[:LARGEST_MESSAGE]) or {}
        text, given = str(envelope.get("message")), str(envelope.get("signature"))
        signature = self._sign(text, context)
        if not (given.isascii() and hmac.compare_digest(given, signature)):
            raise NotSignedError
        try:
            return self._adapter.validate_json(text, strict=True), signature
        except ValidationError:
            raise UnreadableError from None

    def _sign(self, text: str, context: str) -> str:
        signed = f"{context} {text}".encode(errors="backslashreplace")
        return hmac.new(self._key, signed, "sha256").hexdigest()
