"""Describes vLLM's HTTP API to the proxy, and moves vLLM behind the proxy."""

from dataclasses import dataclass

from vllm_supervisor.engines.adapter import Environ
from vllm_supervisor.engines.common.proxy import TRUSTED_PROXIES, UvicornProxySupport
from vllm_supervisor.engines.openai.api import OpenAiApi
from vllm_supervisor.engines.openai.fields import count_in
from vllm_supervisor.engines.vllm import flags, sleep
from vllm_supervisor.engines.vllm.command import VllmCommand
from vllm_supervisor.engines.vllm.server import VllmServer
from vllm_supervisor.engines.vllm.version import (
    COHERE_GUARDED_SINCE,
    LENGTH_IS_ONLY_A_DEFAULT_SINCE,
    MORE_GUARDED_ROUTES_SINCE,
)
from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Target
from vllm_supervisor.proxy.api import RouteKind
from vllm_supervisor.proxy.core.failover import Model
from vllm_supervisor.proxy.tls import TlsOptions

_TLS_FLAGS = (
    flags.SSL_CERTFILE,
    flags.SSL_KEYFILE,
    flags.SSL_CA_CERTS,
    flags.SSL_CERT_REQS,
    flags.SSL_CIPHERS,
    flags.SSL_REFRESH,
)


@dataclass(frozen=True)
class VllmApi(OpenAiApi):
    server: VllmServer
    blocks_dev_routes: bool

    def kind_of(self, method: str, path: str) -> RouteKind:
        if self.blocks_dev_routes and any(map(sleep.is_dev_route, (path, self._route(path)))):
            return RouteKind.BLOCKED
        return super().kind_of(method, path)

    def needs_key(self, method: str, path: str) -> bool:
        more = ["/v2", "/inference"] if self.server.version >= MORE_GUARDED_ROUTES_SINCE else []
        more += ["/cohere"] if self.server.version >= COHERE_GUARDED_SINCE else []
        return method != "OPTIONS" and self._route(path).startswith(("/v1", *more))


class VllmProxySupport(UvicornProxySupport[VllmCommand]):
    has_socket_file = True

    def obstacle(self, command: VllmCommand) -> str | None:
        if command.arguments.switch(flags.PORT_PER_RANK):
            return f"{flags.PORT_PER_RANK.name} needs a port for each rank"
        return None

    def at_target(self, command: VllmCommand, target: Target) -> VllmCommand:
        """The engine keeps its API key, so the proxy can let in nothing that it would refuse."""
        arguments = command.arguments
        for flag in _TLS_FLAGS:
            arguments = arguments.without(flag)
        # As it stops, vLLM logs the command line of whatever has its port, API key included.
        arguments = arguments.with_values(flags.UDS, str(target.uds)).with_values(flags.PORT, "0")
        # A Unix socket has no address to list, and only the proxy can open this one.
        return command.edited(arguments, {TRUSTED_PROXIES: "*"})

    def standby_obstacle(self, command: VllmCommand, is_asleep: bool) -> str | None:
        return sleep.obstacle(command) if is_asleep else None

    def able_to_sleep(self, command: VllmCommand) -> VllmCommand:
        return sleep.able_to_sleep(command)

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
            tuple(filter(None, keys)),
            arguments.text(flags.ROOT_PATH) or "",
            _server(command, settings, facts),
            {name: Model(arguments.model) for name in names if name},
            settings.standby == "asleep" and not sleep.has_dev_mode(variables),
        )


def _server(command: VllmCommand, settings: Settings, facts: Facts) -> VllmServer:
    arguments = command.arguments
    is_own_config = arguments.text(flags.GENERATION_CONFIG) not in {None, "auto", "vllm"}
    overrides = arguments.object(flags.GENERATION_OVERRIDES) or {}
    has_penalty = overrides.get("presence_penalty") or overrides.get("frequency_penalty")
    is_old = arguments.version < LENGTH_IS_ONLY_A_DEFAULT_SINCE
    return VllmServer(
        is_complete=settings.resume == "complete",
        version=arguments.version,
        is_gpt_oss=str(facts.get("architecture")).startswith("GptOss"),
        has_default_penalty=bool(has_penalty) or "default_penalty" in facts,
        context=count_in(facts, "max_model_len"),
        default_length=count_in(overrides, "max_new_tokens")
        or count_in(facts, "default_max_tokens"),
        is_length_capped=is_own_config or "max_new_tokens" in overrides or is_old,
    )
