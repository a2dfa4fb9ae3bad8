"""How an error appears in gRPC and in HTTP."""

import grpc

from foxfire.errors import FoxfireError, Status
from foxfire_server.door.access import UnauthenticatedError

_Code = grpc.StatusCode

# A message travels in a header, percent-encoded at up to three bytes for one, and clients drop headers over 8 KiB.
_MAX_MESSAGE_BYTES = 2000

_BAD_REQUEST = (_Code.INVALID_ARGUMENT, 400)
_UNAUTHENTICATED = (_Code.UNAUTHENTICATED, 401)
_CODES = {
    **{status: (_Code.UNIMPLEMENTED, 501) for status in Status if status.name.startswith("UNSUPPORTED_")},
    Status.SUCCESS: (_Code.OK, 200),
    Status.FALLBACK: (_Code.OK, 200),
    Status.INVALID_ID: (_Code.NOT_FOUND, 404),
    Status.INVALID_BACKEND: (_Code.NOT_FOUND, 404),
    Status.INVALID_GRAPH: (_Code.NOT_FOUND, 404),
    Status.INVALID_EVENT: (_Code.NOT_FOUND, 404),
    Status.INVALID_STATE: (_Code.FAILED_PRECONDITION, 409),
    Status.NO_SYSTEM_MEMORY: (_Code.RESOURCE_EXHAUSTED, 413),
    Status.NO_DEVICE_MEMORY: (_Code.RESOURCE_EXHAUSTED, 413),
    Status.NO_SYSTEM_RESOURCES: (_Code.RESOURCE_EXHAUSTED, 429),
    # A full queue. Triton answers UNAVAILABLE, and clients' retry policies expect it.
    Status.NO_DEVICE_RESOURCES: (_Code.UNAVAILABLE, 503),
    Status.BACKEND_UNAVAILABLE: (_Code.UNAVAILABLE, 503),
    Status.INTERNAL_ERROR: (_Code.INTERNAL, 500),
    Status.FATAL_ERROR: (_Code.INTERNAL, 500),
    Status.DEADLINE_EXCEEDED: (_Code.DEADLINE_EXCEEDED, 504),
    Status.CANCELLED: (_Code.CANCELLED, 499),
    Status.PERMISSION_DENIED: (_Code.PERMISSION_DENIED, 403),
}


class AnsweredAsInternalError(FoxfireError):
    """A client's mistake for which Triton's clients expect the code of a server's fault. The log knows better."""


def grpc_code(error: FoxfireError) -> grpc.StatusCode:
    return _codes(error)[0]


def http_code(error: FoxfireError) -> int:
    return _codes(error)[1]


def _codes(error: FoxfireError) -> tuple[grpc.StatusCode, int]:
    if isinstance(error, AnsweredAsInternalError):
        return _CODES[Status.INTERNAL_ERROR]
    return _UNAUTHENTICATED if isinstance(error, UnauthenticatedError) else _CODES.get(error.status, _BAD_REQUEST)


def shorten(message: str) -> str:
    """A message that any protocol can carry."""
    text = message.encode(errors="backslashreplace")
    if len(text) > _MAX_MESSAGE_BYTES:
        # A long name sits in the middle of a message, and the cause at its end.
        text = text[: _MAX_MESSAGE_BYTES // 2] + b" ... " + text[-_MAX_MESSAGE_BYTES // 2 :]
    return text.decode(errors="ignore")
