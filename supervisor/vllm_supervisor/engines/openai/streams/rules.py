"""Decides in which ways the answer to a request may be continued."""

from collections.abc import Mapping
from dataclasses import dataclass

from vllm_supervisor.engines.openai.fields import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Fields,
    has_effects,
    has_media,
    object_in,
    stops_of,
)
from vllm_supervisor.engines.openai.server import Server
from vllm_supervisor.engines.openai.streams.shown import Kind, Shown

_WITHOUT_EFFECT = {"repetition_penalty": 1}
_COUNTS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "min_tokens", "n", "seed")


@dataclass(frozen=True, kw_only=True)
class Rules:
    server: Server
    obstacle: str | None
    """Why the answer can never be continued."""
    why_no_ids: str | None
    """Why the engine cannot be given the prompt and the answer as token ids."""
    takes_final_message: bool
    """True if the engine can continue an assistant's message at the end of the conversation."""
    is_structured: bool
    """True if a grammar governs the answer. It would start again from its beginning at a seam."""
    may_hold_back: bool
    keeps_back_text: bool
    """True if the text that the client has may end in the middle of a token."""

    def holds_back(self, kind: Kind, shown: Shown) -> bool:
        """True if the answer must wait, from output of this kind on, until it is whole."""
        is_unbreakable = kind is Kind.CALL or (kind is Kind.TEXT and self.is_structured)
        return is_unbreakable and self.may_hold_back and not shown.obstacle

    def why_not_resumable(self, shown: Shown) -> str | None:
        if obstacle := self.obstacle or shown.obstacle:
            return obstacle
        if shown.has_call or (self.is_structured and shown.has_text):
            what = "a tool call" if shown.has_call else "structured output"
            return needs_complete(f"{what} was under way")
        if not self.why_no_ids:
            return None
        if shown.has_text and not self.takes_final_message:
            return self.why_no_ids
        return None if self.server.is_complete else needs_complete(self.why_no_ids)


def needs_complete(why: str) -> str:
    return f"{why}, and the supervisor's resume setting is strict"


def rules_for(route: str, fields: Fields, server: Server) -> Rules:
    is_chat, runs_alone = route != COMPLETIONS, route == RESPONSES and has_effects(fields)
    obstacle = "it runs in the background, or runs tools on the server" if runs_alone else None
    if used := _never_resumed(fields, server):
        obstacle = f"it uses {used}"
    elif not server.is_complete and (used := _approximate(route, fields, server)):
        obstacle = needs_complete(f"it uses {used}")
    return Rules(
        server=server,
        obstacle=server.why_never_resumed or obstacle,
        why_no_ids=_why_no_ids(fields, server) if is_chat else None,
        takes_final_message=is_chat and server.takes_final_message(route, fields),
        is_structured=_is_structured(route, fields, server),
        keeps_back_text=server.keeps_back_text
        and bool(stops_of(fields) or fields.get("stop_sequences")),
        may_hold_back=server.is_complete and not runs_alone,
    )


def _first_used(features: Mapping[str, tuple[str, ...]], fields: Fields) -> str | None:
    def is_used(name: str) -> bool:
        return bool(fields.get(name)) and fields[name] != _WITHOUT_EFFECT.get(name)

    return next((what for what, names in features.items() if any(map(is_used, names))), None)


def _never_resumed(fields: Fields, server: Server) -> str | None:
    if any(not isinstance(fields.get(name) or 0, int) for name in _COUNTS):
        return "a count that is no integer"
    if fields.get("include_reasoning") is False:  # vLLM then sends no token ids either.
        return "hidden reasoning"
    return _first_used(server.features.never_resumed, fields)


def _approximate(route: str, fields: Fields, server: Server) -> str | None:
    if fields.get("seed") is not None and fields.get("temperature") != 0:
        return "a seed"
    if route == RESPONSES and stops_of(fields):
        return "stop strings in a response"
    if route == CHAT and server.finishes_choices_together and (fields.get("n") or 1) > 1:
        return "several choices, of which one may have ended unseen"
    if server.has_default_penalty:
        return "a penalty from the server's generation config"
    return _first_used(server.features.approximate, fields)


def _why_no_ids(fields: Fields, server: Server) -> str | None:
    return server.why_no_chat_ids or (
        "it has images, audio or video" if has_media(fields) else None
    )


def _is_structured(route: str, fields: Fields, server: Server) -> bool:
    choice = fields.get("tool_choice")
    if route == MESSAGES:
        is_forced = object_in(fields, "tool_choice").get("type") in ("any", "tool")
        return is_forced or bool(object_in(fields, "output_config").get("format"))
    formats = object_in(fields, "response_format"), object_in(object_in(fields, "text"), "format")
    return (
        choice not in (None, "auto", "none")
        or any(each.get("type", "text") != "text" for each in formats)
        or any(map(fields.get, server.features.structured))
    )
