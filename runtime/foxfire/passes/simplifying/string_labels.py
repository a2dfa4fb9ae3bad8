"""Keeps strings out of a classifier, so that a backend without them can still compute its scores."""

import numpy as np
import onnx_ir as ir

from foxfire.graph.function import constant, small_constant
from foxfire.graph.tensors import constant_tensor
from foxfire.passes.driver import Replacement, Rewriter, has_one_reader, producer, rule, with_inputs


@rule("TreeEnsembleClassifier", "LinearClassifier", "SVMClassifier", domain="ai.onnx.ml")
def number_labels(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """A classifier with string labels -> Gather(the strings, the same classifier with labels 0, 1, ...)."""
    strings = node.attributes.get_strings("classlabels_strings")
    integers = "classlabels_int64s" if node.op_type == "TreeEnsembleClassifier" else "classlabels_ints"
    if not strings or integers in node.attributes or "" not in rewriter.function.model.opset_imports:
        return None
    kept = [each for name, each in node.attributes.items() if name != "classlabels_strings"]
    numbers = ir.AttrInt64s(integers, range(len(strings)))
    numbered = ir.Node(node.domain, node.op_type, node.inputs, [*kept, numbers], num_outputs=2, version=node.version)
    labels = constant(constant_tensor(np.array(strings, object)))
    return [ir.node("Gather", [labels, numbered.outputs[0]]).outputs[0], numbered.outputs[1]]


@rule("Reshape")
def gather_labels(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Reshape(ArrayFeatureExtractor(strings, ArgMax(x)), [-1]) -> Gather(strings, Reshape(ArgMax(x), [-1]))."""
    if len(node.inputs) != 2 or (picked := node.inputs[0]) is None or not has_one_reader(picked):
        return None
    extractor = picked.producer()
    if extractor is None or (extractor.domain, extractor.op_type) != ("ai.onnx.ml", "ArrayFeatureExtractor"):
        return None
    (table, places), shape = extractor.inputs, small_constant(node.inputs[1])
    strings = None if table is None else table.const_value
    is_list = strings is not None and strings.dtype == ir.DataType.STRING and len(strings.shape) == 1
    if not (is_list and producer(places, "ArgMax") and shape is not None and shape.tolist() == [-1]):
        return None
    flat = with_inputs(node, [places, node.inputs[1]]).outputs[0]
    return ir.node("Gather", [table, flat]) if rewriter.may_merge(extractor, node) else None


@rule("Identity")
def name_labels(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Identity(Gather(strings, x)) -> Gather(strings, x). Converters give the labels their name in this way."""
    gather = producer(node.inputs[0], "Gather")
    if gather is None or gather.graph is not node.graph or not has_one_reader(gather.outputs[0]):
        return None
    table = gather.inputs[0]
    is_of_strings = table is not None and table.dtype == ir.DataType.STRING
    return with_inputs(gather, gather.inputs) if is_of_strings and rewriter.may_merge(gather, node) else None
