"""Keeps strings out of a classifier, so that a backend without them can still run its trees."""

import numpy as np
import onnx_ir as ir

from foxfire.graph.function import constant
from foxfire.graph.tensors import constant_tensor
from foxfire.passes.driver import Replacement, Rewriter, rule


@rule("TreeEnsembleClassifier", domain="ai.onnx.ml")
def number_labels(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A classifier with string labels -> Gather(the strings, the same classifier with labels 0, 1, ...)."""
    strings = node.attributes.get_strings("classlabels_strings")
    if not strings or "classlabels_int64s" in node.attributes or "" not in rewriter.function.model.opset_imports:
        return None
    kept = [each for name, each in node.attributes.items() if name != "classlabels_strings"]
    numbers = ir.AttrInt64s("classlabels_int64s", range(len(strings)))
    numbered = ir.Node(node.domain, node.op_type, node.inputs, [*kept, numbers], num_outputs=2, version=node.version)
    labels = constant(constant_tensor(np.array(strings, object)))
    return [ir.node("Gather", [labels, numbered.outputs[0]]).outputs[0], numbered.outputs[1]]
