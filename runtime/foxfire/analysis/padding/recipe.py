"""What a run must know to take the packed way."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from foxfire.analysis.padding.conditions import Conditions
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim

_Each = TypeVar("_Each")


class Indices(NamedTuple, Generic[_Each]):
    """The inputs that say which positions are kept. Each is a vector of int64, and positions count across rows."""

    # The position of each token.
    tokens: _Each
    # The token at each position. A dropped position has some token of its own row.
    places: _Each
    # The first token of each row, and then their number.
    offsets: _Each


@dataclass(frozen=True)
class Packing:
    """An output may be computed packed where all `guards` hold of the inputs' `sizes`, and so do its `conditions`."""

    mask: str
    # The model's required inputs, which must all start with the mask's shape.
    texts: tuple[str, ...]
    indices: Indices[str]
    # By the model's names of its outputs: the packed way's name for it, and what that needs.
    outputs: Mapping[str, str]
    conditions: Mapping[str, Conditions]
    # By the name that the conditions use, the output that gives each value.
    witnesses: Mapping[str, str]
    sizes: tuple[Dim, Dim]
    guards: tuple[Guard, ...]
