"""Makes pooling part of a model's graph, which can then skip the padding."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, publish
from foxfire.graph.names import Names
from foxfire.text.pooling import POOLED_OUTPUT

_FLOAT = ir.DataType.FLOAT
_OLDEST_OPSET = 11  # That has CumSum.


def with_pooling(function: Function, output: str, mask: str | None, modes: Sequence[str], skip: str | None) -> Function:
    """The model with POOLED_OUTPUT too, for texts that are padded on the right.

    `skip` names a new, optional input: how many tokens at the start of each text are left out.
    """
    edited = copy_function(function)
    graph, defaults = edited.graph, dict(function.defaults)
    inputs = {value.name: value for value in graph.inputs}
    skipped = None
    if skip is not None:
        skipped = ir.Value(name=skip, type=ir.TensorType(_FLOAT), shape=ir.Shape(()))
        graph.inputs.append(skipped)
        defaults[skip] = np.array(0, np.float32)
    vectors = next(value for value in graph.outputs if value.name == output)
    opset = max(graph.opset_imports.get("", 0), _OLDEST_OPSET)
    pooler = _Pooler(opset, vectors, inputs["input_ids"], inputs.get(mask), skipped)
    parts = [pooler.modes[mode]() for mode in modes]
    pooled = pooler.op.Concat(*parts, axis=1) if parts[1:] else parts[0]
    pooled.name, pooled.type, pooled.shape = POOLED_OUTPUT, ir.TensorType(_FLOAT), ir.Shape([None, None])
    _insert(pooled, graph, Names())
    graph.outputs.append(pooled)
    return publish(edited.model, defaults)


class _Pooler:
    """Each mode is a sum of the vectors under some weights, of the shape [texts, tokens], or their maximum."""

    def __init__(
        self, opset: int, vectors: ir.Value, ids: ir.Value, mask: ir.Value | None, skipped: ir.Value | None
    ) -> None:
        self._opset, self.op = opset, Builder(opset)
        op = self.op
        self._vectors = vectors if vectors.dtype == _FLOAT else op.Cast(vectors, to=_FLOAT)
        self._present = op.Cast(op.Equal(ids, ids) if mask is None else mask, to=_FLOAT)
        self._places = op.CumSum(self._present, 1)  # From 1.
        self._skipped = skipped
        self._counted = self._present if skipped is None else self._only(op.Greater(self._places, skipped))
        self.modes: dict[str, Callable[[], ir.Value]] = {
            "cls": self._first,
            "max": self._largest,
            "mean": lambda: self._average(self._counted),
            "mean_sqrt_len_tokens": lambda: op.Div(self._sum(self._counted), op.Sqrt(self._total(self._counted))),
            "weightedmean": lambda: self._average(op.Mul(self._places, self._counted)),
            "lasttoken": lambda: self._sum(self._only(op.Equal(self._places, self._total(self._present)))),
        }

    def _first(self) -> ir.Value:
        op = self.op
        if self._skipped is None:
            return op.Gather(self._vectors, 0, axis=1)
        return self._sum(self._only(op.Equal(self._places, op.Add(self._skipped, np.array(1, np.float32)))))

    def _largest(self) -> ir.Value:
        counts = self._along("Unsqueeze", 13, self.op.Cast(self._counted, to=ir.DataType.BOOL), 2)
        candidates = self.op.Where(counts, self._vectors, np.array(-np.inf, np.float32))
        return self._along("ReduceMax", 18, candidates, 1, keepdims=0)

    def _only(self, condition: ir.Value) -> ir.Value:
        return self.op.Mul(self.op.Cast(condition, to=_FLOAT), self._present)

    def _average(self, weights: ir.Value) -> ir.Value:
        return self.op.Div(self._sum(weights), self._total(weights))

    def _sum(self, weights: ir.Value) -> ir.Value:
        weighted = self.op.Mul(self._vectors, self._along("Unsqueeze", 13, weights, 2))
        return self._along("ReduceSum", 13, weighted, 1, keepdims=0)

    def _total(self, weights: ir.Value) -> ir.Value:
        return self._along("ReduceSum", 13, weights, 1, keepdims=1)

    def _along(self, op_type: str, input_since: int, value: ir.Value, axis: int, **attributes: int) -> ir.Value:
        """In the model's own opset, so that it can still be saved. Axes were an attribute before `input_since`."""
        make = getattr(self.op, op_type)
        if self._opset < input_since:
            return make(value, axes=[axis], **attributes)
        return make(value, [axis], **attributes)


def _insert(value: ir.Value, graph: ir.Graph, names: Names) -> None:
    """Add a new value to the end of the graph, after those that it is computed from."""
    if value.graph is not None:
        return
    value.name = value.name or names.fresh(f"{POOLED_OUTPUT}.value")
    if (node := value.producer()) is None:
        graph.initializers.add(value)
        return
    for each in filter(None, node.inputs):
        _insert(each, graph, names)
    node.name = names.fresh(f"{POOLED_OUTPUT}.{node.op_type}")
    graph.append(node)
