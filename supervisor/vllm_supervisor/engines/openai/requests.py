"""Reads a client's request, and says what may be done with it after a crash."""

import hashlib

from vllm_supervisor.engines.openai.fields import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    Fields,
    has_effects,
    has_media,
    is_too_complex,
    objects_in,
    parse,
)
from vllm_supervisor.engines.openai.server import Routes, Server
from vllm_supervisor.engines.openai.streams.choices import ChoiceStream
from vllm_supervisor.engines.openai.streams.messages import MessageStream
from vllm_supervisor.engines.openai.streams.plain import PlainStream
from vllm_supervisor.engines.openai.streams.responses import ResponseStream
from vllm_supervisor.engines.openai.streams.rules import rules_for
from vllm_supervisor.proxy.api import ClientRequest, RouteKind
from vllm_supervisor.proxy.core.requests import RequestInfo
from vllm_supervisor.proxy.core.sse import encode
from vllm_supervisor.proxy.core.streams import Stream

_READ = {CHAT, COMPLETIONS, MESSAGES, RESPONSES}
# A retry may differ in these and still be the same request.
_INCIDENTAL = ("stream", "stream_options", "user", "metadata", "request_id", "rid", "priority")
_COUNTS = (
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n",
    "temperature",
    "top_k",
    "top_p",
    "top_logprobs",
)
_FEATURES = ["stream", "tools", "response_format", "logprobs", "stop", "seed", "logit_bias"]


def kind_of(method: str, path: str, routes: Routes) -> RouteKind:
    if path in routes.health:
        return RouteKind.HEALTH
    # A browser sends its request only once the OPTIONS before it has been answered.
    if method == "OPTIONS" or (method, path) in routes.look_ups:
        return RouteKind.LOOK_UP
    if method == "POST" and path in {routes.load_lora, routes.unload_lora}:
        return RouteKind.LORA
    is_inference = method == "POST" and path in routes.inference
    return RouteKind.INFERENCE if is_inference else RouteKind.OTHER


def read(method: str, path: str, body: bytes, server: Server) -> ClientRequest:
    if kind_of(method, path, server.routes) is RouteKind.LOOK_UP:
        return ClientRequest(RequestInfo(), _stream(path, body, {}, server))
    fields = parse(body) if path in _READ and not is_too_complex(body) else {}
    info = RequestInfo(
        hashlib.sha256(path.encode() + _fingerprinted_part(body, fields)).hexdigest(),
        _shape(path, body, fields, server),
        may_replay=path != RESPONSES or (bool(fields) and not has_effects(fields)),
        needs_state=path == RESPONSES and bool(fields.get("previous_response_id")),
        hides_aborts=path not in {CHAT, COMPLETIONS},
    )
    return ClientRequest(info, _stream(path, body, fields, server))


def _stream(path: str, body: bytes, fields: Fields, server: Server) -> Stream:
    if path not in server.routes.resumed:
        return PlainStream(body, f"streams on {path} are not resumed")
    if not fields:
        return PlainStream(body, "its request has too many JSON values for the supervisor to read")
    if fields.get("stream") is not True:
        return PlainStream(body, "its `stream` field is not true or false")
    rules = rules_for(path, fields, server)
    if path == MESSAGES:
        return MessageStream(body, rules)
    if path == RESPONSES:
        return ResponseStream(body, rules)
    return ChoiceStream(body, fields, rules, is_chat=path == CHAT)


def _fingerprinted_part(body: bytes, fields: Fields) -> bytes:
    if fields:
        return encode({name: fields[name] for name in sorted(fields) if name not in _INCIDENTAL})
    boundary = body[:100].partition(b"\r\n")[0]  # The boundary of a multipart form is random.
    return body.replace(boundary, b"") if boundary.startswith(b"--") else body


def _shape(path: str, body: bytes, fields: Fields, server: Server) -> str:
    parts = [f"POST {path}", f"{len(body)} bytes"]
    if count := sum(1 for _ in objects_in(fields, "messages", "input")):
        parts.append(f"{count} messages" + " with media" * has_media(fields))
    parts += [f"{n}={fields[n]!r:.20}" for n in _COUNTS if isinstance(fields.get(n), int | float)]
    features = (*_FEATURES, *server.features.names, "thinking_token_budget")
    return ", ".join([*parts, *filter(fields.get, features)])
