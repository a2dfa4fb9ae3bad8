"""Foxfire, an ONNX runtime."""

from typing import TYPE_CHECKING, Any

from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module

if TYPE_CHECKING:
    from foxfire.operators.custom import register_operator
    from foxfire.report import NodeReport, PartitionReport, Report, Support
    from foxfire.session import Session, SessionSequence, check
    from foxfire.state import Carried
    from foxfire.tracing import Trace, TraceLevel

__all__ = [
    "Carried",
    "FoxfireError",
    "NodeReport",
    "PartitionReport",
    "Report",
    "Session",
    "SessionSequence",
    "Status",
    "Support",
    "Trace",
    "TraceLevel",
    "check",
    "register_operator",
]

# Importing onnx takes over a second, which the client and `foxfire --help` must not pay.
_HOMES = {
    "Carried": "state",
    "NodeReport": "report",
    "PartitionReport": "report",
    "Report": "report",
    "Session": "session",
    "SessionSequence": "session",
    "Support": "report",
    "Trace": "tracing",
    "TraceLevel": "tracing",
    "check": "session",
    "register_operator": "operators.custom",
}
_MODULES = ("engine", "onnx_backend", "onnxifi", "ort", "quantization", "training")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"foxfire.{name}")
    if name in _HOMES:
        return getattr(import_module(f"foxfire.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'foxfire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
