"""What the control socket answers. Only its owner can open it."""

from collections.abc import Callable, Mapping
from http import HTTPStatus

from vllm_supervisor.core.events import Order, PauseAsked, ResetAsked, RestartAsked, ResumeAsked
from vllm_supervisor.core.orders import objection
from vllm_supervisor.report import status
from vllm_supervisor.report.board import Board
from vllm_supervisor.web.server import Request, Response

_ORDERS = {
    "/restart": RestartAsked(),
    "/pause": PauseAsked(),
    "/resume": ResumeAsked(),
    "/reset": ResetAsked(),
}


def respond(
    board: Board, config: Mapping[str, object], post: Callable[[Order], None], request: Request
) -> Response:
    match request.method, request.path:
        case "GET", "/status":
            return Response.json(status.document(board))
        case "GET", "/config":
            return Response.json(config)
        case "POST", path if path in _ORDERS:
            if why := objection(board.life, _ORDERS[path]):
                return Response.json({"error": why}, HTTPStatus.CONFLICT)
            post(_ORDERS[path])
            return Response.json({}, HTTPStatus.ACCEPTED)
    return Response.json(
        {"error": "this supervisor does not know that command"}, HTTPStatus.NOT_FOUND
    )
