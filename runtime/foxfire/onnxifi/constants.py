"""ONNXIFI's enumerations, with the values of onnxifi.h."""

from enum import IntEnum


class BackendInfo(IntEnum):
    """The mandatory keys of `get_backend_info`."""

    ONNXIFI_VERSION = 0
    NAME = 1
    VENDOR = 2
    VERSION = 3
    EXTENSIONS = 4
    DEVICE = 5
    DEVICE_TYPE = 6
    ONNX_IR_VERSION = 7
    OPSET_VERSION = 8
    CAPABILITIES = 10
    INIT_PROPERTIES = 11
    MEMORY_TYPES = 12
    GRAPH_INIT_PROPERTIES = 13
    SYNCHRONIZATION_TYPES = 14
    MEMORY_SIZE = 20
    MAX_GRAPH_SIZE = 21
    MAX_GRAPH_COUNT = 22


class BackendProperty(IntEnum):
    OPTIMIZATION = 1
    LOG_LEVEL = 2


class Optimization(IntEnum):
    HIGH_THROUGHPUT = 0
    LOW_LATENCY = 1
    LOW_POWER = 2
    LOW_DELAY = 3
    AOT = 4


class LogLevel(IntEnum):
    DEBUG = 1
    INFO = 2
    WARNING = 3
    ERROR = 4


class GraphProperty(IntEnum):
    AUTO_INSTRUMENT_NODES = 1


class EventState(IntEnum):
    NONSIGNALLED = 0x16BD
    SIGNALLED = 0x3395
