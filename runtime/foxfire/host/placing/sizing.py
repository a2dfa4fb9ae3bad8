"""Estimates of memory and time from a graph's shapes. No weight is read."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from foxfire.dtypes import numpy_type
from foxfire.graph.function import Function, reads
from foxfire.graph.symbolic import Dim, compile_dims, symbols_of
from foxfire.operators.kit.costs import CostSite
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import operator_of

# The length that a typical run has for a dynamic axis other than the first.
_TYPICAL_LENGTH = 128
# Roughly the multiply-adds that a core does in the time that it takes to write one element.
_ELEMENT_COST = 16


class Sizes:
    def __init__(self, function: Function, shapes: Shapes) -> None:
        self._shapes = shapes
        self._values = [*function.graph.inputs, *(value for node in function.graph for value in node.outputs)]
        self._least = self._evaluate(1)
        self._typical_sizes: dict[Dim, int] | None = None

    def working_bytes(self, nodes: Sequence[ir.Node], outputs: Iterable[ir.Value], *, typical: bool = False) -> int:
        """The most that the nodes' results take at one time, if every dynamic dimension is 1, or is `typical`."""
        size = functools.partial(self._bytes, self._typical if typical else self._least)
        computed = {value for node in nodes for value in node.outputs}
        live = computed.intersection(outputs)
        peak = held = sum(map(size, live))
        for node in reversed(nodes):
            for value in (*node.outputs, *reads(node)):
                if value in computed and value not in live:
                    live.add(value)
                    held += size(value)
            peak = max(peak, held)
            held -= sum(map(size, node.outputs))
        return peak

    def cost(self, node: ir.Node) -> int:
        """A node's time, in multiply-adds."""
        written = sum(math.prod(self._typical_shape(value)) for value in node.outputs)
        record = operator_of(node)
        multiply_adds = record.cost(CostSite(node, record.inputs, self._typical_shape)) if record.cost else 0
        return written * _ELEMENT_COST + multiply_adds

    @property
    def _typical(self) -> dict[Dim, int]:
        # Python 3.11's cached_property holds one lock for all instances meanwhile, which a fork could catch.
        if self._typical_sizes is None:
            self._typical_sizes = self._evaluate(_TYPICAL_LENGTH)
        return self._typical_sizes

    def _typical_shape(self, value: ir.Value | None) -> list[int]:
        shape = None if value is None else self._shapes[value].shape
        return [max(1, self._typical.get(dim, dim if isinstance(dim, int) else 1)) for dim in shape or ()]

    def _bytes(self, sizes: Mapping[Dim, int], value: ir.Value) -> int:
        info = self._shapes[value]
        if not info.dtype or info.shape is None:
            return 0
        dims = [max(0, dim if isinstance(dim, int) else sizes[dim]) for dim in info.shape]
        return math.prod(dims) * numpy_type(info.dtype).itemsize

    def _evaluate(self, length: int) -> dict[Dim, int]:
        """Every dynamic dimension, where batches are 1 and other axes have `length`."""
        dims = list({dim for each in self._values for dim in self._shapes[each].shape or () if type(dim) is not int})
        symbols = list(symbols_of(*dims))
        sizes = [length if self._shapes.sources.get(symbol, (None, 0))[1] else 1 for symbol in symbols]
        if len(symbols) == len(dims) and set(symbols) == set(dims):
            return dict(zip(symbols, sizes, strict=True))
        return dict(zip(dims, compile_dims(dims, symbols)(sizes), strict=True))
