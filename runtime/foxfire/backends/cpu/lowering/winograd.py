"""Decides where Winograd's method pays, and lays out its step."""

import math

import numpy as np
import onnx_ir as ir

from foxfire.backends.cpu.codegen import winograd
from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD, tile_routines
from foxfire.backends.cpu.codegen.winograd import Filtering, Scheme
from foxfire.backends.cpu.lowering import products
from foxfire.backends.cpu.lowering.emitter import Scratch, chunk_count
from foxfire.backends.cpu.lowering.site import CpuSite
from foxfire.backends.cpu.lowering.weights import Matrices, as_panels
from foxfire.backends.cpu.lowering.windows import window_axes, window_rows
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.backends.cpu.machine.memory import ALIGNMENT
from foxfire.compiler.ir.constants import constant_view, reader
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.windows import by_group
from foxfire.dtypes import Array
from foxfire.graph.symbolic import ceil_div, maximum, minimum, product
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import Window
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait

# With fewer channels the transforms cost what the products save.
_LEAST_CHANNELS, _LEAST_FILTERS = 16, 8
# On a smaller map, large tiles are mostly waste and each weight is used too seldom to be worth its size.
_SMALL_MAP = 64
_CHANNELS_OF_SMALL_MAPS = 512
# A chunk's transformed patches and products stay in the second cache.
_CHUNK_BYTES = 384 << 10
# Weights that are all whole multiples of this share of the largest are taken for integers, scaled.
_FINEST_SHARE = 2.0**-15
# But not multiples of less than this, as the small weights of a model trained in float16 are.
_FINEST_STEP = 2.0**-20
# Of each filter, this many weights are looked at first.
_SAMPLE = 64


def _is_compared(result: ir.Value, shapes: Shapes) -> bool:
    """Whether it reaches a comparison before another product. Equal windows must then give equal sums."""
    values, seen = [result], set[ir.Node]()
    while values:
        for node in values.pop().consumers():
            if node not in seen and not operator_of(node).has(Trait.PRODUCT, Trait.MEASUREMENT):
                seen.add(node)
                values += node.outputs
    return any(shapes[node.outputs[0]].dtype == ir.DataType.BOOL for node in seen)


def choose(site: CpuSite, found: Window) -> Scheme | None:
    """The choice never depends on the batch, so neither does a row's result."""
    groups, pixels = site.attribute("group", 1), product(site.out_shape[2:])
    channels, filters = site.shape()[1] // groups, site.out_shape[1] // groups
    assert isinstance(channels, int) and isinstance(filters, int)
    if set(found.strides + found.dilations) != {1}:
        return None
    if channels < _LEAST_CHANNELS or filters < _LEAST_FILTERS:
        return None
    if _is_compared(site.node.outputs[0], site.shapes):
        return None
    if found.kernel in ((3,), (5,)):
        return (Filtering(4, 3) if found.kernel == (3,) else Filtering(2, 5),)
    if found.kernel == (5, 5):
        return (Filtering(2, 5),) * 2
    is_small = pixels <= _SMALL_MAP if isinstance(pixels, int) else channels * groups >= _CHANNELS_OF_SMALL_MAPS
    return (Filtering(2 if is_small else 4, 3),) * 2 if found.kernel == (3, 3) else None


def beats_rounding(scheme: Scheme) -> bool:
    """Whether it is faster than a direct convolution in 16-bit integers: only if it saves three products in four."""
    return scheme == (Filtering(4, 3),) * 2


def _are_dyadic(filters: Array) -> Array:
    """For each filter, whether its weights are integers, or small ones times one power of two."""
    _, exponents = np.frexp(np.abs(filters).max(1, keepdims=True))
    steps = filters / np.clip(np.ldexp(_FINEST_SHARE, exponents), _FINEST_STEP, 1)
    return (steps == np.rint(steps)).all(1)


def has_exact_sums(weights: Array) -> bool:
    """Whether some filter looks made rather than learnt, so that a model may count on its sums to the last bit.

    Its weights are dyadic, which sum exactly over masks and counts; or often zero, and so leave inputs out; or of few
    magnitudes, which cancel over an even input. Winograd's transforms would round all of these.
    """
    filters = weights.reshape(len(weights), -1).astype(np.float32, copy=False)
    if not np.isfinite(filters).all():
        return True
    largest = np.abs(filters).max(1)
    # Training leaves some filters dead, and a few of their weights underflow.
    filters = filters[largest > np.finfo(np.float32).tiny * 2**24]
    magnitudes = np.sort(np.abs(filters[:, :_SAMPLE]), 1)
    is_repetitive = (magnitudes[:, 1:] != magnitudes[:, :-1]).sum(1) < _SAMPLE // 8
    is_sparse = np.count_nonzero(filters, 1) <= 0.9 * filters.shape[1]
    maybe_dyadic = filters[_are_dyadic(filters[:, :_SAMPLE])]
    return bool(is_repetitive.any() or is_sparse.any() or _are_dyadic(maybe_dyadic).any())


def _filters(weights: View, groups: int, scheme: Scheme, width: int, panel_width: int) -> View:
    read, (filters, channels, *_) = reader(weights), weights.shape
    points = math.prod(axis.size for axis in scheme)

    def make() -> Array:
        transformed = winograd.transform_filters(scheme, read().astype(np.float32, copy=False))
        by_group = transformed.reshape(*transformed.shape[:2], groups, -1).transpose(2, 0, 1, 3)
        return as_panels(as_panels(by_group, width).swapaxes(1, 2), panel_width)

    return constant_view("float32", (groups, ceil_div(filters // groups, width), points, channels, width), make)


def emit_winograd(
    site: CpuSite, found: Window, scheme: Scheme, weights: View, matrices: Matrices, term: Term, out: View
) -> None:
    emitter, groups, outputs = site.emitter, site.attribute("group", 1), tuple(axis.outputs for axis in scheme)
    image, target = by_group(emitter.along(site.view(), 1, "float32"), groups), emitter.target
    channels, filters = image.shape[-1], out.shape[1] // groups
    assert isinstance(filters, int)
    # Few filters make one narrow panel.
    panel_width = min(target.panel_width, math.ceil(filters / target.lanes) * target.lanes)
    width = min(COLUMN_BLOCK, math.ceil(filters / panel_width) * panel_width)
    across = [ceil_div(dim, each) for dim, each in zip(out.shape[2:], outputs, strict=True)]
    patch = found._replace(kernel=tuple(axis.size for axis in scheme), strides=outputs)
    patches = window_rows(image, window_axes(image, patch, across))
    points, tiles = patches.taps, out.shape[0] * product(across)
    product_bytes = winograd.tile_stride(points, width)

    most = minimum(
        maximum(_CHUNK_BYTES // (points * channels * WORD + product_bytes), 3 * TILE_ROWS), products.MAX_BLOCK_ROWS
    )
    down = products.block_count(tiles, most)
    # Chunks of the same tiles each transform them, so columns are divided no further than the threads need.
    shares = (
        1
        if emitter.threads == 1
        else minimum(products.block_count(2 * emitter.threads, groups * down), emitter.threads)
    )
    tiling = Tiling(tiles, filters, products.even_blocks(tiles, down, 1), products.even_blocks(filters, shares, width))
    scratch, count = Scratch(), tiling.block_rows
    sizes = (
        patches.table_bytes(count),
        count * 8,
        product(found.kernel) * math.prod(outputs) * 8,
        points * (count * channels * WORD + ALIGNMENT),
        count * product_bytes,
        math.prod(outputs) * width * WORD,
    )
    offsets = tuple(map(scratch.take, sizes))
    direct = products.packed_factor(emitter, scratch, matrices, 1, channels)
    evaluate, interpolate = winograd.transform_routines(scheme, width, channels % target.lanes == 0)
    emitter.step(
        winograd.winograd,
        out,
        groups * chunk_count(tiling),
        scratch.size,
        patches=patches,
        outputs=Fixed(outputs),
        images=out.shape[0],
        image_dims=out.shape[2:],
        channels=channels,
        filters=_filters(weights, groups, scheme, width, panel_width).address,
        direct=direct,
        width=width,
        routines=(evaluate, interpolate, *tile_routines(target, 1, filters, panel_width * WORD)),
        tiling=tiling,
        finish=site.sweep(term, out, lambda view: by_group(view, groups)),
        offsets=offsets,
    )
