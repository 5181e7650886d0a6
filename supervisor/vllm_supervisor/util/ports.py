"""Reserves loopback ports for engines that cannot listen on a Unix socket."""

import socket
from functools import cache


@cache
def reserved_port(slot: int) -> socket.socket:
    """Return a socket that holds one port for as long as this process lives.

    It never listens, so an engine can bind the same port. But Linux gives that port to no other
    socket that asks for any port, not even between two launches.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder
