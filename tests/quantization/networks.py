"""The inference networks of Glow's backend tests, channels first."""

import itertools

import numpy as np
from onnx import helper

from tests.support.graphs import make_model


class Network:
    """Builds copies of a network in one graph. Each copy has inputs and weights of its own, with the same values."""

    def __init__(self, build, copies=1):
        self.nodes, self.weights, self.feed, self._numbers = [], {}, {}, itertools.count()
        outputs = []
        for _ in range(copies):
            self._random = np.random.default_rng(0)
            outputs.append(build(self))
        self.model = make_model(self.nodes, self.feed, outputs, self.weights)

    def _store(self, table, array):
        name = f"v{next(self._numbers)}"
        table[name] = array
        return name

    def input(self, *shape, values=None):
        values = self._random.uniform(-1, 1, shape) if values is None else values
        return self._store(self.feed, values if values.dtype == np.int8 else values.astype(np.float32))

    def weight(self, shape, fill):
        """`fill` is a number, an array, or None for random weights."""
        spread = np.prod(shape[1:]) ** -0.5
        values = self._random.uniform(-spread, spread, shape) if fill is None else np.broadcast_to(fill, shape)
        return self._store(self.weights, values.astype(np.float32))

    def op(self, op_type, *inputs, domain="", **attributes):
        names = [each if isinstance(each, str) else self._store(self.weights, np.asarray(each)) for each in inputs]
        output = f"v{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, names, [output], domain=domain, **attributes))
        return output

    def conv(self, x, shape, stride=1, pad=0, fill=None, bias=0.1, **attributes):
        attributes = {"strides": [stride] * 2, "pads": [pad] * 4} | attributes
        return self.op("Conv", x, self.weight(shape, fill), self.weight(shape[:1], bias), **attributes)

    def dense(self, x, size, width, fill):
        return self.op("Gemm", self.op("Flatten", x), self.weight((size, width), fill), self.weight((width,), 0.1))

    def pool(self, op_type, x, kernel, stride, pad):
        return self.op(op_type, x, kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[pad] * 4)

    def as_image(self, x, *shape):
        return self.op("Transpose", self.op("Reshape", x, shape), perm=[0, 3, 1, 2])


def _ramp(n, *shape):
    return n.input(values=(np.arange(np.prod(shape)).reshape(shape).transpose(0, 3, 1, 2) + 1) / 10)


def _index_conv(shape, **attributes):
    return lambda n: n.conv(_ramp(n, 1, 2, 1, 32), shape, fill=np.indices(shape).sum(0) / 100, bias=0, **attributes)


def _diagonal_conv(n):
    filters, channels, rows, columns = np.indices((192, 32, 3, 3))
    fill = (channels == columns) * (filters + rows + columns + 31) / 200
    return n.conv(_ramp(n, 3, 3, 3, 32), fill.shape, 1, 1, fill, 0)


def _mixed(n):
    x = n.dense(n.op("Transpose", n.input(2, 3, 16, 16), perm=[0, 2, 3, 1]), 768, 16, 0.4)
    return n.op("Softmax", n.dense(n.op("Add", n.op("Tanh", x), n.op("Sigmoid", x)), 16, 16, 3.5))


def _complex(n):
    a = n.op("Sigmoid", n.conv(n.input(8, 11, 7, 14), (6, 11, 4, 4), 1, 2, 0.5, 0.7))
    b = n.as_image(n.dense(n.input(8, 4, 7, 9), 252, 2352, 0.6), 8, 14, 28, 6)
    b = n.pool("MaxPool", n.op("Relu", b), 2, 2, 1)
    c = n.as_image(n.dense(n.input(8, 7, 14, 11), 1078, 720, 1.1), 8, 8, 15, 6)
    x = n.op("Sigmoid", n.op("Mul", n.op("Tanh", n.op("Add", a, b)), c))
    x = n.op("Transpose", n.conv(x, (7, 6, 3, 3), 2, 1, 0.3, 1.3), perm=[0, 2, 3, 1])
    x = n.op("Relu", n.op("Sub", n.as_image(x, 8, 8, 7, 4), n.input(8, 4, 8, 7)))
    return n.op("Sigmoid", n.pool("AveragePool", x, 3, 2, 1))


def _tiny_resnet(n):
    a = n.conv(n.input(1, 64, 7, 7), (256, 64, 1, 1))
    x = n.op("Relu", n.conv(n.op("Relu", n.conv(a, (64, 256, 1, 1))), (64, 64, 3, 3), 1, 1))
    return n.op("Relu", n.op("Add", n.conv(x, (256, 64, 1, 1)), a))


def _tanh_concat(n):
    first, second, third = (n.op("Tanh", n.input(rows, 5)) for rows in (10, 20, 30))
    return n.op("Concat", second, third, n.op("Concat", first, second, axis=0), second, axis=0)


def _extract(n):
    x = n.input(5, 100, 100)
    planes = [n.op("Slice", x, [plane, 5], [plane + 1, 100], [0, 1]) for plane in range(4)]
    pairs = [n.op("Concat", planes[a], planes[b], axis=1) for a, b in ((0, 1), (2, 3), (0, 2), (1, 3))]
    return n.op("Slice", n.op("Sum", *pairs), [55, 50], [150, 100], [1, 2])


def _lookup_table(n):
    codes = np.arange(-128, 128).astype(np.int8)
    return n.op("IntLookupTable", n.input(values=codes), codes[::-1] // 3, domain="ai.foxfire")


def _max_splat(n):
    x = n.input(values=np.arange(-120, 130, 10).astype(np.int8).reshape(5, 5))
    x = n.op("RescaleQuantized", x, domain="ai.foxfire", input_scale=0.001, input_offset=-10, scale=0.002, offset=10)
    return n.op("Max", n.op("Max", x, np.int8(0)), np.int8(5))


_UNEVEN = [0, 1, 2, 3]
NETWORKS = {
    "convolution": lambda n: n.conv(n.input(20, 6, 41, 32), (10, 6, 5, 5), 3, 4),
    "small convolution": lambda n: n.conv(n.input(1, 32, 3, 3), (64, 32, 1, 1), fill=0.3, bias=0.4),
    "groups": _index_conv((128, 16, 1, 1), group=2),
    "uneven padding": _index_conv((128, 32, 1, 1), pads=_UNEVEN),
    "uneven kernel": _index_conv((128, 32, 2, 1), pads=_UNEVEN),
    "uneven stride": _index_conv((128, 32, 2, 1), pads=_UNEVEN, strides=[2, 1]),
    "diagonal filters": _diagonal_conv,
    "convolution and pool": lambda n: n.pool(
        "MaxPool", n.conv(n.input(2, 32, 16, 16), (8, 32, 5, 5), 2, 1, 0.1, 0.2), 2, 2, 0
    ),
    "fully connected": lambda n: n.op(
        "Relu", n.dense(n.op("Relu", n.dense(n.input(2, 3, 16, 16), 768, 16, 0.8)), 16, 8, 1.5)
    ),
    "mixed": _mixed,
    "complex": _complex,
    "tiny resnet": _tiny_resnet,
    "tanh and concat": _tanh_concat,
    "extract": _extract,
    "local response": lambda n: n.op("LRN", n.input(8, 30, 15, 13), size=11, alpha=3.0, beta=0.5, bias=1.5),
    "lookup table": _lookup_table,
    "max splat": _max_splat,
}
