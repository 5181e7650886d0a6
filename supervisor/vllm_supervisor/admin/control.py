"""Serves the control socket, which takes admin commands. Only its owner can connect to it."""

import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import unquote

from aiohttp import web
from pydantic import TypeAdapter

from vllm_supervisor.admin.control_socket import open_socket
from vllm_supervisor.admin.reload_request import ReloadRequest
from vllm_supervisor.admin.server import Server, describe_listen_error, json_response, route_of
from vllm_supervisor.core.machine.events import (
    AdminCommand,
    DrillAsked,
    LiftRefusalsAsked,
    PauseAsked,
    PinAsked,
    ResetAsked,
    RestartAsked,
    ResumeAsked,
    UnpinAsked,
)
from vllm_supervisor.core.service.events import CordonAsked
from vllm_supervisor.model.names import Drill
from vllm_supervisor.report import status
from vllm_supervisor.report.store import StatusStore
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.util.log import log
from vllm_supervisor.util.socket_file import until_removed
from vllm_supervisor.util.waiting import in_thread

_LARGEST_BODY = 2**20
_LONGEST_PAUSE = 10**10

_COMMANDS = {
    "/restart": RestartAsked(),
    "/pause": PauseAsked(),
    "/resume": ResumeAsked(),
    "/reset": ResetAsked(),
    "/reset/refusals": LiftRefusalsAsked(),
    "/cordon": CordonAsked(is_cordoned=True),
    "/uncordon": CordonAsked(is_cordoned=False),
    **{f"/drill/{drill}": DrillAsked(drill) for drill in Drill},
}


class Actions(NamedTuple):
    """What the daemon does for this socket. A text as the result is the reason for a rejection."""

    config: Callable[[], Mapping[str, object]]
    run_command: Callable[[AdminCommand], Awaitable[str | None]]
    begin_reload: Callable[[ReloadRequest], str | None]
    cancel_reload: Callable[[], Awaitable[str | None]]
    stop: Callable[[], None]


async def serve(folder: Folder, store: StatusStore, actions: Actions) -> None:
    """Serve until cancelled, and make the socket again whenever its file is removed.

    If no socket can be made, this warns and returns.
    """
    server = Server(partial(_respond, store, actions), _LARGEST_BODY)
    while True:
        try:
            bound = await in_thread(partial(open_socket, folder))
        except OSError as error:
            why = describe_listen_error(error)
            detail = f"commands such as `restart` and `pause` will not work: {why}; set state-dir"
            log.warning("control_unavailable", detail=detail)
            return
        file = bound.getsockname()
        with closing(await server.listen_on_socket(bound)):
            await until_removed(file)


def _command_at(route: str) -> AdminCommand | None:
    match route.split("/"):
        case ["", "pin", step]:
            return PinAsked(unquote(step))
        case ["", "unpin", step]:
            return UnpinAsked(unquote(step))
        case ["", "pause", text]:
            with suppress(ValueError):
                if 0 < (seconds := float(text)) < _LONGEST_PAUSE:
                    return PauseAsked(seconds)
    return _COMMANDS.get(route)


async def _respond(store: StatusStore, actions: Actions, request: web.BaseRequest) -> web.Response:
    match request.method, route_of(request):
        case "GET", "/status":
            return json_response(status.document(store, is_for_owner=True))
        case "GET", "/config":
            return json_response(actions.config())
        case "POST", "/stop":
            actions.stop()
            return _answer(None)
        case "POST", "/reload":
            try:
                reload = TypeAdapter(ReloadRequest).validate_python(
                    json.loads(await request.read())
                )
            except ValueError:
                return json_response({"error": "the request is not valid"}, HTTPStatus.BAD_REQUEST)
            return _answer(actions.begin_reload(reload), status.document(store)["reload"])
        case "POST", "/reload/cancel":
            return _answer(await actions.cancel_reload())
        case "POST", route if command := _command_at(route):
            return _answer(await actions.run_command(command))
    return json_response(
        {"error": "this supervisor does not know that command"}, HTTPStatus.NOT_FOUND
    )


def _answer(rejection_reason: str | None, result: object = None) -> web.Response:
    if rejection_reason:
        return json_response({"error": rejection_reason}, HTTPStatus.CONFLICT)
    return json_response(result or {}, HTTPStatus.ACCEPTED)
