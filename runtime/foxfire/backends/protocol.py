"""What the host asks of a backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from foxfire.context import RunContext
from foxfire.errors import Status
from foxfire.report import Support
from foxfire.values import DeviceMemory

if TYPE_CHECKING:
    import onnx_ir as ir

    from foxfire.graph.function import Function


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


class Executable(Protocol):
    """A compiled Function. It owns its weights, and serves many threads at once."""

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], context: RunContext) -> dict[str, Any]:
        """Compute the named outputs. `inputs` is complete and matches the declared types and fixed dimensions.

        Its tensors are in the backend's `memory`, and are only read. Those of carried state may be strided views.
        The results are there too, or on the host. They belong to the caller: they share no memory with weights,
        inputs or later runs.
        """


class IdleMemory(Protocol):
    """Working memory that a backend keeps between runs, so that the next need not allocate it."""

    def idle_bytes(self) -> int: ...

    def release_idle(self) -> None:
        """Give all of it up. Any thread may call this at any time."""


class Backend(Protocol):
    """Each device has an instance of its own."""

    name: str

    @property
    def memory(self) -> DeviceMemory: ...

    @property
    def arenas(self) -> IdleMemory | None: ...

    def assess(self, function: Function) -> Assessment:
        """A verdict on each node of the main graph, reached without reading large weights."""

    def compile(self, function: Function) -> Executable: ...
