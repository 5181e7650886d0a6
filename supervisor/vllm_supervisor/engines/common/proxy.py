"""What the proxy needs from every engine that serves HTTP with uvicorn."""

from typing import Any, TypeVar

from vllm_supervisor.engines.adapter import Environ, ProxySupport
from vllm_supervisor.engines.common.command import EngineCommand

E = TypeVar("E", bound=EngineCommand[Any])

TRUSTED_PROXIES = "FORWARDED_ALLOW_IPS"
"""uvicorn believes the X-Forwarded-For header only from the addresses in this variable."""


class UvicornProxySupport(ProxySupport[E]):
    def with_variables(self, command: E, variables: Environ) -> E:
        return command.edited(command.arguments, {**variables, **command.variables})

    def trusted_proxies(self, command: E, environ: Environ) -> str:
        return command.environ_over(environ).get(TRUSTED_PROXIES, "")
