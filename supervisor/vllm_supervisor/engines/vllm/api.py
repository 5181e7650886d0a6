"""Describes vLLM's HTTP API to the proxy, and moves vLLM behind the proxy."""

import hmac
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm_supervisor.engines.adapter import Environ, ProxySupport
from vllm_supervisor.engines.vllm import flags, requests, sleep
from vllm_supervisor.engines.vllm.command import VllmCommand
from vllm_supervisor.engines.vllm.fields import COMPLETIONS, objects_in
from vllm_supervisor.engines.vllm.streams.plain import ABORTED
from vllm_supervisor.engines.vllm.streams.rules import Server
from vllm_supervisor.engines.vllm.version import (
    COHERE_GUARDED_SINCE,
    LENGTH_IS_ONLY_A_DEFAULT_SINCE,
    MORE_GUARDED_ROUTES_SINCE,
)
from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.proxy.api import ClientRequest, RouteKind
from vllm_supervisor.proxy.core.failover import Model
from vllm_supervisor.proxy.core.loras import LoraChange
from vllm_supervisor.proxy.tls import TlsOptions
from vllm_supervisor.util.json_objects import parse_object

_TLS_FLAGS = (
    flags.SSL_CERTFILE,
    flags.SSL_KEYFILE,
    flags.SSL_CA_CERTS,
    flags.SSL_CERT_REQS,
    flags.SSL_CIPHERS,
    flags.SSL_REFRESH,
)
_TRUSTED_PROXIES = "FORWARDED_ALLOW_IPS"
"""uvicorn believes the X-Forwarded-For header only from these addresses."""


@dataclass(frozen=True)
class VllmApi:
    keys: tuple[bytes, ...] = field(repr=False)
    root_path: str
    server: Server
    models: Mapping[str, Model]
    blocks_dev_routes: bool

    def read_models(self, answer: bytes) -> Mapping[str, Model]:
        return {
            str(card.get("id")): Model(card.get("root"), _count(card, "max_model_len"))
            for card in objects_in(parse_object(answer) or {}, "data")
        }

    def kind_of(self, method: str, path: str) -> RouteKind:
        if self.blocks_dev_routes and any(map(sleep.is_dev_route, (path, self._route(path)))):
            return RouteKind.BLOCKED
        return requests.kind_of(method, self._route(path))

    def is_key_valid(self, authorization: str) -> bool:
        scheme, _, key = authorization.partition(" ")
        given = key.encode(errors="surrogateescape")
        matches = any(hmac.compare_digest(given, known) for known in self.keys)
        return not self.keys or (scheme.lower() == "bearer" and matches)

    def needs_key(self, method: str, path: str) -> bool:
        more = ["/v2", "/inference"] if self.server.version >= MORE_GUARDED_ROUTES_SINCE else []
        more += ["/cohere"] if self.server.version >= COHERE_GUARDED_SINCE else []
        return method != "OPTIONS" and self._route(path).startswith(("/v1", *more))

    def read(self, method: str, path: str, body: bytes) -> ClientRequest:
        return requests.read(method, self._route(path), body, self.server)

    def read_lora_change(self, path: str, body: bytes) -> LoraChange | None:
        return requests.read_lora_change(path, self._route(path), body)

    @property
    def shortest_request(self) -> tuple[str, bytes]:
        return COMPLETIONS, b'{"prompt": "Hi", "max_tokens": 1}'

    def is_aborted(self, answer: bytes) -> bool:
        return bool(ABORTED.search(answer))

    def _route(self, path: str) -> str:
        return path.removeprefix(self.root_path)


class VllmProxySupport(ProxySupport[VllmCommand]):
    def obstacle(self, command: VllmCommand) -> str | None:
        if command.arguments.switch(flags.PORT_PER_RANK):
            return f"{flags.PORT_PER_RANK.name} needs a port for each rank"
        return None

    def on_socket(self, command: VllmCommand, path: str) -> VllmCommand:
        """The engine keeps its API key, so the proxy can let in nothing that it would refuse."""
        arguments = command.arguments
        for flag in _TLS_FLAGS:
            arguments = arguments.without(flag)
        return replace(
            command,
            # As it stops, vLLM logs the command line of whatever has its port, API key included.
            arguments=arguments.with_values(flags.UDS, path).with_values(flags.PORT, "0"),
            # A Unix socket has no address to list, and only the proxy can open this one.
            variables={**command.variables, _TRUSTED_PROXIES: "*"},
        )

    def with_variables(self, command: VllmCommand, variables: Environ) -> VllmCommand:
        return command.with_variables({**variables, **command.variables})

    def sleep_obstacle(self, command: VllmCommand) -> str | None:
        return sleep.obstacle(command)

    def able_to_sleep(self, command: VllmCommand) -> VllmCommand:
        return sleep.able_to_sleep(command)

    def trusted_proxies(self, command: VllmCommand, environ: Environ) -> str:
        return command.environ_over(environ).get(_TRUSTED_PROXIES, "")

    def tls(self, command: VllmCommand) -> TlsOptions | None:
        arguments = command.arguments
        if (certificate := arguments.text(flags.SSL_CERTFILE)) is None:
            return None
        return TlsOptions(
            certificate,
            key=arguments.text(flags.SSL_KEYFILE),
            authorities=arguments.text(flags.SSL_CA_CERTS),
            verify_mode=arguments.number(flags.SSL_CERT_REQS) or 0,
            ciphers=arguments.text(flags.SSL_CIPHERS),
            is_refreshed=bool(arguments.switch(flags.SSL_REFRESH)),
            source="vLLM's --ssl- flags",
        )

    def api(
        self, command: VllmCommand, environ: Environ, settings: Settings, facts: Facts
    ) -> VllmApi:
        arguments, variables = command.arguments, command.environ_over(environ)
        keys = arguments.values(flags.API_KEY) or (variables.get("VLLM_API_KEY", ""),)
        names = arguments.values(flags.SERVED_MODEL_NAME) or (arguments.model,)
        return VllmApi(
            tuple(key.encode(errors="surrogateescape") for key in keys if key),
            (arguments.text(flags.ROOT_PATH) or "").rstrip("/"),
            _server(command, settings, facts),
            {name: Model(arguments.model) for name in names if name},
            settings.standby == "asleep" and not sleep.has_dev_mode(variables),
        )


def _server(command: VllmCommand, settings: Settings, facts: Facts) -> Server:
    arguments = command.arguments
    is_own_config = arguments.text(flags.GENERATION_CONFIG) not in {None, "auto", "vllm"}
    overrides = arguments.object(flags.GENERATION_OVERRIDES) or {}
    has_penalty = overrides.get("presence_penalty") or overrides.get("frequency_penalty")
    is_old = arguments.version < LENGTH_IS_ONLY_A_DEFAULT_SINCE
    return Server(
        is_complete=settings.resume == "complete",
        version=arguments.version,
        is_gpt_oss=str(facts.get("architecture")).startswith("GptOss"),
        has_default_penalty=bool(has_penalty) or "default_penalty" in facts,
        context=_count(facts, "max_model_len"),
        default_length=_count(overrides, "max_new_tokens") or _count(facts, "default_max_tokens"),
        is_length_capped=is_own_config or "max_new_tokens" in overrides or is_old,
    )


def _count(values: Mapping[str, object], name: str) -> int | None:
    value = values.get(name)
    return value if isinstance(value, int) else None
