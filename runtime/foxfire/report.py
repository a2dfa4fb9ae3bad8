"""The answer of a compatibility check."""

from dataclasses import dataclass
from enum import StrEnum

from foxfire.errors import Status

# The reason of a native node that `precision=fast` affects, on cpu and on cuda.
_FAST = "(precision=fast)"
ROUNDED = f"rounded to 16-bit integers {_FAST}"
ROUNDED_TO_TF32 = f"rounded to tf32 {_FAST}"


class Support(StrEnum):
    NATIVE = "native"
    EMULATED = "emulated"
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class NodeReport:
    """How and where one of the model's own nodes will run."""

    name: str
    op_type: str
    support: Support
    device: str | None
    reason: str = ""
    domain: str = ""
    status: Status = Status.SUCCESS
    partition: int | None = None


@dataclass(frozen=True)
class PartitionReport:
    """A piece of the model that runs on one device, or on any one of several replicas."""

    devices: tuple[str, ...]
    memory_bytes: int
    depends_on: tuple[int, ...] = ()


@dataclass(frozen=True)
class Report:
    """`status` is SUCCESS if every node is native, FALLBACK if some are emulated, and otherwise the first fault."""

    status: Status
    message: str = ""
    nodes: tuple[NodeReport, ...] = ()
    partitions: tuple[PartitionReport, ...] = ()
    memory_bytes: int = 0
    batchable: bool = False
    batching_reason: str = ""
    unpadded_outputs: tuple[str, ...] = ()  # A run that asks only for these computes no masked positions.

    @property
    def ok(self) -> bool:
        return self.status in (Status.SUCCESS, Status.FALLBACK)

    @property
    def rounded_nodes(self) -> tuple[str, ...]:
        """The names of the nodes that `precision=fast` affects."""
        return tuple(node.name for node in self.nodes if _FAST in node.reason)
