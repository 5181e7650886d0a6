"""Controls one spare from the daemon. The spare itself runs `spare.child.program`."""

import asyncio
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import vllm_supervisor
from vllm_supervisor.engines.common.program import PythonCommand
from vllm_supervisor.model.names import Fallback
from vllm_supervisor.process import activity, tree
from vllm_supervisor.process.children import Children
from vllm_supervisor.process.engine import EngineProcess
from vllm_supervisor.process.output import OutputPipe
from vllm_supervisor.util.json_objects import LineDecoder, encode_line
from vllm_supervisor.util.waiting import first_of

# The daemon's sys.path may belong to another Python, so the spare takes only our package from it.
# The spare's own imports also skip the working directory, which -c puts first on the path.
_BOOT = (
    "import sys; path = sys.path[:]; sys.path[:] = [sys.argv[1], *filter(None, path)]; "
    "import vllm_supervisor; del sys.path[0]; "
    "from vllm_supervisor.spare.child.program import main; "
    "sys.path[:] = path; main(sys.argv[3:-1], base_only=sys.argv[2] == 'base')"
)
_ROOM_FOR_STEPS = 1024
_LONGEST_OUTPUT_TAIL = 4096


class Refusal(NamedTuple):
    """Says why there is no spare, or why a spare cannot be used."""

    reason: Fallback
    detail: str
    base_is_safe: bool = False
    """True if the device was initialised only by imports that a spare can do without."""


class Spare:
    def __init__(self, python: PythonCommand, environ: Mapping[str, str]) -> None:
        self.engine = EngineProcess()
        self.python = python
        self.environ = environ
        self.no_fork_server: str | None = None
        """This says why a ready spare has no fork server, so that its children will start cold."""
        self.traceback: str | None = None
        with ExitStack() as resources:
            self.stdout = resources.enter_context(closing(OutputPipe()))
            self.stderr = resources.enter_context(closing(OutputPipe()))
            self._socket, self._spares_socket = map(resources.enter_context, socket.socketpair())
            self._resources = resources.pop_all()
        self._socket.setblocking(False)

    def start(self, children: Children, likely_arguments: Sequence[str], base_only: bool) -> None:
        python, root = self.python, str(Path(vllm_supervisor.__file__).parents[1])
        padding = " " * (len(" ".join(likely_arguments).encode(errors="replace")) + _ROOM_FOR_STEPS)
        boot = ("-c", _BOOT, root, "base" if base_only else "all")
        argv = [*python.wrappers, *python.interpreter, *boot, *python.program, padding]
        outputs = (self.stdout.write_end, self.stderr.write_end)
        with self._spares_socket:
            self.engine.start(
                children, argv, self.environ, outputs, None, self._spares_socket.fileno()
            )

    async def answer(self) -> Refusal | None:
        """Wait for the spare's next message, and return None unless it is a refusal.

        The first message says that the spare is ready. The second says that it is now the server.
        """
        return await first_of(self._receive(), self.death())

    async def death(self) -> Refusal:
        """Wait until the spare exits, and report how it ended and its last line of errors."""
        await self.engine.exited.wait()
        output = bytearray()
        self.stderr.drain(output.extend)
        lines = output[-_LONGEST_OUTPUT_TAIL:].decode(errors="replace").strip().splitlines()
        ending = self.engine.ending.replace("the engine", "the spare")
        return Refusal(
            Fallback.DEAD, ending + (f"; its last output was: {lines[-1]}" if lines else "")
        )

    async def promote(
        self, arguments: Sequence[str], environ: Mapping[str, str], uds: str | None
    ) -> Refusal | None:
        """Make the spare the server, with these arguments and variables. None means success."""
        python = self.python
        arguments = [*python.subcommand, *arguments]
        launch = {
            "arguments": arguments,
            "shown": [*python.interpreter, *python.program, *arguments],
            "variables": {
                name: environ.get(name)
                for name in {*environ, *self.environ}
                if environ.get(name) != self.environ.get(name)
            },
        }

        async def send_launch() -> Refusal | None:
            await self.engine.begin_afresh(uds)
            with suppress(OSError):
                await asyncio.get_running_loop().sock_sendall(self._socket, encode_line(launch))
            return await self._receive()

        return await first_of(send_launch(), self.death())

    def cpu_seconds(self) -> float:
        """Return the processor time that the spare and its children have used. This may block."""
        total = 0.0
        for process in tree.members(self.engine.shim_pid):
            with suppress(psutil.Error):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def count_cold_children(self, footprint: activity.Footprint) -> int:
        """Count the engine cores and workers that started cold, through exec. This may block."""
        children = activity.engine_processes(self.engine.shim_pid, footprint)
        return sum(map(_was_executed, children.keys() - {self.engine.pid}))

    def end_fork_servers(self) -> None:
        """Close our socket to the spare, which tells every fork server to exit."""
        self._socket.close()

    def close(self) -> None:
        self._resources.close()

    async def _receive(self) -> Refusal | None:
        decoder, loop = LineDecoder(), asyncio.get_running_loop()
        with suppress(OSError):
            while part := await loop.sock_recv(self._socket, 4096):
                for message in decoder.feed(part):
                    if reason := message.get("refusal"):
                        return Refusal(Fallback(reason), message["detail"], message["base_is_safe"])
                    self.no_fork_server = message.get("no_fork_server", self.no_fork_server)
                    self.traceback = message.get("traceback", self.traceback)
                    return None
        return await self.death()


def _was_executed(pid: int) -> bool:
    """Return whether the process has called exec since it was forked.

    The kernel writes the auxiliary vector at exec, so a plain fork has the same one as its parent.
    """
    try:
        own, parents = (Path(f"/proc/{p}/auxv") for p in (pid, psutil.Process(pid).ppid()))
        return own.read_bytes() != parents.read_bytes()
    except (OSError, psutil.Error):
        return False
