"""Derivatives of convolution, pooling and normalisation."""

from collections.abc import Sequence

import onnx_ir as ir

from foxfire.passes.gradients.movement import add_at
from foxfire.passes.gradients.step import Step, attribute, definition, derivative, dimension, op, shaped_like


class _Window:
    """A sliding window over `rank` axes. Sizes are tensors, since they may be known only in the run."""

    def __init__(self, step: Step, rank: int, kernel: ir.Value | Sequence[int]) -> None:
        self.axes = list(range(2, 2 + rank))
        self.strides = list(attribute(step.node, "strides") or [1] * rank)
        self.dilations = list(attribute(step.node, "dilations") or [1] * rank)
        self._sizes = op.Shape(step.x, start=2)
        last_start = op.Mul(op.Sub(op.Shape(step.y, start=2), 1), self.strides)
        reach = op.Add(last_start, op.Add(op.Mul(op.Sub(kernel, 1), self.dilations), 1))
        excess = op.Max(op.Sub(reach, self._sizes), 0)
        self._before: ir.Value | Sequence[int]
        match attribute(step.node, "auto_pad") or "NOTSET":
            case "SAME_UPPER":
                self._before = op.Div(excess, 2)
            case "SAME_LOWER":
                self._before = op.Div(op.Add(excess, 1), 2)
            case mode:
                self._before = ((mode == "NOTSET" and attribute(step.node, "pads")) or [0] * rank)[:rank]
        self._end = op.Add(self._sizes, self._before)
        self._after, self._unreached = op.Max(op.Sub(reach, self._end), 0), op.Max(op.Sub(self._end, reach), 0)

    def pad(self, x: ir.Value) -> ir.Value:
        """`x` with as much padding as the windows meet."""
        return op.Pad(x, op.Concat([0, 0], self._before, [0, 0], self._after, axis=0))

    def spread(self, dy: ir.Value, filters: ir.Value, group: int = 1) -> ir.Value:
        """Send each gradient back through the filters to the elements under its window."""
        reached = op.ConvTranspose(dy, filters, strides=self.strides, dilations=self.dilations, group=group)
        padded = op.Pad(reached, op.Concat([0] * (len(self.axes) + 4), self._unreached, axis=0))
        return op.Slice(padded, self._before, self._end, self.axes)


@derivative("Conv")
def _convolution(step: Step) -> list[ir.Value]:
    x, filters, dy, group = step.x, step.inputs[1], step.dy, attribute(step.node, "group", 1)
    kernel = op.Shape(filters, start=2)
    window = _Window(step, step.rank(filters) - 2, kernel)
    swap = [1, 0, *window.axes]
    # The filters' gradient is a convolution of x by dy, in which the batch and the channels change places.
    padded = window.pad(x)
    sizes, batch, channels = op.Shape(padded, start=2), dimension(x, 0), dimension(filters, 1)
    grouped = op.Reshape(padded, op.Concat(batch, [group], channels, sizes, axis=0), allowzero=1)
    swapped = op.Transpose(grouped, perm=[2, 1, 0, *(axis + 1 for axis in window.axes)])
    images = op.Reshape(swapped, op.Concat(channels, op.Mul(batch, group), sizes, axis=0), allowzero=1)
    taps = op.Conv(images, op.Transpose(dy, perm=swap), strides=window.dilations, dilations=window.strides, group=group)
    return [
        window.spread(dy, filters, group),
        op.Transpose(op.Slice(taps, [0] * len(window.axes), kernel, window.axes), perm=swap),
        op.ReduceSum(dy, [0, *window.axes], keepdims=0),
    ]


@derivative("MaxPool")
def _max_pool(step: Step) -> list[ir.Value]:
    attributes = {**step.node.attributes, "storage_order": 0}
    return [add_at(step.x, op.node("MaxPool", step.x, outputs=2, **attributes).outputs[1], step.dy)]


@derivative("AveragePool")
def _average_pool(step: Step) -> list[ir.Value]:
    kernel, one = list(attribute(step.node, "kernel_shape")), op.CastLike(1.0, step.x)
    window = _Window(step, len(kernel), kernel)
    box, ones = op.Expand(one, [1, 1, *kernel]), op.Expand(one, op.Concat([1, 1], op.Shape(step.x, start=2), axis=0))
    # Pooling ones gives each window's number of elements over its divisor, whatever the attributes make that.
    counts = op.Conv(window.pad(ones), box, strides=window.strides, dilations=window.dilations)
    shares = op.Mul(step.dy, op.Div(step.again(ones).outputs[0], op.Max(counts, 1.0)))
    planes = op.Reshape(shares, op.Concat([-1, 1], op.Shape(step.y, start=2), axis=0))
    return [shaped_like(window.spread(planes, box), step.x)]


@derivative("AdaptiveAvgPool", domain="ai.foxfire")
def _adaptive_pool(step: Step) -> list[ir.Value]:
    def shares(axis: int) -> ir.Value:
        """How much of each input row, or column, goes into each of the output's."""
        size, count = (op.Gather(op.Shape(each), axis) for each in (step.x, step.y))
        cells, windows = op.Range(0, size, 1), op.Unsqueeze(op.Range(0, count, 1), [1])
        first = op.Div(op.Mul(windows, size), count)
        last = op.Div(op.Sub(op.Mul(op.Add(windows, 1), size), 1), count)
        inside = op.CastLike(op.And(op.LessOrEqual(first, cells), op.LessOrEqual(cells, last)), step.x)
        return op.Div(inside, op.ReduceSum(inside, [1]))

    rows = op.Einsum(step.dy, shares(1), equation="nabc,ah->nhbc")
    return [op.Einsum(rows, shares(2), equation="nhbc,bw->nhwc")]


@definition("LRN")
def _local_response(node: ir.Node, opset: int) -> ir.Value:
    (x,), size = node.inputs, attribute(node, "size")
    squares = op.Unsqueeze(op.Reshape(op.Mul(x, x), [0, 0, -1]), [1])
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = op.AveragePool(squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = op.Add(op.Mul(mean, attribute(node, "alpha", 1e-4)), attribute(node, "bias", 1.0))
    return op.Mul(x, op.Reshape(op.Pow(base, -attribute(node, "beta", 0.75)), op.Shape(x), allowzero=1))


@definition("BatchNormalization")
def _batch_norm(node: ir.Node, opset: int) -> ir.Value:
    x = op.Reshape(node.inputs[0], [0, 0, -1])
    scale, bias, mean, variance = (op.Reshape(op.CastLike(each, x), [0, -1]) for each in node.inputs[1:])
    if attribute(node, "training_mode") or len(node.outputs) > 1:
        centred = op.Sub(x, op.ReduceMean(x, [0, 2]))
        variance = op.ReduceMean(op.Mul(centred, centred), [0, 2])
    else:
        centred = op.Sub(x, mean)
    factor = op.Div(scale, op.Sqrt(op.Add(variance, attribute(node, "epsilon", 1e-5))))
    return op.Reshape(op.Add(op.Mul(centred, factor), bias), op.Shape(node.inputs[0]), allowzero=1)


@definition("LayerNormalization")
def _layer_norm(node: ir.Node, opset: int) -> ir.Value:
    x, scale, bias = (*node.inputs, None)[:3]
    rows = op.Flatten(x, axis=attribute(node, "axis", -1))
    centred = op.Sub(rows, op.ReduceMean(rows, [1]))
    deviation = op.Sqrt(op.Add(op.ReduceMean(op.Mul(centred, centred), [1]), attribute(node, "epsilon", 1e-5)))
    scaled = op.Mul(op.Reshape(op.Div(centred, deviation), op.Shape(x), allowzero=1), scale)
    return scaled if bias is None else op.Add(scaled, bias)
