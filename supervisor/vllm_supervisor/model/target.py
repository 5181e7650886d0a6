"""Where a server listens, and what a client needs to reach it."""

import re
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple
from urllib.parse import urlsplit

DEFAULT_PORT = 8000
_ADMIN_PORT_OFFSET = 1000


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def dialable(self) -> "Address":
        """The address at which a server bound to this one is reached from the same machine."""
        loopback = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
        return Address(loopback.get(self.host, self.host), self.port)


class WireProtocol(Enum):
    HTTP = auto()
    GRPC = auto()
    HEADLESS = auto()


@dataclass(frozen=True)
class Target:
    protocol: WireProtocol
    address: Address
    uds: str | None = None
    tls: bool = False
    client_cert: tuple[str, str | None] | None = None
    """A certificate file and its key file, for a server that demands one."""
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    """The key for the routes that change the server, if they have their own."""
    served_name: str | None = None
    crashes_on_probe: bool = False
    """True if an ordinary request would crash this engine, so that no probe may be sent."""

    @property
    def url(self) -> str:
        host = "localhost" if self.uds else self.address.dialable()
        return f"{'https' if self.tls else 'http'}://{host}"

    @property
    def problem(self) -> str | None:
        if not 0 < self.address.port < 2**16:
            return f"port {self.address.port} is not between 1 and 65535"
        if not re.fullmatch(r"[\w.%-]+|[\da-fA-F:.]+", self.address.host):
            return f"{self.address.host!r} is not a host name or an address"
        return None

    def admin_address(self, listen: Address | None) -> Address:
        """Return where the supervisor's routes are. The default fills in what `listen` lacks."""
        # Whoever serves on a Unix socket did not ask for a port open to the network.
        host = "127.0.0.1" if self.uds else self.address.host
        listen = listen or Address("", self.address.port + _ADMIN_PORT_OFFSET)
        return Address(listen.host or host, listen.port)

    def at_url(self, url: str) -> "Target":
        parts = urlsplit(url)
        tls = parts.scheme == "https"
        address = Address(parts.hostname or "", parts.port or (443 if tls else 80))
        return replace(self, protocol=WireProtocol.HTTP, address=address, uds=None, tls=tls)

    def __str__(self) -> str:
        return f"unix:{self.uds}" if self.uds else self.url
