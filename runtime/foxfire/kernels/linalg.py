"""Matrix products, Einsum and determinants."""

import math
import string

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.common import broadcast_shape, in_float32, invalid_value, mismatch
from foxfire.kernels.registry import kernel
from foxfire.kernels.sums import accumulator
from foxfire.limits import LIMITS, check_tensor_size

_SMALL_PRODUCT = 100**3  # OpenBLAS packs nothing for a product of up to this many terms.
# BLAS adds in float32, so a product of more terms than this is summed in float64.
_DEEP_PRODUCT = 1 << 14
_DEEP_SLAB = 1 << 11


@kernel("MatMul")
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


def _deep_product(a: Array, b: Array) -> Array:
    b = b[:, None] if b.ndim == 1 else b
    slabs = (slice(start, start + _DEEP_SLAB) for start in range(0, a.shape[-1], _DEEP_SLAB))
    products = (np.matmul(_for_blas(a[..., slab]), _for_blas(b[..., slab, :])) for slab in slabs)
    total = next(products).astype(np.float64)
    for product in products:
        total += product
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


@kernel("Gemm", since=7)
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


@kernel("GroupedMatMul", since=29)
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


@kernel("Einsum", since=12)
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


@kernel("Det", since=11)
@in_float32
def det(x: Array) -> Array:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise mismatch(f"expected square matrices, got shape {list(x.shape)}")
    return np.linalg.det(x)
