"""Tells a Loop or Scan the shapes of its scan outputs, which it must give even when it runs no iteration."""

import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.graph.function import Function, all_graphs


def declare_scan_outputs(function: Function) -> None:
    """Complete what the bodies declare with what the analysis finds, since exporters often declare nothing."""
    values = [value for graph in all_graphs(function.graph) for node in graph for value in _scan_outputs(node)]
    if not values:
        return
    shapes = analyze(function, wary=True)
    for value in values:
        dtype, dims, _ = shapes[value]
        if dtype is not None and value.type is None:
            value.type = ir.TensorType(dtype)
        if dims is not None:
            declared = value.shape if value.shape is not None and len(value.shape) == len(dims) else [None] * len(dims)
            value.shape = ir.Shape(
                dim if isinstance(dim, int) else own for dim, own in zip(dims, declared, strict=True)
            )


def _scan_outputs(node: ir.Node) -> list[ir.Value]:
    if node.domain or node.op_type not in ("Loop", "Scan"):
        return []
    body = node.attributes["body"].as_graph()
    # A Loop's body takes the iteration's number, and a Scan's its slices, without giving them back.
    given_back = len(body.inputs) - node.attributes.get_int("num_scan_inputs", 1)
    return list(body.outputs)[given_back:]
