"""ONNX Runtime's exceptions, and which of them stands for each status."""

from foxfire.errors import FoxfireError, Status


class Fail(Exception): ...


class InvalidArgument(Exception): ...


class NoSuchFile(Exception): ...


class InvalidProtobuf(Exception): ...


class NotImplemented(Exception): ...


class InvalidGraph(Exception): ...


# Libraries catch these too, but nothing here raises them.
class NoModel(Exception): ...


class EngineError(Exception): ...


class RuntimeException(Exception): ...


class ModelLoaded(Exception): ...


class EPFail(Exception): ...


class ModelLoadCanceled(Exception): ...


class ModelRequiresCompilation(Exception): ...


class NotFound(Exception): ...


class DeviceReset(Exception): ...


_CODES: dict[type[Exception], str] = {
    Fail: "1 : FAIL",
    InvalidArgument: "2 : INVALID_ARGUMENT",
    NoSuchFile: "3 : NO_SUCHFILE",
    InvalidProtobuf: "7 : INVALID_PROTOBUF",
    NotImplemented: "9 : NOT_IMPLEMENTED",
    InvalidGraph: "10 : INVALID_GRAPH",
}
_AT_LOAD: dict[Status, type[Exception]] = {
    Status.INVALID_PROTOBUF: InvalidProtobuf,
    Status.INVALID_MODEL: InvalidGraph,
    Status.MISMATCHING_DATATYPE: InvalidGraph,
    Status.INVALID_PROPERTY: InvalidArgument,
    Status.UNSUPPORTED_ATTRIBUTE: NotImplemented,
    Status.UNSUPPORTED_DATATYPE: NotImplemented,
    Status.UNSUPPORTED_SHAPE: NotImplemented,
}


def worded(kind: type[Exception], message: object) -> Exception:
    """With ONNX Runtime's prefix, which callers match."""
    return kind(f"[ONNXRuntimeError] : {_CODES[kind]} : {message}")


def not_offered(what: str, remedy: str) -> Exception:
    return worded(NotImplemented, f"Foxfire cannot honour {what}; {remedy}")


def of_load(error: FoxfireError) -> Exception:
    return worded(_AT_LOAD.get(error.status, Fail), error)


def of_run(error: FoxfireError) -> Exception:
    return worded(InvalidArgument if error.status == Status.INVALID_VALUE else Fail, error)
