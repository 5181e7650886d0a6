"""Describes SGLang's HTTP API to the proxy, and moves SGLang behind the proxy."""

from dataclasses import dataclass

from vllm_supervisor.engines.adapter import Environ
from vllm_supervisor.engines.common.proxy import TRUSTED_PROXIES, UvicornProxySupport
from vllm_supervisor.engines.openai.api import OpenAiApi
from vllm_supervisor.engines.sglang import flags
from vllm_supervisor.engines.sglang.command import HAS_RECIPE, SglangCommand
from vllm_supervisor.engines.sglang.releases import READY_SINCE
from vllm_supervisor.engines.sglang.server import READY, SglangServer
from vllm_supervisor.logs.facts import Facts
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Target
from vllm_supervisor.proxy.core.failover import Model
from vllm_supervisor.proxy.tls import TlsOptions

_OPEN_ROUTES = ("/health", "/liveness", "/ready", "/metrics")
_OBSTACLES = {
    flags.GRPC_PORT: "would move to the loopback address too",
    flags.HTTP2: "offers HTTP/2, which the proxy does not speak",
    flags.SSL_KEY_PASSWORD: "is for an encrypted key, which the proxy cannot read",
}


@dataclass(frozen=True)
class SglangApi(OpenAiApi):
    server: SglangServer

    @property
    def health_route(self) -> str:
        """Its /health takes a second, and after a slow step it leaves the server not ready."""
        return READY if self.server.version >= READY_SINCE else super().health_route

    def needs_key(self, method: str, path: str) -> bool:
        return method != "OPTIONS" and not self._route(path).startswith(_OPEN_ROUTES)


class SglangProxySupport(UvicornProxySupport[SglangCommand]):
    has_socket_file = False

    def obstacle(self, command: SglangCommand) -> str | None:
        arguments = command.arguments
        if command.may_use_recipe:
            return HAS_RECIPE
        if arguments.text(flags.DISAGGREGATION_MODE) not in {None, "null"}:
            return f"with {flags.DISAGGREGATION_MODE}, other servers must reach it at its own host"
        return next((f"{f} {why}" for f, why in _OBSTACLES.items() if arguments.has(f)), None)

    def at_target(self, command: SglangCommand, target: Target) -> SglangCommand:
        """The engine keeps its API key, so the proxy can let in nothing that it would refuse."""
        host, port = target.address
        arguments = command.arguments.without(*flags.TLS).with_flag(flags.HOST, host)
        return command.edited(arguments.with_flag(flags.PORT, port), {TRUSTED_PROXIES: host})

    def standby_obstacle(self, command: SglangCommand, is_asleep: bool) -> str | None:
        if is_asleep:
            return "the supervisor cannot put SGLang to sleep; use standby: awake"
        fixed = next(filter(command.arguments.has, (flags.NCCL_PORT, flags.INIT_ADDRESS)), None)
        return fixed and f"both engines would need the port in {fixed}"

    def tls(self, command: SglangCommand) -> TlsOptions | None:
        arguments = command.arguments
        if (certificate := arguments.text(flags.SSL_CERTFILE)) is None:
            return None
        return TlsOptions(
            certificate,
            key=arguments.text(flags.SSL_KEYFILE),
            authorities=arguments.text(flags.SSL_CA_CERTS),
            verify_mode=0,
            ciphers=None,
            is_refreshed=arguments.has(flags.SSL_REFRESH),
            source="SGLang's --ssl- flags",
        )

    def api(
        self, command: SglangCommand, environ: Environ, settings: Settings, facts: Facts
    ) -> SglangApi:
        arguments = command.arguments
        # With only an admin key, the other routes are open.
        key, admin_key = arguments.text(flags.API_KEY), arguments.text(flags.ADMIN_API_KEY)
        name = arguments.text(flags.SERVED_MODEL_NAME) or arguments.model
        template = arguments.text(flags.CHAT_TEMPLATE)
        server = SglangServer(
            is_complete=settings.resume == "complete",
            has_default_penalty="default_penalty" in facts,
            version=arguments.version,
            has_named_template=template is not None and not template.endswith(".jinja"),
        )
        return SglangApi(
            tuple(filter(None, (key, admin_key))) if key else (),
            arguments.text(flags.ROOT_PATH) or "",
            server,
            {name: Model(name)} if name else {},  # SGLang lists the name as the model's root.
        )
