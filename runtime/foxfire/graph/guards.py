"""The conditions on symbolic dimensions under which a node is legal, and has the shapes that were found for it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim


@dataclass(frozen=True)
class Guard:
    """A condition on `dim`. `message` has a `{}` for each of `dims`.

    An assumption is `mild` if a model can break it and still answer only where the node's input is empty, or a size
    passes 2**31. If breaking it only changes what Reshape fills in for its -1, `filler` is that axis.
    """

    dim: Dim
    kind: Literal["zero", "nonnegative"]
    status: Status
    message: str
    dims: tuple[Dim, ...] = ()
    mild: bool = False
    filler: int | None = None

    @property
    def assumed(self) -> bool:
        """Whether only the analysis needs it: the operator may be legal without it, with other output shapes."""
        return self.status == Status.UNSUPPORTED_SHAPE

    def holds(self, value: int) -> bool:
        return value == 0 if self.kind == "zero" else value >= 0

    def error(self, place: str, values: Sequence[Dim]) -> FoxfireError:
        """The refusal of the node at `place`, given the values of `dims`."""
        return FoxfireError(self.status, f"{place}: {self.message.format(*values)}")
