"""Describes to the proxy an HTTP API that follows OpenAI's. An adapter adds what needs a key."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field

from vllm_supervisor.engines.openai import requests
from vllm_supervisor.engines.openai.fields import COMPLETIONS, count_in, objects_in, parse
from vllm_supervisor.engines.openai.server import Server
from vllm_supervisor.engines.openai.streams.plain import ABORTED
from vllm_supervisor.proxy.api import ClientRequest, RouteKind
from vllm_supervisor.proxy.core.failover import Model
from vllm_supervisor.proxy.core.loras import LoraChange


@dataclass(frozen=True)
class OpenAiApi:
    keys: tuple[str, ...] = field(repr=False)
    root_path: str
    server: Server
    models: Mapping[str, Model]

    @property
    def health_route(self) -> str:
        return "/health"

    def read_models(self, answer: bytes) -> Mapping[str, Model]:
        return {
            str(card.get("id")): Model(card.get("root"), count_in(card, "max_model_len"))
            for card in objects_in(parse(answer), "data")
        }

    def kind_of(self, method: str, path: str) -> RouteKind:
        return requests.kind_of(method, self._route(path), self.server.routes)

    def is_key_valid(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        matches = any(hmac.compare_digest(_bytes(given), _bytes(key)) for key in self.keys)
        return not self.keys or (scheme.lower() == "bearer" and matches)

    def read(self, method: str, path: str, body: bytes) -> ClientRequest:
        return requests.read(method, self._route(path), body, self.server)

    def read_lora_change(self, path: str, body: bytes) -> LoraChange | None:
        fields, is_load = parse(body), self._route(path) == self.server.routes.load_lora
        if not isinstance(name := fields.get("lora_name"), str):
            return None
        return LoraChange(name, is_load, bool(fields.get("load_inplace")), path, body)

    @property
    def shortest_request(self) -> tuple[str, bytes]:
        return COMPLETIONS, b'{"prompt": "Hi", "max_tokens": 1}'

    def is_aborted(self, answer: bytes) -> bool:
        return bool(ABORTED.search(answer))

    def _route(self, path: str) -> str:
        return path.removeprefix(self.root_path.rstrip("/"))


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogateescape")
