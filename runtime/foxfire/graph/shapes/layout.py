"""Rules for operators that make, measure or rearrange whole tensors."""

import itertools
import math

import numpy as np
import onnx_ir as ir

from foxfire.graph.shapes.facts import Shape, constant_info
from foxfire.graph.shapes.site import Site, UnknownError, is_part_of, is_small, replaced, rule, static
from foxfire.graph.symbolic import Dim, Expr, ceil_div, exact_div, if_zero, lower_bound, maximum, operands_of, product


@rule("Shape")
def shape_of(site: Site) -> None:
    if site.info(0).shape is None:
        return site.output([None])
    dims = site.shape(0)[site.attribute("start", 0) : site.attribute("end")]
    site.output([len(dims)], dims)


@rule("Size")
def size_of(site: Site) -> None:
    shape = site.info(0).shape
    site.output((), None if shape is None else site.representable([product(shape)], ir.DataType.INT64))


@rule("Constant")
def constant(site: Site) -> None:
    dtype, shape, contents = constant_info(site.attribute("value"))
    site.output(shape, contents, dtype)


def _length(site: Site, index: int) -> int:
    (length,) = static(site.shape(index))
    return length


@rule("Reshape")
def reshape(site: Site) -> None:
    if site.is_dynamic(1) or site.info(0).shape is None:
        return site.output_of_rank(_length(site, 1))
    shape, given = site.shape(0), site.listed("shape", 1)
    if given is None:
        raise UnknownError
    target = [_reshape_entry(site, entry, axis, shape) for axis, entry in enumerate(given)]
    message = f"cannot reshape [{','.join(['{}'] * len(shape))}] to [{','.join(['{}'] * len(given))}]"
    if target.count(-1) > 1:
        site.refuse(message, *shape, *given)
    if -1 in target:
        others = [dim for dim in target if dim != -1]
        if product(others) == product(shape) == 0:
            raise UnknownError
        site.assume_nonnegative(product(others) - 1, message, *shape, *given, mild=True)
        total, divisor = _cancelled(site, shape, others, message, given)
        site.require_zero(total % divisor, message, *shape, *given)
        target[target.index(-1)] = total // divisor
    elif 0 in given and lower_bound(product(shape)) < 1:  # For an empty tensor, the zero may not be a copy.
        _assume_if_possible(site, product(shape) - product(target), message, *shape, *given, mild=True)
    else:
        site.require_zero(product(shape) - product(target), message, *shape, *given)
    site.output(target, site.info(0).contents if product(shape) == product(target) else None)


def _assume_if_possible(site: Site, dim: Dim, message: str, *dims: Dim, mild: bool = False) -> None:
    """An assumption that can never hold would only give the later nodes wrong shapes."""
    if isinstance(dim, int) and dim:
        raise UnknownError
    site.assume_zero(dim, message, *dims, mild=mild)


def _reshape_entry(site: Site, entry: Dim, axis: int, shape: Shape) -> Dim:
    copies = not site.attribute("allowzero")
    if not isinstance(entry, Expr):
        copies_too_far = entry == 0 and copies and axis >= len(shape)
        if copies_too_far and lower_bound(product(shape)) < 1:
            raise UnknownError
        if entry < -1 or copies_too_far:
            site.refuse(f"entry {axis} of the new shape cannot be {entry}")
        return shape[axis] if entry == 0 and copies else entry
    if entry not in shape:
        site.assume_nonnegative(entry, "a computed entry of the new shape is {}", entry)
    if copies and lower_bound(entry) < 1 and shape[axis : axis + 1] != (entry,):
        copied = shape[axis] if axis < len(shape) else 1
        message = f"entry {axis} of the new shape is computed as 0, which does not stand for an empty dimension"
        is_own = exact_div(product(shape), entry) is not None or any(_is_made_from(dim, entry) for dim in shape)
        site.assume_zero(if_zero(entry, copied, 0), message, mild=is_own)
    return entry


def _cancelled(site: Site, shape: Shape, others: list[Dim], message: str, given: Shape) -> tuple[Dim, Dim]:
    """The fraction that Reshape's -1 stands for, in its lowest terms."""
    dims, divisors = list(shape), list[Dim]()
    for dim in others:
        (dims.remove if dim in dims and dim != 0 else divisors.append)(dim)
    # Inputs have their own symbols, so a batch size read from one meets its broadcast with another's.
    for dim, divisor in itertools.product(list(dims), list(divisors)):
        related = isinstance(dim, Expr) and (_is_made_from(dim, divisor) or _is_made_from(divisor, dim))
        if related and dim in dims and divisor in divisors:
            filler = given.index(-1) if _is_made_from(dim, divisor) else None
            site.assume_zero(dim - divisor, message, *shape, *given, filler=filler)
            site.note_equal(dim, divisor)
            dims.remove(dim)
            divisors.remove(divisor)
    total, rest = product(dims), list[Dim]()
    for divisor in divisors:
        quotient = exact_div(total, divisor)
        if quotient is None:
            rest.append(divisor)
        else:
            total = quotient
    return total, product(rest)


def _is_made_from(whole: Dim, dim: Dim) -> bool:
    """Whether `whole` is a broadcast of `dim`, which may have been clamped to the length of a table on the way."""
    members = operands_of(whole, "broadcast")
    return is_part_of(dim, whole) or (len(members) > 1 and any(dim in operands_of(each, "min") for each in members))


@rule("Flatten")
def flatten(site: Site) -> None:
    if site.info(0).shape is None:
        return site.output_of_rank(2)
    shape, axis = site.shape(0), site.attribute("axis", 1)
    if axis != len(shape):
        (axis,) = site.axes([axis], len(shape))
    site.parameters["axes"] = (axis,)
    site.output([product(shape[:axis]), product(shape[axis:])], site.info(0).contents)


@rule("Squeeze")
def squeeze(site: Site) -> None:
    shape = site.shape(0)
    if site.is_dynamic(1):
        return site.output_of_rank(len(shape) - _length(site, 1)) if _length(site, 1) else None
    given = site.listed("axes", 1)
    if given == ():  # Runtimes disagree on whether this is none or all.
        raise UnknownError
    if given is None:  # Which dimensions are 1 decides the rank.
        given = tuple(axis for axis, dim in enumerate(shape) if lower_bound(dim) < 2 and static([dim]) == (1,))
    axes = site.parameters["axes"] = tuple(sorted(site.axes(given, len(shape))))
    for axis in axes:
        site.require_zero(shape[axis] - 1, f"cannot squeeze axis {axis} of size {{}}", shape[axis])
    kept = [dim for axis, dim in enumerate(shape) if axis not in axes]
    site.output(kept, site.info(0).contents if product(kept) == product(shape) else None)


@rule("Unsqueeze")
def unsqueeze(site: Site) -> None:
    shape = list(site.shape(0))
    if site.is_dynamic(1):
        return site.output_of_rank(len(shape) + math.prod(static(site.shape(1))))
    given = site.listed("axes", 1) or ()
    axes = site.parameters["axes"] = tuple(sorted(site.axes(given, len(shape) + len(given))))
    for axis in axes:
        shape.insert(axis, 1)
    site.output(shape, site.info(0).contents)


@rule("Transpose")
def transpose(site: Site) -> None:
    shape = site.shape(0)
    order = site.parameters["axes"] = site.axes(site.attribute("perm", range(len(shape))[::-1]), len(shape))
    if len(order) != len(shape):
        site.refuse(f"perm has {len(order)} entries for rank {len(shape)}")
    array = site.array(0)
    site.output([shape[axis] for axis in order], None if array is None else array.transpose(order))


@rule("Expand")
def expand(site: Site) -> None:
    if site.is_dynamic(1):
        return site.output_of_rank(max(len(site.shape(0)), _length(site, 1)))
    known = len(site.guards)
    shape = site.broadcast(site.shape(0), tuple(map(site.size, site.contents(1))))
    array = site.array(0) if is_small(shape) and len(site.guards) == known else None
    site.output(shape, None if array is None else np.broadcast_to(array, static(shape)))


@rule("ConstantOfShape")
def constant_of_shape(site: Site) -> None:
    value = site.attribute("value")
    dtype, _, contents = constant_info(ir.tensor(np.zeros(1, np.float32)) if value is None else value)
    if site.is_dynamic(0):
        return site.output([None] * min(_length(site, 0), 65), dtype=dtype)
    shape = tuple(map(site.size, site.contents(0)))
    site.output(shape, contents[:1] * math.prod(static(shape)) if contents and is_small(shape) else None, dtype)


@rule("Tile")
def tile(site: Site) -> None:
    shape = site.shape(0)
    if site.opset < 6 or site.is_dynamic(1):
        return site.output_of_rank(len(shape))
    repeats = site.contents(1)
    if len(repeats) != len(shape):
        site.refuse(f"there are {len(repeats)} repeats for rank {len(shape)}")
    tiled = [dim * site.size(count) for dim, count in zip(shape, repeats, strict=True)]
    array = site.array(0) if is_small(tiled) and is_small(repeats) else None
    site.output(tiled, None if array is None else np.tile(array, static(repeats)))


@rule("Range")
def range_of(site: Site) -> None:
    start, limit, delta = (site.scalar(index) for index in range(3))
    if start is None or limit is None or not isinstance(delta, int) or delta == 0:
        return site.output([None])
    length = maximum(0, ceil_div(limit - start, delta))
    site.output([length], (start + delta * index for index in range(length)) if isinstance(length, int) else None)


@rule("Concat")
def concat(site: Site) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    axis = site.axis(len(shapes[0]), 1)
    rest = shapes[0][:axis] + shapes[0][axis + 1 :]
    length = sum(shape[axis] for shape in shapes)
    all_have_elements = all(lower_bound(product(shape)) > 0 for shape in shapes)  # An empty input need not fit.
    for shape in shapes[1:]:
        if len(shape) != len(shapes[0]):
            site.refuse(f"the inputs' ranks differ: {len(shapes[0])} and {len(shape)}")
        own, what = shape[:axis] + shape[axis + 1 :], "the inputs' other dimensions"
        if all_have_elements:
            rest = site.equal_shapes(rest, own, what)
            continue
        for a, b in zip(rest, own, strict=True):
            # The length is named too, since it leaves out an input that does not fit.
            _assume_if_possible(site, a - b, what + " differ: {} and {}, in joining {}", a, b, length)
        rest = tuple(a if a == b else site.note_equal(a, b) for a, b in zip(rest, own, strict=True))
    joined = (*rest[:axis], length, *rest[axis:])
    if site.guards or site.is_dynamic(*range(len(shapes))) or not is_small(joined):
        return site.output(joined)
    site.output(joined, np.concatenate([site.array(index) for index in range(len(shapes))], axis))


@rule("Split")
def split(site: Site) -> None:
    shape, count = site.shape(0), len(site.node.outputs)
    axis = site.axis(len(shape), 0)
    if site.is_dynamic(1):
        for _ in range(count):
            site.output(replaced(shape, axis, None))
        return
    sizes, total = site.listed("split", 1), shape[axis]
    if not sizes and "num_outputs" in site.node.attributes:
        site.equal(site.attribute("num_outputs"), count, "num_outputs and the number of outputs")
        chunk = ceil_div(total, count)
        sizes = (chunk,) * (count - 1) + (total - chunk * (count - 1),)
        site.assume_nonnegative(sizes[-1], f"cannot split {{}} into {count} parts", total)
        if isinstance(sizes[-1], int) and sizes[-1] < 0:
            raise UnknownError
    elif not sizes:
        sizes = (site.divide(total, count, "the axis to split"),) * count
    else:
        site.equal(sum(map(site.size, sizes)), total, "the sum of the parts and the axis")
    if len(sizes) != count:
        site.refuse(f"there are {len(sizes)} parts for {count} outputs")
    site.parameters["sizes"] = sizes
    array = None if site.guards or any(isinstance(size, Expr) for size in sizes) else site.array(0)
    parts = None if array is None else np.split(array, np.cumsum(static(sizes))[:-1], axis)
    for index, size in enumerate(sizes):
        site.output(replaced(shape, axis, size), None if parts is None else parts[index])


@rule("DepthToSpace")
def depth_to_space(site: Site) -> None:
    (batch, channels, height, width), block = site.shape(0, 4), site.attribute("blocksize")
    site.output([batch, site.divide(channels, block * abs(block), "the channels"), height * block, width * block])


@rule("SpaceToDepth")
def space_to_depth(site: Site) -> None:
    (batch, channels, *image), block = site.shape(0, 4), site.attribute("blocksize")
    site.output([batch, channels * block * block, *(site.divide(dim, block, "the image's size") for dim in image)])


@rule("Trilu")
def trilu(site: Site) -> None:
    site.output(site.shape(0, min_rank=2))


@rule("ReverseSequence")
def reverse_sequence(site: Site) -> None:
    site.expect(1, site.shape(0, min_rank=2)[site.attribute("batch_axis", 1)])
    site.output(site.shape(0))


@rule("SequenceLength OptionalHasElement")
def scalar(site: Site) -> None:
    site.output(())
