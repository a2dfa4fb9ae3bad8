"""What is left of a Function without its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from foxfire.dtypes import Value, ValueSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from foxfire.graph.function import Function


class Outline(NamedTuple):
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    defaults: Mapping[str, Value]
    opsets: Mapping[str, int]

    def opset(self, node: ir.Node) -> int:
        """As `Function.opset`."""
        return node.version or self.opsets.get(node.domain, 1)


def outline(function: Function) -> Outline:
    return Outline(function.inputs, function.outputs, function.defaults, dict(function.model.opset_imports))
