"""The one error type, and the statuses that it carries."""

from enum import IntEnum


class Status(IntEnum):
    """ONNXIFI's status codes, and four of Foxfire's own from 0x0501."""

    SUCCESS = 0x0000
    FALLBACK = 0x0001
    INVALID_ID = 0x0101
    INVALID_SIZE = 0x0102
    INVALID_POINTER = 0x0103
    INVALID_PROTOBUF = 0x0104
    INVALID_MODEL = 0x0105
    INVALID_BACKEND = 0x0106
    INVALID_GRAPH = 0x0107
    INVALID_EVENT = 0x0108
    INVALID_STATE = 0x0109
    INVALID_NAME = 0x010A
    INVALID_SHAPE = 0x010B
    INVALID_DATATYPE = 0x010C
    INVALID_MEMORY_TYPE = 0x010D
    INVALID_MEMORY_LOCATION = 0x010E
    INVALID_FENCE_TYPE = 0x010F
    INVALID_PROPERTY = 0x0110
    UNSUPPORTED_TAG = 0x0201
    UNSUPPORTED_VERSION = 0x0202
    UNSUPPORTED_OPERATOR = 0x0203
    UNSUPPORTED_ATTRIBUTE = 0x0204
    UNSUPPORTED_SHAPE = 0x0205
    UNSUPPORTED_DATATYPE = 0x0206
    UNSUPPORTED_MEMORY_TYPE = 0x0207
    UNSUPPORTED_FENCE_TYPE = 0x0208
    UNSUPPORTED_PROPERTY = 0x0209
    UNIDENTIFIED_NAME = 0x0301
    MISMATCHING_SHAPE = 0x0302
    MISMATCHING_DATATYPE = 0x0303
    NO_SYSTEM_MEMORY = 0x0401
    NO_DEVICE_MEMORY = 0x0402
    NO_SYSTEM_RESOURCES = 0x0403
    NO_DEVICE_RESOURCES = 0x0404
    BACKEND_UNAVAILABLE = 0x0405
    INTERNAL_ERROR = 0x0406
    FATAL_ERROR = 0x0407
    DEADLINE_EXCEEDED = 0x0501
    CANCELLED = 0x0502
    PERMISSION_DENIED = 0x0503
    INVALID_VALUE = 0x0504


class FoxfireError(Exception):
    """A refusal or failure. The message is one line: where, what was expected and what came."""

    def __init__(self, status: Status, message: str) -> None:
        super().__init__(status, message)
        self.status = status
        self.message = message

    def __str__(self) -> str:
        return self.message

    def within(self, place: str) -> "FoxfireError":
        """The same error, with the place where it happened put in front."""
        return FoxfireError(self.status, f"{place}: {self.message}")
