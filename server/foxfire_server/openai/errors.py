"""Errors in the form that OpenAI's clients read."""

from foxfire.errors import FoxfireError, Status
from foxfire.text.tokenizer import TooLongError
from foxfire_server.door.codes import shorten

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class FieldError(FoxfireError):
    """A field of the request is at fault. Even one that is unsupported is a 400: clients retry any 5xx."""

    def __init__(self, field: str, message: str, code: str = "invalid_value") -> None:
        super().__init__(Status.INVALID_GRAPH if code == "model_not_found" else Status.INVALID_VALUE, message)
        self.field, self.code = field, code


def error_form(error: FoxfireError, http_code: int) -> object:
    field, code = None, error.status.name.lower()
    if isinstance(error, FieldError):
        field, code = shorten(error.field), error.code
    elif isinstance(error, TooLongError):
        code = "context_length_exceeded"
    kind = _TYPES.get(http_code, "server_error" if http_code >= 500 else "invalid_request_error")
    return {"error": {"message": shorten(error.message), "type": kind, "param": field, "code": code}}
