"""Matrix products, Einsum and determinants."""

import math
import string
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim, product
from foxfire.limits import LIMITS, check_tensor_size
from foxfire.operators.kit.arrays import broadcast_shape, in_float32, invalid_value, mismatch
from foxfire.operators.kit.axes import OPAQUE, AxesSite, Flow, Labels, aligned
from foxfire.operators.kit.costs import matrix_product_cost
from foxfire.operators.kit.facts import Shape
from foxfire.operators.kit.gradients import GradientSite, attribute, op, shaped_like, sum_to_shape
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.kit.sums import accumulator
from foxfire.operators.record import operator
from foxfire.operators.traits import QUANTIZED_RESULT, Role, Trait

_SMALL_PRODUCT = 100**3  # OpenBLAS packs nothing for a product of up to this many terms.
# BLAS adds in float32, so a product of more terms than this is summed in float64.
_DEEP_PRODUCT = 1 << 14
_DEEP_SLAB = 1 << 11


@in_float32
def matmul(a: Array, b: Array) -> Array:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise mismatch(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    columns = b.shape[-1:] if b.ndim > 1 else ()
    shape = (a.shape[:-1] if b.ndim < 3 else broadcast_shape(a.shape[:-2], b.shape[:-2]) + a.shape[-2:-1]) + columns
    check_tensor_size(shape, a.itemsize)
    if a.ndim > 2 and b.ndim == 2:  # One large product is quicker than a stack of small ones.
        a = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    if a.dtype == np.float32 and a.shape[-1] > _DEEP_PRODUCT:
        return _deep_product(a, b).reshape(shape)
    if a.ndim == b.ndim == 2 and (depth := _slab_depth(a, b)):
        slabs = a.reshape(len(a), -1, depth).swapaxes(0, 1) @ b.reshape(-1, depth, b.shape[1])
        return np.add.reduce(slabs).reshape(shape)
    return np.matmul(_for_blas(a), _for_blas(b)).reshape(shape)


def matmul_axes(site: AxesSite) -> Flow:
    right_at = site.position(Role.WEIGHTS)
    left_rank, right_rank = site.ranks[0], site.ranks[right_at]
    batch = range(max(left_rank, right_rank, 2) - 2)
    rows, columns = ["rows"] * (left_rank > 1), ["columns"] * (right_rank > 1)
    left = [*aligned(batch, max(left_rank - 2, 0)), *rows]
    if Role.DATA_ZERO not in site.roles:
        return Flow([left, [*aligned(batch, max(right_rank - 2, 0)), None, *columns]], [[*batch, *rows, *columns]])
    row_parameters = site.given(Role.DATA_SCALE, Role.DATA_ZERO, *QUANTIZED_RESULT)
    if right_rank > 2 or any(dim != 1 for index in row_parameters for dim in site.dims[index]):
        return OPAQUE
    inputs: list[Labels] = [left]
    if Role.BIAS in site.roles:  # The right scale and the bias then broadcast over the result.
        result, over_result = [*batch, *rows, *[None] * len(columns)], site.given(Role.WEIGHT_SCALE, Role.BIAS)
        inputs += [
            aligned(result, rank) if index in over_result else () for index, rank in enumerate(site.ranks) if index
        ]
    return Flow(inputs, [[*batch, *rows]])


def product_shape(site: ShapeSite, a: Shape, b: Shape) -> Shape:
    if not a or not b:
        site.refuse("a scalar has no matrix product")
    site.equal(a[-1], b[-2] if len(b) > 1 else b[0], "the inner dimensions")
    return site.broadcast(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


def matmul_shape(site: ShapeSite) -> None:
    a, b = site.shape(0), site.shape(site.position(Role.WEIGHTS))
    site.output(product_shape(site, a, b))
    for index in site.given(Role.DATA_SCALE, Role.DATA_ZERO):  # One for all, or one for each row.
        shape = site.shape(index)
        if product(shape) != 1:
            site.broadcast_to((*shape, 1) if len(shape) == 1 else shape, (*a[:-1], 1))
    for index in site.given(*QUANTIZED_RESULT):
        site.broadcast_to((product(site.shape(index)),), a[-2:-1] or (1,))
    for index in site.given(Role.WEIGHT_SCALE, Role.WEIGHT_ZERO):  # One for all, or one for each column.
        if product(site.shape(index)) != 1:
            site.broadcast_to(site.shape(index), (*b[:-2], 1, b[-1]))


def _matrix_channel_axis(node: ir.Node, index: int, rank: int) -> int | None:
    if rank != 2:
        return None
    return 1 - node.attributes.get_int("transB", 0) if index else node.attributes.get_int("transA", 0)


def swap_last_axes(x: ir.Value, rank: int) -> ir.Value:
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def _matrix_product_gradient(site: GradientSite) -> list[ir.Value]:
    (a, b), dy = site.inputs, site.dy
    a_rank, b_rank = site.rank(a), site.rank(b)
    if min(a_rank, b_rank) >= 2:
        da, db = op.MatMul(dy, swap_last_axes(b, b_rank)), op.MatMul(swap_last_axes(a, a_rank), dy)
        if b_rank == 2 < a_rank:  # One product, rather than one for each matrix of the batch and then a sum.
            return [da, op.Gemm(op.Flatten(a, axis=-1), op.Flatten(dy, axis=-1), transA=1)]
        return [site.unbroadcast(da, a, own_axes=2), site.unbroadcast(db, b, own_axes=2)]
    # A vector counts as a column on the right, and as a row on the left.
    right, dy = (op.Unsqueeze(b, [-1]), op.Unsqueeze(dy, [-1])) if b_rank == 1 else (b, dy)
    left, dy = (op.Unsqueeze(a, [-2]), op.Unsqueeze(dy, [-2])) if a_rank == 1 else (a, dy)
    da, db = op.MatMul(dy, swap_last_axes(right, max(2, b_rank))), op.MatMul(swap_last_axes(left, max(2, a_rank)), dy)
    return [shaped_like(sum_to_shape(da, left), a), shaped_like(sum_to_shape(db, right), b)]


operator(
    "MatMul",
    kernels={1: matmul},
    inputs=(Role.DATA, Role.WEIGHTS),
    traits=Trait.PRODUCT | Trait.QUANTIZABLE,
    shape=matmul_shape,
    batch_axes=matmul_axes,
    channel_axis=_matrix_channel_axis,
    cost=matrix_product_cost,
    gradient=_matrix_product_gradient,
)


def _deep_product(a: Array, b: Array) -> Array:
    b = b[:, None] if b.ndim == 1 else b
    slabs = (slice(start, start + _DEEP_SLAB) for start in range(0, a.shape[-1], _DEEP_SLAB))
    products = (np.matmul(_for_blas(a[..., slab]), _for_blas(b[..., slab, :])) for slab in slabs)
    total = next(products).astype(np.float64)
    for part in products:
        total += part
    return total.astype(np.float32)


def _slab_depth(a: Array, b: Array) -> int:
    """For a few rows, BLAS spends longer repacking `b` than multiplying, but it uses a small slab of `b` as it is.

    The result is how many rows of `b` make a slab, or 0 if it is better left whole.
    """
    if 1 < len(a) <= 32 and len(a) * b.size > _SMALL_PRODUCT and b.dtype == np.float32 and b.flags.c_contiguous:
        for depth in (64, 32):
            if 2 * len(a) <= depth and len(a) * depth * b.shape[1] <= _SMALL_PRODUCT and not len(b) % depth:
                return depth
    return 0


def _for_blas(x: Array) -> Array:
    """NumPy leaves BLAS for a slow loop unless rows or columns are contiguous and in order."""
    strides = x.strides[-2:]
    return x if min(strides) == x.itemsize else np.ascontiguousarray(x)


@in_float32
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    if b.ndim != 2:
        raise mismatch(f"B must have rank 2, got shape {list(b.shape)}")
    y = matmul(a.swapaxes(-1, -2) if transA and a.ndim > 1 else a, b.T if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        if broadcast_shape(y.shape, c.shape) != y.shape:
            raise mismatch(f"C of shape {list(c.shape)} does not broadcast to {list(y.shape)}")
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype, copy=False)


def _early_gemm(a: Array, b: Array, c: Array, *, broadcast: int = 0, **attributes: Any) -> Array:
    return gemm(a, b, c, **attributes)


def gemm_axes(site: AxesSite) -> Flow:
    if site.rank != 2:
        return OPAQUE
    left, right = [0, None][:: -1 if site.flag("transA") else 1], [None, 1][:: -1 if site.flag("transB") else 1]
    return Flow([left, right, *(aligned([0, 1], rank) for rank in site.ranks[2:])], [[0, 1]])


def transposed(shape: Shape, swap: int | None) -> Shape:
    return shape[:-2] + shape[-2:][::-1] if swap else shape


def gemm_shape(site: ShapeSite) -> None:
    a, b = site.shape(0, 2 if site.opset < 29 else None), site.shape(1, 2)
    shape = product_shape(site, transposed(a, site.attribute("transA")), transposed(b, site.attribute("transB")))
    if site.has(2):
        site.broadcast_to(site.shape(2), shape)
    site.output(shape, dtype=site.info(0).dtype)


def _general_product_gradient(site: GradientSite) -> list[ir.Value | None]:
    (a, b, c), dy, node = (*site.inputs, None)[:3], site.dy, site.node
    flip_a, flip_b = (int(bool(attribute(node, name))) for name in ("transA", "transB"))
    assert a is not None and b is not None
    alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))

    def product(left: ir.Value, flip_left: int, right: ir.Value, flip_right: int) -> ir.Value:
        return op.Gemm(left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    return [
        product(b, flip_b, dy, 1) if flip_a else product(dy, 0, b, 1 - flip_b),
        product(dy, 1, a, flip_a) if flip_b else product(a, 1 - flip_a, dy, 0),
        c and site.unbroadcast(op.Mul(dy, beta), c),
    ]


operator(
    "Gemm",
    kernels={1: _early_gemm, 7: gemm},
    inputs=(Role.DATA, Role.WEIGHTS, Role.BIAS),
    traits=Trait.PRODUCT | Trait.QUANTIZABLE,
    shape=gemm_shape,
    batch_axes=gemm_axes,
    channel_axis=_matrix_channel_axis,
    cost=matrix_product_cost,
    gradient=_general_product_gradient,
)


@in_float32
def grouped_matmul(x: Array, weights: Array, groups: Array, bias: Array | None = None, *, transB: int = 0) -> Array:
    """One product for each group in use, over the rows that chose it."""
    if x.ndim != 2 or weights.ndim != 3 or groups.ndim != 2 or len(groups) != len(x):
        raise mismatch("expected an input [M,K], weights of rank 3 and group indices [M,S]")
    weights = weights.swapaxes(1, 2) if transB else weights
    count, depth, width = weights.shape
    if depth != x.shape[1] or (bias is not None and bias.shape != (count, width)):
        raise mismatch(f"expected an input of {depth} columns and a bias of shape [{count}, {width}]")
    if groups.size and not 0 <= groups.min() <= groups.max() < count:
        raise invalid_value(f"group indices must be from 0 to {count - 1}, got {groups.min()} to {groups.max()}")
    check_tensor_size((*groups.shape, max(width, depth)), x.itemsize)
    y, order = np.empty((groups.size, width), x.dtype), np.argsort(groups, None, kind="stable")
    used, starts = np.unique(groups.ravel()[order], return_index=True)
    for group, chosen in zip(used, np.split(order, starts)[1:], strict=True):
        y[chosen] = matmul(x[chosen // groups.shape[1]], weights[group]) + (0 if bias is None else bias[group])
    return y.reshape(*groups.shape, width)


def _grouped_matmul_shape(site: ShapeSite) -> None:
    (rows, depth), weights = site.shape(0, 2), transposed(site.shape(1, 3), site.attribute("transB"))
    site.equal(depth, weights[1], "the inner dimensions")
    site.expect(2, rows, None)
    site.expect(3, weights[0], weights[2])
    site.output([*site.shape(2), weights[2]])


operator(
    "GroupedMatMul",
    kernels={29: grouped_matmul},
    inputs=(Role.DATA, Role.WEIGHTS, Role.INDICES, Role.BIAS),
    traits=Trait.PRODUCT,
    shape=_grouped_matmul_shape,
    cost=matrix_product_cost,
)


@in_float32
def einsum(*inputs: Array, equation: str) -> Array:
    equation = equation.replace(" ", "")
    dtype, (dims, terms) = inputs[0].dtype, _einsum_sizes(equation, inputs)
    check_tensor_size(dims, dtype.itemsize)
    if len(inputs) == 1:
        return np.einsum(equation, *inputs, dtype=accumulator(dtype, terms)).astype(dtype, copy=False)
    if dtype == np.float32 and terms > _DEEP_SLAB:
        inputs = tuple(x.astype(np.float64) for x in inputs)
    # Pairwise products go through BLAS. The number bounds the elements of an intermediate result.
    strategy = ("greedy", LIMITS.max_tensor_bytes // inputs[0].itemsize)
    return np.einsum(equation, *inputs, optimize=strategy).astype(dtype, copy=False)


def einsum_terms(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """The label of every axis of the inputs and the output. An ellipsis becomes numbers, counted from its end."""
    left, arrow, right = equation.replace(" ", "").replace("...", "*").partition("->")
    terms = left.split(",")
    if not (left + right).replace(",", "").replace("*", "").isalpha() and (left + right).strip(",*"):
        raise ValueError(f"{equation!r} is not an equation")
    spans = [rank - len(term) + 1 if "*" in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        right = "*" + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))

    def labels(term: str, span: int) -> list[str]:
        before, star, after = term.partition("*")
        return [*before, *(str(index) for index in reversed(range(span)) if star), *after]

    inputs, output = list(map(labels, terms, spans)), labels(right, max(spans))
    if list(map(len, inputs)) != ranks or len(set(output)) < len(output) or any("*" in each for each in inputs):
        raise ValueError(f"{equation!r} does not fit inputs of ranks {ranks}")
    return inputs, output


def _einsum_axes(site: AxesSite) -> Flow:
    terms, output = einsum_terms(site.node.attributes["equation"].as_string(), site.ranks)
    kept = {label for label in output if all(term.count(label) < 2 for term in terms)}
    *inputs, result = ([label if label in kept else None for label in term] for term in (*terms, output))
    return Flow(inputs, [result])


def _einsum_shape(site: ShapeSite) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    terms, output = einsum_terms(site.attribute("equation"), list(map(len, shapes)))
    sizes: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        own: dict[str, Dim] = {}
        for label, dim in zip(term, shape, strict=True):
            own[label] = site.equal(own.get(label, dim), dim, "the dimensions of a diagonal")
        for label, dim in own.items():
            (sizes[label],) = site.broadcast((sizes.get(label, 1),), (dim,))
    site.output([sizes[label] for label in output])


operator("Einsum", kernels={12: einsum}, shape=_einsum_shape, batch_axes=_einsum_axes)


def _einsum_sizes(equation: str, inputs: tuple[Array, ...]) -> tuple[list[int], int]:
    """The dimensions of the result, in no particular order, and how many terms each of its elements sums."""
    left, arrow, right = equation.partition("->")
    terms = left.split(",")
    if len(terms) != len(inputs) or set(left.replace(",", "") + right) - set(string.ascii_letters + "."):
        raise FoxfireError(Status.INVALID_MODEL, f"{equation!r} is not an equation for {len(inputs)} inputs")
    sizes: dict[str, tuple[int, ...]] = {}
    for term, x in zip(terms, inputs, strict=True):
        head, ellipsis, tail = term.partition("...")
        spare = x.ndim - len(head) - len(tail)
        if spare < 0 or (spare and not ellipsis):
            raise mismatch(f"term {term!r} does not fit shape {list(x.shape)}")
        sizes["."] = broadcast_shape(sizes.get(".", ()), x.shape[len(head) : len(head) + spare])
        for label, dim in zip(head + tail, x.shape[: len(head)] + x.shape[len(head) + spare :], strict=True):
            sizes[label] = broadcast_shape(sizes.get(label, ()), (dim,))
    kept = set(right) if arrow else {label for label in sizes if label == "." or left.count(label) == 1}
    summed = [dim for label in sizes.keys() - kept for dim in sizes[label]]
    return [dim for label in kept for dim in sizes.get(label, ())], math.prod(summed)


@in_float32
def det(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise mismatch(f"expected square matrices, got shape {list(x.shape)}")
    return np.linalg.det(x)


def _determinant_shape(site: ShapeSite) -> None:
    *batch, rows, columns = site.shape(0, min_rank=2)
    site.equal(rows, columns, "the rows and columns")
    site.output(batch)


operator("Det", kernels={11: det}, shape=_determinant_shape)
