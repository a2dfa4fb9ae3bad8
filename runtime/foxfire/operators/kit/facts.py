"""What the analysis finds."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from foxfire.errors import FoxfireError
from foxfire.graph.function import place
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, Expr
from foxfire.limits import SMALL_TENSOR_ELEMENTS

Shape: TypeAlias = tuple[Dim, ...]

# The element types whose contents are followed, and their ranges.
INTEGER_RANGES: dict[ir.DataType | None, tuple[int, int]] = {
    ir.DataType[name.upper()]: (int(np.iinfo(name).min), int(np.iinfo(name).max))
    for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
}
INTEGER_RANGES[ir.DataType.BOOL] = 0, 1


class Info(NamedTuple):
    """None is unknown. Only a tensor has a `dtype`; `contents` are a small integer or bool tensor's flat elements."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    contents: tuple[Dim, ...] | None = None


class Shapes:
    """`sources` gives the value and axis from which each symbol is read, in the order that they become known."""

    def __init__(self, graph: ir.Graph) -> None:
        self.sources: dict[Expr, tuple[ir.Value, int]] = {}
        self.infos: dict[ir.Value, Info] = {}
        self.conditions: dict[ir.Node, list[Guard]] = {}
        # Has a key for each node with a rule. parameters.py reads the values.
        self.parameters: dict[ir.Node, dict[str, Any]] = {}
        self._graph = graph

    def __getitem__(self, value: ir.Value) -> Info:
        info = self.infos.get(value)
        if info is None:
            info = self.infos[value] = Info() if value.const_value is None else constant_info(value.const_value)
        return info

    def guards(self, node: ir.Node) -> list[Guard]:
        return self.conditions.get(node, [])

    def has_rule(self, node: ir.Node) -> bool:
        """Whether the shapes of the node's outputs are known before it runs."""
        return node in self.parameters

    def contradictions(self) -> list[tuple[ir.Node, FoxfireError]]:
        """The nodes of the main graph that no input can satisfy, each with the reason."""
        found = []
        for node in self._graph:
            for guard in self.guards(node):
                if isinstance(guard.dim, int) and not guard.assumed and not guard.holds(guard.dim):
                    found.append((node, guard.error(place(node), guard.dims)))
                    break
        return found


def constant_info(tensor: ir.TensorProtocol) -> Info:
    contents = None
    if tensor.dtype in INTEGER_RANGES and tensor.size <= SMALL_TENSOR_ELEMENTS:
        contents = tuple(map(int, tensor.numpy().ravel().tolist()))
    return Info(tensor.dtype, tuple(tensor.shape.numpy()), contents)
