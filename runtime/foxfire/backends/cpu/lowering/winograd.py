"""Decides where Winograd's method pays, and lays out its step."""

import math

from foxfire.backends.cpu.codegen import winograd
from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD, tile_routines
from foxfire.backends.cpu.codegen.winograd import Filtering, Scheme
from foxfire.backends.cpu.lowering import products
from foxfire.backends.cpu.lowering.constants import constant_view, reader
from foxfire.backends.cpu.lowering.emitter import Scratch, chunk_count
from foxfire.backends.cpu.lowering.site import Site
from foxfire.backends.cpu.lowering.terms import Term
from foxfire.backends.cpu.lowering.views import View
from foxfire.backends.cpu.lowering.weights import as_panels
from foxfire.backends.cpu.lowering.windows import channels_last, window_axes, window_rows
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.backends.cpu.machine.memory import ALIGNMENT
from foxfire.dtypes import Array
from foxfire.graph.shapes import Window
from foxfire.graph.symbolic import ceil_div, maximum, minimum, product

# With fewer channels the transforms cost what the products save.
_LEAST_CHANNELS = 32
# On a smaller map, large tiles are mostly waste and each weight is used too seldom to be worth its size.
_SMALL_MAP = 64
_CHANNELS_OF_SMALL_MAPS = 512
# A chunk's transformed patches and products stay in the second cache.
_CHUNK_BYTES = 384 << 10


def choose(site: Site, found: Window) -> Scheme | None:
    """The choice never depends on the batch, so neither does a row's result."""
    channels, filters, pixels = site.shape()[1], site.out_shape[1], product(site.out_shape[2:])
    assert isinstance(channels, int) and isinstance(filters, int)
    if set(found.strides + found.dilations) != {1} or site.dtype() != "float32":
        return None
    if min(channels, filters) < _LEAST_CHANNELS or channels % site.emitter.target.lanes:
        return None
    if found.kernel in ((3,), (5,)):
        return (Filtering(4, 3) if found.kernel == (3,) else Filtering(2, 5),)
    is_small = pixels <= _SMALL_MAP if isinstance(pixels, int) else channels >= _CHANNELS_OF_SMALL_MAPS
    return (Filtering(2 if is_small else 4, 3),) * 2 if found.kernel == (3, 3) else None


def _filters(weights: View, scheme: Scheme, width: int, panel_width: int) -> View:
    read, (filters, channels, *_) = reader(weights), weights.shape
    points = math.prod(axis.size for axis in scheme)

    def make() -> Array:
        blocks = as_panels(winograd.transform_filters(scheme, read()), width).swapaxes(0, 1)
        return as_panels(blocks, panel_width)

    return constant_view("float32", (ceil_div(filters, width), points, channels, width), make)


def emit_winograd(site: Site, found: Window, scheme: Scheme, term: Term, out: View) -> None:
    emitter, image = site.emitter, site.emitter.along(channels_last(site.view()), -1, "float32")
    channels, filters, outputs = image.shape[-1], out.shape[1], tuple(axis.outputs for axis in scheme)
    width = min(COLUMN_BLOCK, ceil_div(filters, emitter.target.panel_width) * emitter.target.panel_width)  # type: ignore[type-var]
    assert isinstance(width, int)
    across = [ceil_div(dim, each) for dim, each in zip(out.shape[2:], outputs, strict=True)]
    patch = found._replace(kernel=tuple(axis.size for axis in scheme), strides=outputs)
    patches = window_rows(image, window_axes(image, patch, across))
    points, tiles = patches.taps, image.shape[0] * product(across)
    product_bytes = winograd.tile_stride(points, width)

    most = minimum(
        maximum(_CHUNK_BYTES // (points * channels * WORD + product_bytes), 3 * TILE_ROWS), products.MAX_BLOCK_ROWS
    )
    down = products.block_count(tiles, most)
    # Chunks of the same tiles each transform them, so columns are divided no further than the threads need.
    shares = 1 if emitter.threads == 1 else minimum(products.block_count(2 * emitter.threads, down), emitter.threads)
    tiling = Tiling(tiles, filters, products.even_blocks(tiles, down, 1), products.even_blocks(filters, shares, width))
    scratch, count = Scratch(), tiling.block_rows
    sizes = (
        patches.table_bytes(count),
        points * (count * channels * WORD + ALIGNMENT),
        count * product_bytes,
        math.prod(outputs) * width * WORD,
    )
    offsets = tuple(map(scratch.take, sizes))
    evaluate, interpolate = winograd.transform_routines(scheme, width)
    emitter.step(
        winograd.winograd,
        out,
        chunk_count(tiling),
        scratch.size,
        patches=patches,
        outputs=Fixed(outputs),
        image_dims=out.shape[2:],
        channels=channels,
        filters=_filters(site.view(1), scheme, width, emitter.target.panel_width).address,
        width=Fixed(width),
        routines=(evaluate, interpolate, *tile_routines(emitter.target, 1, filters)),
        tiling=tiling,
        finish=site.sweep(term, out, channels_last),
        offsets=offsets,
    )
