"""Recognises GroupNormalization as PyTorch spells it, whose Reshapes would copy an image that has its channels last."""

import onnx_ir as ir

from foxfire.graph.building import Builder
from foxfire.graph.function import small_constant
from foxfire.passes.driver import Replacement, Rewriter, has_one_reader, producer, rule

# A scale and a bias are made for each.
_MAX_CHANNELS = 1 << 16


@rule("Reshape")
def recompose_group_normalization(node: ir.Node, rewriter: Rewriter) -> Replacement:
    """Reshape(InstanceNormalization(Reshape(x, [batch, groups, ...])), the shape of x) -> GroupNormalization(x)."""
    norm = producer(node.inputs[0], "InstanceNormalization")
    grouping = producer(norm.inputs[0], "Reshape") if norm else None
    if norm is None or grouping is None or not has_one_reader(norm.outputs[0]) or (x := grouping.inputs[0]) is None:
        return None
    shape, grouped = (rewriter.shapes[each].shape or () for each in (x, grouping.outputs[0]))
    if min(len(shape), len(grouped)) < 3 or shape[0] != grouped[0] or rewriter.shapes[node.outputs[0]].shape != shape:
        return None
    channels, groups, scale, bias = shape[1], grouped[1], *map(small_constant, norm.inputs[1:])
    if not isinstance(channels, int) or not isinstance(groups, int) or not groups or channels % groups:
        return None
    if scale is None or bias is None or {scale.shape, bias.shape} != {(groups,)} or channels > _MAX_CHANNELS:
        return None
    by_channel = (each.repeat(channels // groups) for each in (scale, bias))
    epsilon = norm.attributes.get_float("epsilon", 1e-5)
    return Builder(21).GroupNormalization(x, *by_channel, num_groups=groups, epsilon=epsilon)
