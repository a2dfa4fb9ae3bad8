"""What is left of a Function without its graph."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from foxfire.dtypes import ValueSpec

if TYPE_CHECKING:
    import onnx_ir as ir

    from foxfire.graph.function import Function


class Outline(NamedTuple):
    inputs: tuple[ValueSpec, ...]
    outputs: tuple[ValueSpec, ...]
    opsets: Mapping[str, int]

    @classmethod
    def of(cls, function: Function) -> Outline:
        return cls(function.inputs, function.outputs, dict(function.model.opset_imports))

    def opset(self, node: ir.Node) -> int:
        """As `Function.opset`."""
        return node.version or self.opsets.get(node.domain, 1)
