"""The errors that the proxy itself gives to clients, in the shape of OpenAI's errors."""

from dataclasses import dataclass

from vllm_supervisor.model.text import printable
from vllm_supervisor.util.json_objects import parse_object

_LONGEST_QUOTE = 300


@dataclass
class RefusalError(Exception):
    message: str
    code: str
    status: int = 503

    @property
    def document(self) -> dict[str, dict[str, object]]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}


def cannot_continue(why: str | None) -> RefusalError:
    message = f"The engine was restarted, and this answer cannot be continued: {why}."
    return RefusalError(message, "cannot_continue")


def other_model() -> RefusalError:
    return cannot_continue("the new engine has another model")


def rejected_by_new_engine(status: int, answer: bytes) -> RefusalError:
    return cannot_continue(f"the new engine answered with status {status}: {message_in(answer)}")


def lost_state() -> RefusalError:
    message = (
        "The engine was restarted, and the stored response that this request names was lost "
        "with it. Send the whole conversation instead."
    )
    return RefusalError(message, "previous_response_not_found", 404)


def message_in(answer: bytes) -> str:
    """Return the start of the message in an engine's error."""
    match parse_object(answer):
        case {"error": {"message": str(message)}} | {"message": str(message)}:
            return printable(message[:_LONGEST_QUOTE]).rstrip(".")
    return "it gave no reason"


def crashes_engine() -> RefusalError:
    message = (
        "This request crashed the engine when it ran alone under the safest settings, "
        "and is refused for an hour."
    )
    return RefusalError(message, "request_crashes_engine", 422)
