"""A network of the test's own: a bridge, and a namespace for each node. It needs root."""

import ctypes
import os
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.harness import wait_for

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)


class Network:
    def __init__(self, holders):
        self._holders = holders
        _run("ip link set lo up", "ip link add hub type bridge", "ip link set hub up")
        _run("ip address add 10.77.0.254/24 dev hub")
        for rank, holder in enumerate(holders):
            _run(f"ip link add node{rank} type veth peer name eth0 netns {holder}")
            _run(f"ip link set node{rank} master hub up")
            inside = ("ip link set lo up", "ip link set eth0 up")
            inside += (f"ip address add {self.address(rank)}/24 dev eth0",)
            _run(*inside, prefix=self.prefix(rank))

    def address(self, rank):
        return f"10.77.0.{rank + 1}"

    def prefix(self, rank):
        return ("nsenter", f"--net=/proc/{self._holders[rank]}/ns/net")

    @contextmanager
    def cut_off(self, rank, port=None):
        """Drop what this node sends to the first one, on one port or on all."""
        only = f"ipproto tcp dport {port}" if port else ""
        rule = f"to {self.address(0)} {only} blackhole"
        _run(f"ip rule add {rule}", prefix=self.prefix(rank))
        try:
            yield
        finally:
            _run(f"ip rule del {rule}", prefix=self.prefix(rank))


@contextmanager
def own_network(size):
    """This thread moves to a new namespace, with the threads and processes that it starts."""
    with ExitStack() as stack:
        before = stack.enter_context(Path("/proc/thread-self/ns/net").open("rb"))
        assert _libc.unshare(_CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        stack.callback(_libc.setns, before.fileno(), _CLONE_NEWNET)
        holders = []
        for _ in range(size):
            holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "sleep", "3600"]))
            stack.callback(holder.kill)
            name = Path(f"/proc/{holder.pid}/comm")
            wait_for(lambda name=name: name.read_text() == "sleep\n")
            holders.append(holder.pid)
        yield Network(holders)


def _run(*commands, prefix=()):
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)
