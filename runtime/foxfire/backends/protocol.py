"""What the host asks of a backend."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from foxfire.dtypes import Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.limits import LIMITS
from foxfire.report import Support
from foxfire.tracing import Trace


@dataclass(frozen=True)
class Verdict:
    """`status` is the precise fault of an unsupported node."""

    support: Support
    reason: str = ""
    status: Status = Status.SUCCESS


@dataclass(frozen=True)
class Assessment:
    """What compiling a Function would give. `weight_bytes` counts the weights as the backend stores them."""

    verdicts: Mapping[ir.Node, Verdict]
    weight_bytes: int


class RunContext:
    """The state of one run that outlives a partition. Any thread may cancel it."""

    def __init__(self, trace: Trace | None = None) -> None:
        self.trace = trace
        self.cancel_flag = ctypes.c_int32(0)  # Generated code reads this between chunks.
        self.on_cancel: Callable[[], None] | None = None  # For a runtime that must be told instead.
        self._cause: FoxfireError | None = None

    def cancel(self, cause: FoxfireError) -> None:
        self._cause = self._cause or cause
        self.cancel_flag.value = 1
        if self.on_cancel is not None:
            self.on_cancel()

    def raise_if_cancelled(self) -> None:
        if self._cause is not None:
            raise self._cause

    def claim_memory(self, nbytes: int) -> None:
        """Called before a backend holds `nbytes` of working memory in all; raises if the run may not."""
        if nbytes > LIMITS.max_run_bytes:
            message = f"the run needs {nbytes} bytes; the limit max_run_bytes is {LIMITS.max_run_bytes}"
            raise FoxfireError(Status.NO_DEVICE_MEMORY, message)


class Executable(Protocol):
    """A compiled Function. It owns its weights, keeps no reference to the graph, and serves many threads at once."""

    def run(self, inputs: Mapping[str, Value], outputs: Sequence[str], context: RunContext) -> dict[str, Value]:
        """Compute the named outputs. `inputs` is complete and matches the declared types and fixed dimensions.

        The results belong to the caller: they share no memory with weights, inputs or later runs.
        """


class Backend(Protocol):
    name: str

    def assess(self, function: Function) -> Assessment:
        """A verdict on each node of the main graph, reached without reading large weights."""

    def compile(self, function: Function) -> Executable: ...
