"""Finds the running supervisor that a command is meant for, and sends requests to it."""

import argparse
import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from http import HTTPStatus
from pathlib import Path

from vllm_supervisor.admin import control_socket
from vllm_supervisor.cli.parser import Parser
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import Address, Target, WireProtocol
from vllm_supervisor.storage.folder import state_root
from vllm_supervisor.util.client import Client, Reply

_TIMEOUT = 5.0
_SURVEY_TIMEOUT = 2.0
_MOST_ASKED_AT_ONCE = 32


class NotDoneError(UsageError):
    """The command was valid, but no supervisor carried it out."""

    exit_code = ExitCode.GAVE_UP


class EarlierReleaseError(NotDoneError):
    """The running supervisor is older than this command."""


def parser_for(command: str, description: str) -> Parser:
    epilog = "With --supervisor-state-dir DIR, the command looks for a supervisor only in DIR."
    parser = Parser(command, description, epilog)
    parser.add_argument(
        "--port",
        type=_port,
        help="If several supervisors are running, choose the one whose engine has this port.",
    )
    return parser


def _port(text: str) -> str:
    """Accept a port, or the name of the state folder of an engine that has no port."""
    if not re.fullmatch(r"\d{1,5}|(?:uds|headless)-\w+", text):
        raise argparse.ArgumentTypeError(f"{text[:80]!r} is not a port")
    return text


@dataclass(frozen=True)
class Search:
    settings: Settings
    port: str | None

    @property
    def root(self) -> Path:
        return state_root(self.settings.state_dir, os.environ)

    def sockets(self) -> list[Path]:
        """Return the control sockets under our state folder.

        If there are none, and the user did not name that folder, search the whole machine.
        """
        found = self._matching_port(control_socket.under(self.root))
        return (
            found
            if found or self.settings.state_dir
            else self._matching_port(control_socket.anywhere())
        )

    def socket(self) -> Path | None:
        match self.sockets():
            case []:
                return None
            case [only]:
                return only
            case several if self.port:
                places = _with_models(several, [str(path.parent.parent) for path in several])
                raise UsageError(
                    "several supervisors have that port; "
                    f"add --supervisor-state-dir with one of: {places}"
                )
            case several:
                ports = _with_models(several, [path.parent.name for path in several])
                raise UsageError(
                    f"several supervisors are running; add --port with one of: {ports}"
                )

    def running(self) -> Path:
        """Return the socket for a command that cannot do without a supervisor."""
        if (socket := self.socket()) is None:
            raise self.not_found_error()
        return socket

    def not_found_error(self) -> NotDoneError:
        which = f" for port {self.port}" if self.port else ""
        where = f" with its state in {self.root}" if self.settings.state_dir else ""
        others = replace(self, port=None).sockets() if self.port else []
        names = ", ".join(path.parent.name for path in others)
        hint = f"; --port can be one of: {names}" if names else ""
        return NotDoneError(f"no supervisor is running{which}{where}{hint}")

    def _matching_port(self, sockets: list[Path]) -> list[Path]:
        return [path for path in sockets if self.port in {None, path.parent.name}]


def _with_models(sockets: Sequence[Path], names: Sequence[str]) -> str:
    models = (reply.json().get("model") for reply in survey(sockets))
    pairs = zip(names, models, strict=True)
    return ", ".join(f"{name} ({model})" if model else name for name, model in pairs)


def survey(sockets: Sequence[Path]) -> list[Reply]:
    """Ask all these supervisors at once, so that a frozen one does not hold up the others."""
    with ThreadPoolExecutor(_MOST_ASKED_AT_ONCE) as pool:
        ask_one = partial(fetch, path="/status", timeout=_SURVEY_TIMEOUT)
        return list(pool.map(ask_one, map(target_at, sockets)))


def state_dir_behind(socket: Path) -> Path:
    """Ask the supervisor, because its socket may be in the runtime folder."""
    config = fetch(target_at(socket), "/config", timeout=_SURVEY_TIMEOUT).json()
    return Path(config.get("state_root", socket.parent.parent))


def target_at(socket: Path) -> Target:
    return Target(WireProtocol.HTTP, Address("localhost", 80), uds=str(socket))


def ask(
    socket: Path, path: str, body: Mapping[str, object] | None = None, *, timeout: float = _TIMEOUT
) -> Reply:
    reply = fetch(target_at(socket), path, body, timeout=timeout)
    if reply.ok:
        return reply
    if reply.status == HTTPStatus.NOT_FOUND:
        raise EarlierReleaseError(
            "the running supervisor is of an earlier release, which does not know that command"
        )
    if not os.access(socket, os.W_OK):
        raise NotDoneError(f"{socket} belongs to another user; run this as that user, or as root")
    raise NotDoneError(reply.json().get("error") or f"the request to {socket} failed: {reply}")


def fetch(
    target: Target,
    path: str,
    body: Mapping[str, object] | None = None,
    *,
    timeout: float = _TIMEOUT,
) -> Reply:
    async def exchange() -> Reply:
        client = Client(target)
        try:
            return await client.request(path, timeout, body)
        finally:
            await client.close()

    return asyncio.run(exchange())
