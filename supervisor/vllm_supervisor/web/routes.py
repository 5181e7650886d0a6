"""What each read-only route answers."""

import json
from http import HTTPStatus
from typing import NamedTuple

from vllm_supervisor.report import metrics, status
from vllm_supervisor.report.board import Board


class Response(NamedTuple):
    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


def respond(board: Board, path: str) -> Response:
    match path.rstrip("/"):
        case "/livez":  # To get here, the event loop had to turn.
            return Response(HTTPStatus.OK, b"ok\n")
        case "/readyz":
            code = HTTPStatus.OK if board.ready else HTTPStatus.SERVICE_UNAVAILABLE
            return Response(code, f"{board.latest.state}\n".encode())
        case "/status":
            body = json.dumps(status.document(board)) + "\n"
            return Response(HTTPStatus.OK, body.encode(), "application/json")
        case "/metrics":
            return Response(HTTPStatus.OK, metrics.render(board), metrics.CONTENT_TYPE)
    return Response(HTTPStatus.NOT_FOUND, b"try /status, /metrics, /livez or /readyz\n")
