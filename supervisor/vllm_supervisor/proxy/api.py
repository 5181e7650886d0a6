"""Defines what the proxy needs to know about an engine's HTTP API. Each adapter supplies it."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple, Protocol

from vllm_supervisor.proxy.core.failover import Model
from vllm_supervisor.proxy.core.loras import LoraChange
from vllm_supervisor.proxy.core.requests import RequestInfo
from vllm_supervisor.proxy.core.streams import Stream


class RouteKind(Enum):
    HEALTH = auto()
    LOOK_UP = auto()
    """It changes nothing and never reaches the model, so it cannot cause a crash."""
    INFERENCE = auto()
    LORA = auto()
    """It loads or unloads a LoRA adapter, which must be done again on each new engine."""
    OTHER = auto()
    """It may change the server, so it is never held or replayed."""
    BLOCKED = auto()
    """The engine has it only because the supervisor needs to put it to sleep."""

    @property
    def may_be_held(self) -> bool:
        return self in {RouteKind.LOOK_UP, RouteKind.INFERENCE}


class ClientRequest(NamedTuple):
    info: RequestInfo
    stream: Stream
    """Every request has one. If the answer is not streamed, it only gives the subrequest."""


class Api(Protocol):
    @property
    def models(self) -> Mapping[str, Model]:
        """The models that the command will serve, by name."""

    @property
    def health_route(self) -> str:
        """The quickest route whose status says whether the engine can take requests."""

    def read_models(self, answer: bytes) -> Mapping[str, Model]:
        """Return the models in an answer from /v1/models, by name."""

    def kind_of(self, method: str, path: str) -> RouteKind: ...

    def needs_key(self, method: str, path: str) -> bool: ...

    def is_key_valid(self, authorization: str) -> bool:
        """True if this Authorization header has a valid key, or if the engine has no key."""

    def read(self, method: str, path: str, body: bytes) -> ClientRequest: ...

    def read_lora_change(self, path: str, body: bytes) -> LoraChange | None:
        """Return None if the body names no adapter."""

    @property
    def shortest_request(self) -> tuple[str, bytes]:
        """The route and the JSON body of the cheapest request that runs the model."""

    def is_aborted(self, answer: bytes) -> bool:
        """True if this answer, which is not a stream, says that the engine aborted it."""
