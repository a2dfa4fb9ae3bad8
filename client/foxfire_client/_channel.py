"""Opens a channel, and turns what goes wrong on it into FoxfireErrors."""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import grpc

from foxfire.errors import FoxfireError, Status
from foxfire_proto import STATUS_KEY
from foxfire_proto.messages import read_status
from foxfire_proto.onnxifi_pb2_grpc import OnnxifiStub

Pem: TypeAlias = str | os.PathLike[str] | bytes | None
T = TypeVar("T")

_OPTIONS = (("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 2000))
_Code = grpc.StatusCode
# For the failures that gRPC or a proxy reports, which carry no status of ours.
_TRANSPORT_FAULTS = {
    _Code.UNAVAILABLE: (Status.BACKEND_UNAVAILABLE, "cannot reach the server at {}"),
    _Code.UNIMPLEMENTED: (Status.BACKEND_UNAVAILABLE, "the server at {} is not Foxfire's gRPC port"),
    _Code.DEADLINE_EXCEEDED: (Status.DEADLINE_EXCEEDED, "the server at {} did not answer in time"),
    _Code.CANCELLED: (Status.CANCELLED, "the call to {} was cancelled"),
    _Code.RESOURCE_EXHAUSTED: (Status.NO_SYSTEM_MEMORY, "the request is over the limit max_message_bytes of {}"),
    _Code.UNAUTHENTICATED: (Status.PERMISSION_DENIED, "the server at {} refused the caller"),
    _Code.PERMISSION_DENIED: (Status.PERMISSION_DENIED, "the server at {} refused the caller"),
}


@dataclass(frozen=True)
class Call:
    """`request` is a message, or an iterator of them."""

    method: str
    request: Any
    timeout: float | None = None
    traceparent: str = ""

    @property
    def streams(self) -> bool:
        return isinstance(self.request, Iterator)


# An operation, written once for both clients. It yields each Call that it needs, or a function that would block an
# event loop, and is sent the answer or thrown the error.
Steps: TypeAlias = Generator[Call | Callable[[], Any], Any, T]


class Channel:
    """`api` is `grpc` or `grpc.aio`."""

    def __init__(self, api: Any, address: str, token: str | None, tls: bool, pems: tuple[Pem, Pem, Pem]) -> None:
        if address.startswith(("http://", "https://", "grpc://")):
            raise FoxfireError(Status.INVALID_VALUE, f"an address is HOST:PORT, with no scheme; got {address!r}")
        if token is not None and not token.strip():
            raise FoxfireError(Status.INVALID_VALUE, "the token is empty; give one, or none at all")
        self._metadata = _header("authorization", token and f"Bearer {token.strip()}")
        roots, certificate, key = map(_read_pem, pems)
        if (certificate is None) != (key is None):
            raise FoxfireError(Status.INVALID_VALUE, "a client certificate and its private key go together")
        self._address = address
        self.closed = False
        if tls or roots or certificate:
            self.grpc = api.secure_channel(address, grpc.ssl_channel_credentials(roots, key, certificate), _OPTIONS)
        else:
            self.grpc = api.insecure_channel(address, _OPTIONS)
        self._stub = OnnxifiStub(self.grpc)

    def start(self, call: Call, request: Any) -> Any:
        """The response, or under asyncio an awaitable of it."""
        if self.closed:
            raise FoxfireError(Status.INVALID_STATE, "the client has been closed")
        metadata = (*self._metadata, *_header("traceparent", call.traceparent))
        return getattr(self._stub, call.method)(request, timeout=call.timeout, metadata=metadata)

    def error_of(self, failure: Any) -> Exception:
        if not isinstance(failure, grpc.RpcError):
            return failure
        details = " ".join((failure.details() or "").splitlines())
        for key, value in failure.trailing_metadata() or ():
            if key == STATUS_KEY and value.isdecimal():
                return FoxfireError(read_status(int(value)), details)
        status, cause = _TRANSPORT_FAULTS.get(failure.code(), (Status.INTERNAL_ERROR, "the call to {} failed"))
        return FoxfireError(status, f"{cause.format(self._address)}: {details}")


def _header(name: str, value: str | None) -> tuple[tuple[str, str], ...]:
    if value and not (value.isascii() and value.isprintable()):
        raise FoxfireError(Status.INVALID_VALUE, f"the {name} header must be printable ASCII")
    return ((name, value),) if value else ()


def _read_pem(source: Pem) -> bytes | None:
    """An empty one is refused, because taking it for none would send the token in the clear."""
    if source is None:
        return None
    what = "the bytes given" if isinstance(source, bytes) else repr(os.fspath(source))
    try:
        pem = source if isinstance(source, bytes) else Path(source).read_bytes()
    except OSError as error:
        raise FoxfireError(Status.INVALID_VALUE, f"cannot read {what}: {error.strerror}") from None
    if not pem.strip():
        raise FoxfireError(Status.INVALID_VALUE, f"expected a PEM certificate or key in {what}, got nothing")
    return pem
