"""Follows values back to those that they are computed from."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.graph.function import reads
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait


def element_sources(values: Sequence[ir.Value]) -> set[ir.Value]:
    """These, and all from whose elements they are computed."""
    found, unseen = set(values), list(values)
    while unseen:
        node = unseen.pop().producer()
        if node is not None and not operator_of(node).has(Trait.MEASUREMENT):
            earlier = set(reads(node)) - found
            found |= earlier
            unseen += earlier
    return found
