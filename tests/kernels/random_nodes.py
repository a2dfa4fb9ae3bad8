"""Random nodes for the property tests. A generator takes a random.Random and returns a Node."""

import math
from typing import NamedTuple

import numpy as np


class Node(NamedTuple):
    op_type: str
    inputs: list
    attributes: dict
    opset: int
    outputs: int = 1


def tensor(rng, shape, dtype=np.float32):
    numbers = np.random.default_rng(rng.getrandbits(32))
    kind = np.dtype(dtype).kind
    if kind == "f":
        return np.asarray(numbers.standard_normal(shape), dtype)
    return np.asarray(numbers.integers(-9 if kind == "i" else 0, 2 if kind == "b" else 10, shape), dtype)


def integers(rng, count, low, high):
    return [rng.randint(low, high) for _ in range(count)]


def int64(values):
    return np.array(values, np.int64)


def any_shape(rng, least_rank=1, least_size=1):
    shape = [max(least_size, rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 7])) for _ in range(rng.randint(least_rank, 4))]
    if shape and rng.random() < 0.3:  # Longer than a vector register, and not a multiple of one.
        shape[rng.randrange(len(shape))] = rng.choice([17, 35])
    return shape


def any_type(rng):
    return rng.choice([np.float32, np.float32, np.float32, np.float64, np.int32, np.int64])


def some_axes(rng, rank, least=1):
    """Distinct axes in any order, some of them counted from the end."""
    return [axis - rank * rng.randint(0, 1) for axis in rng.sample(range(rank), rng.randint(min(least, rank), rank))]


def _window(rng, rank, dilated=True):
    """Attributes of a sliding window, and spatial dimensions that it fits."""
    kernel = integers(rng, rank, 1, 4) if rng.random() < 0.7 else [rng.choice([1, 3])] * rank
    attributes = {"kernel_shape": kernel}
    if rng.random() < 0.6:
        attributes["strides"] = integers(rng, rank, 1, 3)
    if rng.random() < 0.3:
        attributes["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attributes["pads"] = [rng.randrange(size) for size in kernel * 2]
        if dilated and rng.random() < 0.4:  # ONNX Runtime does not combine dilations with auto_pad.
            attributes["dilations"] = integers(rng, rank, 1, 3)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, attributes.get("dilations", [1] * rank), strict=True)]
    return attributes, [span + rng.randint(0, 18 // rank) for span in spans]


def _groups(rng):
    """The number of groups, and the input and output channels of each."""
    if rng.random() < 0.25:
        return rng.choice([2, 5, 19]), 1, rng.choice([1, 1, 2])
    return rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 17]), rng.choice([1, 2, 5, 33])


def conv(rng):
    attributes, sizes = _window(rng, rng.choice([1, 2, 2, 3]))
    group, depth, width = _groups(rng)
    inputs = [[rng.randint(1, 3), group * depth, *sizes], [group * width, depth, *attributes["kernel_shape"]]]
    inputs += [[group * width]] * rng.randint(0, 1)
    return Node("Conv", [tensor(rng, shape) for shape in inputs], attributes | {"group": group}, rng.choice([10, 22]))


def conv_transpose(rng):
    rank = rng.choice([1, 2, 2, 3])
    attributes, _ = _window(rng, rank)
    group, depth, width = _groups(rng)
    kernel, strides, sizes = (
        attributes["kernel_shape"],
        attributes.get("strides", [1] * rank),
        integers(rng, rank, 4, 6),
    )
    if attributes.get("auto_pad", "").startswith("SAME"):
        # With gaps between the windows, ONNX Runtime's output is shorter than the standard's size * stride.
        attributes["strides"] = list(map(min, strides, kernel))
    elif rng.random() < 0.4:
        attributes["output_padding"] = [rng.randrange(stride) for stride in strides]
    elif "pads" in attributes and rng.random() < 0.4:
        del attributes["pads"]
        attributes["output_shape"] = [
            (size - 1) * stride + rng.randint(1, width)
            for size, stride, width in zip(sizes, strides, kernel, strict=True)
        ]
    inputs = [[rng.randint(1, 2), group * depth, *sizes], [group * depth, width, *kernel]]
    inputs += [[group * width]] * rng.randint(0, 1)
    return Node("ConvTranspose", [tensor(rng, shape) for shape in inputs], attributes | {"group": group}, 22)


def pool(rng):
    op_type, rank = rng.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"]), rng.choice([1, 2, 2, 3])
    attributes, sizes = _window(rng, rank)
    x = tensor(rng, [rng.randint(1, 2), rng.choice([1, 3, 18]), *sizes])
    if rng.random() < 0.1:
        return Node(f"Global{op_type}", [x], {}, 19)
    if "auto_pad" not in attributes:
        attributes["ceil_mode"] = rng.randint(0, 1)
    elif "strides" in attributes:  # ONNX Runtime crops where the padding would be negative.
        attributes["strides"] = list(map(min, attributes["strides"], attributes["kernel_shape"]))
    option = {"MaxPool": "storage_order", "AveragePool": "count_include_pad", "LpPool": "p"}[op_type]
    attributes[option] = rng.randint(1, 3) if option == "p" else rng.randint(0, 1)
    return Node(op_type, [x], attributes, 19, 2 if op_type == "MaxPool" and rng.random() < 0.3 else 1)


def resize(rng):
    x = tensor(rng, [rng.randint(1, 2), rng.randint(1, 3), *integers(rng, 2, 2, 9)])
    scales = np.array([1, 1, *rng.choices([0.5, 0.6, 0.75, 1, 1.5, 2, 2.3, 3], k=2)], np.float32)
    if rng.random() < 0.15:
        old = {"mode": rng.choice(["nearest", "linear"])}
        return Node("Resize", [x, scales], old, 10) if scales.min() < 1 else Node("Upsample", [x, scales], old, 9)
    mode = rng.choice(["nearest", "linear", "cubic"])
    transformations = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
    transformation = rng.choice([*transformations, "tf_crop_and_resize"])
    attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
    roi, sizes = None, integers(rng, 2, 1, 14)
    if mode == "nearest":
        attributes["nearest_mode"] = rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
    elif mode == "cubic":
        attributes |= {"cubic_coeff_a": rng.choice([-0.5, -0.75]), "exclude_outside": rng.randint(0, 1)}
    if transformation == "tf_crop_and_resize":
        roi = np.array([0, 0, *rng.choices([-0.13, 0.21], k=2), 1, 1, *rng.choices([0.83, 1.17], k=2)], np.float32)
        attributes["extrapolation_value"] = 7.0
        # ONNX Runtime does not crop an axis that keeps its size.
        scales[2:][scales[2:] == 1] = 2
        sizes = [size + (size == old) for size, old in zip(sizes, x.shape[2:], strict=True)]
    elif mode != "nearest" and transformation.endswith("half_pixel"):
        attributes["antialias"] = rng.randint(0, 1)
    if rng.random() < 0.5:
        return Node("Resize", [x, roi, scales], attributes, 19)
    if roi is None and rng.random() < 0.5:
        attributes |= {"axes": [2, 3], "keep_aspect_ratio_policy": rng.choice(["stretch", "not_larger", "not_smaller"])}
        return Node("Resize", [x, None, None, int64(sizes)], attributes, 19)
    return Node("Resize", [x, roi, None, int64([*x.shape[:2], *sizes])], attributes, 19)


def pad(rng):
    x, mode = (
        tensor(rng, any_shape(rng), any_type(rng)),
        rng.choice(["constant", "constant", "reflect", "edge", "wrap"]),
    )
    axes = some_axes(rng, x.ndim) if rng.random() < 0.5 else None
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)]
    crops = [rng.choice([0, 0, (size - 1) // 2]) for size in sizes * 2]
    kept = [size - crops[i] - crops[i + len(sizes)] for i, size in enumerate(sizes)] * 2
    pads = [
        -crop or rng.randint(0, min(size - 1, 4) if mode == "reflect" else 4)
        for crop, size in zip(crops, kept, strict=True)
    ]
    if axes is None and mode != "wrap" and x.dtype == np.float32 and rng.random() < 0.5:
        return Node("Pad", [x], {"mode": mode, "pads": pads, "value": 1.5}, 10)
    value = tensor(rng, (), x.dtype) if rng.random() < 0.5 else None
    return Node("Pad", [x, int64(pads), value, axes and int64(axes)], {"mode": mode}, 19)


def slice_of(rng):
    x = tensor(rng, any_shape(rng, least_size=0), any_type(rng))
    axes = some_axes(rng, x.ndim)
    starts, ends = ([rng.randint(-x.shape[axis] - 2, x.shape[axis] + 2) for axis in axes] for _ in range(2))
    if rng.random() < 0.15:
        return Node("Slice", [x], {"starts": starts, "ends": ends, "axes": [axis % x.ndim for axis in axes]}, 9)
    steps = rng.choices([1, 1, 1, 2, 3, -1, -1, -2, 100], k=len(axes))
    ends = [
        end if rng.random() < 0.5 else 2**63 - 1 if step > 0 else -(2**63)
        for end, step in zip(ends, steps, strict=True)
    ]
    return Node("Slice", [x, *map(int64, (starts, ends, axes, steps))], {}, 13)


def _indices(rng, shape, size):
    return int64(integers(rng, math.prod(shape), -size, size - 1)).reshape(shape)


def gather(rng):
    x, op_type = tensor(rng, any_shape(rng), any_type(rng)), rng.choice(["Gather", "GatherElements", "GatherND"])
    axis, index_type = rng.randrange(-x.ndim, x.ndim), rng.choice([np.int32, np.int64])
    shape = integers(rng, rng.randint(0, 2), 1, 4)
    if op_type == "GatherND":
        batch = rng.randrange(x.ndim)
        columns = [
            _indices(rng, [*x.shape[:batch], *shape], size) for size in x.shape[batch : rng.randint(batch + 1, 4)]
        ]
        return Node(op_type, [x, np.stack(columns, -1)], {"batch_dims": batch}, 13)
    if op_type == "GatherElements":
        shape = [rng.randint(1, size) for size in x.shape]
        shape[axis] = rng.randint(0, 6)
    return Node(op_type, [x, _indices(rng, shape, x.shape[axis]).astype(index_type)], {"axis": axis}, 13)


def scatter(rng):
    x, reduction = tensor(rng, any_shape(rng), any_type(rng)), rng.choice(["none", "add", "mul", "max", "min"])
    # Without a reduction, the order in which repeated indices are written is not defined.
    pick = rng.sample if reduction == "none" else lambda options, count: rng.choices(options, k=count)
    if rng.random() < 0.5:
        dims = x.shape[: rng.randint(1, x.ndim)]
        flat = pick(range(math.prod(dims)), rng.randint(1, min(6, math.prod(dims))))
        indices = np.stack(np.unravel_index(flat, dims), -1) - rng.randint(0, 1) * int64(dims)
        updates = tensor(rng, (len(flat), *x.shape[len(dims) :]), x.dtype)
        return Node("ScatterND", [x, indices, updates], {"reduction": reduction}, 18)
    axis, shape = rng.randrange(-x.ndim, x.ndim), [rng.randint(1, size) for size in x.shape]
    count, size = shape.pop(axis), x.shape[axis]
    rows = int64([pick(range(size), count) for _ in range(math.prod(shape))]) - rng.randint(0, 1) * size
    indices = np.moveaxis(rows.reshape(*shape, count), -1, axis).copy()
    inputs = [x, indices, tensor(rng, indices.shape, x.dtype)]
    return Node("ScatterElements", inputs, {"axis": axis, "reduction": reduction}, 18)


def reduction(rng):
    name = rng.choice(["Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp", "Arg"])
    exact = name in ("Sum", "Mean", "Max", "Min", "L1", "SumSquare")
    x = tensor(rng, any_shape(rng), any_type(rng) if exact else np.float32)
    attributes = {"keepdims": rng.randint(0, 1)}
    if name == "Arg":
        attributes |= {"axis": rng.randrange(-x.ndim, x.ndim), "select_last_index": rng.randint(0, 1)}
        return Node(rng.choice(["ArgMax", "ArgMin"]), [np.round(x)], attributes, 13)
    x, axes = np.abs(x) if name == "LogSum" else x, some_axes(rng, x.ndim, least=0)
    if rng.random() < 0.4:
        return Node(f"Reduce{name}", [x], attributes | ({"axes": axes} if axes else {}), 11)
    return Node(f"Reduce{name}", [x, int64(axes)], attributes | {"noop_with_empty_axes": rng.randint(0, 1)}, 18)


def broadcast(rng):
    arithmetic = ["Add", "Sub", "Mul", "Div", "Mod", "Pow", "Max", "Min", "Sum"]
    op_type = rng.choice([*arithmetic, "Equal", "Less", "GreaterOrEqual", "Where", "And", "Xor", "Expand"])
    whole = any_shape(rng, least_rank=0, least_size=0)
    dtype = bool if op_type in ("And", "Xor") else np.float32 if op_type in ("Pow", "Sum") else any_type(rng)

    def operand(dtype):
        return tensor(rng, [rng.choice([1, size, size]) for size in whole[rng.randint(0, len(whole)) :]], dtype)

    inputs = [operand(dtype) for _ in range(rng.randint(1, 3) if op_type in ("Max", "Min", "Sum") else 2)]
    attributes = {"fmod": int(inputs[0].dtype.kind == "f" or rng.random() < 0.5)} if op_type == "Mod" else {}
    if op_type in ("Div", "Mod"):
        inputs[1][inputs[1] == 0] = 3
    elif op_type == "Pow":
        np.abs(inputs[0], out=inputs[0])
    elif op_type == "Where":
        inputs.insert(0, operand(bool))
    elif op_type == "Expand":
        inputs[1] = int64(inputs[1].shape)
    return Node(op_type, inputs, attributes, 19)


def matmul(rng):
    rows, depth, columns = rng.choice([1, 2, 7, 16, 33]), rng.choice([1, 5, 96, 320]), rng.choice([1, 3, 49, 700])
    if rng.random() < 0.4:
        attributes = {
            "transA": rng.randint(0, 1),
            "transB": rng.randint(0, 1),
            "alpha": 0.5,
            "beta": rng.choice([1.0, 2.0]),
        }
        shapes = [[rows, depth][:: 1 - 2 * attributes["transA"]], [depth, columns][:: 1 - 2 * attributes["transB"]]]
        shapes += rng.choice([[], [[]], [[columns]], [[rows, 1]], [[rows, columns]]])
        return Node("Gemm", [tensor(rng, shape) for shape in shapes], attributes, 13)
    left = [*rng.choice([[], [rows], [rows], [2, rows], [3, 1, rows]]), depth]
    right = rng.choice([[depth], [depth, columns], [depth, columns], [2, depth, columns]])
    return Node("MatMul", [tensor(rng, left), tensor(rng, right)], {}, 13)


def sorting(rng):
    x = tensor(rng, any_shape(rng), rng.choice([np.int64, np.int64, np.float32]))
    axis = rng.randrange(-x.ndim, x.ndim)
    if rng.random() < 0.6:
        k = rng.randint(1, rng.choice([min(3, x.shape[axis]), x.shape[axis]]))
        return Node("TopK", [x, int64([k])], {"axis": axis, "largest": rng.randint(0, 1)}, 11, 2)
    attributes = {"sorted": rng.randint(0, 1)} | ({"axis": axis} if rng.random() < 0.6 else {})
    return Node("Unique", [(x > 2).astype(x.dtype) if "axis" in attributes else x], attributes, 11, 4)


FAMILIES = [conv, conv_transpose, pool, resize, pad, slice_of, gather, scatter, reduction, broadcast, matmul, sorting]
