"""Makes a Function of some of another's nodes."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.graph.copying import Copier, model_like
from foxfire.graph.function import Function, publish, reads


def extract(
    function: Function, nodes: Sequence[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
) -> Function:
    """A copy of `nodes`, in the same order and with the same names, and of the constants that they read."""
    copier = Copier()
    given = [copier.value(value) for value in inputs]
    used = dict.fromkeys([*(value for node in nodes for value in reads(node)), *outputs])
    constants = [copier.value(value) for value in used if value.const_value is not None]
    copies = [copier.node(node) for node in nodes]
    graph = ir.Graph(
        given,
        copier.copies(outputs),
        nodes=copies,
        initializers=constants,
        name=function.graph.name,
        opset_imports=dict(function.model.opset_imports),
    )
    return publish(model_like(function, graph), function.defaults, as_written=function.as_written)
