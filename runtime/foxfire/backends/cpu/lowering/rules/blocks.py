"""MatMulNBits. codegen/blocks.py describes the method and the layouts."""

import functools

import numpy as np
import onnx_ir as ir

from foxfire.backends.cpu.codegen import blocks as kernels
from foxfire.backends.cpu.codegen.blocks import LONGEST_GROUP, BlockPanels, Groups, RowFormat, WeightFormat
from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.codegen.product import COLUMN_BLOCK
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD
from foxfire.backends.cpu.lowering.emitter import CpuEmitter, Scratch, chunk_count
from foxfire.backends.cpu.lowering.operands import behind_cast
from foxfire.backends.cpu.lowering.products import cut, matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.buffers import Origin
from foxfire.compiler.ir.constants import constant_view, reader, rearranged
from foxfire.compiler.ir.terms import source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import SINGLE, Anchor, Finish, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.operators.microsoft.blocks import asks_for_8_bit_input, unpacked

# Rows that meet each panel. Their sums stay in the first cache.
_MOST_ROWS = 10 * TILE_ROWS
_ROWS_GROUPED_AT_ONCE = 16


def _grouped(emitter: CpuEmitter, x: View, groups: Groups, form: RowFormat) -> View:
    """Products that read the same input share this step."""

    def make() -> View:
        count = product(x.shape[:-1])
        out = View.fresh("uint8", (groups.blocks * groups.per_block, count, form.entry_bytes))
        rows, tiling = matrix_rows(emitter.along(x, -1, "float32"), 0), Tiling(count, 1, _ROWS_GROUPED_AT_ONCE, 1)
        parameters = {"rows": rows, "tiling": tiling, "groups": groups, "form": Fixed(form), "out": out.address}
        with emitter.shared():
            emitter.step(kernels.group_rows, out, chunk_count(tiling), form.group * WORD, **parameters)
        return out

    return emitter.once((x, groups, form), make)


def _interleaved(parts: list[Array], width: int) -> Array:
    """From arrays that are [column, block, item], bytes that are [panel, block], then each part's [item, width]."""
    columns, blocks, _ = parts[0].shape
    panels, sizes = -(-columns // width), [width * part.shape[2] * part.itemsize for part in parts]
    packed = np.empty((panels, blocks, sum(sizes)), np.uint8)
    for part, place in zip(parts, np.split(packed, np.cumsum(sizes[:-1]), -1), strict=True):
        whole = np.pad(part, [(0, -columns % width), (0, 0), (0, 0)]) if columns % width else part
        by_panel = whole.reshape(panels, width, blocks, -1).transpose(0, 2, 3, 1)
        place.view(part.dtype).reshape(by_panel.shape)[...] = by_panel
    return packed


def _part_of(packed: Array, *, shape: tuple[int, int, int], width: int, start: int, item: int) -> Array:
    """One part back from `_interleaved`, as [column, block, byte]. Each column has `start` bytes before it."""
    columns, blocks, size = shape
    by_block, items = packed.view(np.uint8).reshape(-(-columns // width), blocks, -1), -(-size // item)
    part = by_block[..., start * width : (start + items * item) * width].reshape(-1, blocks, items, width, item)
    whole = part.transpose(0, 3, 1, 2, 4).reshape(-1, blocks, items * item)
    return np.ascontiguousarray(whole[:columns, :, :size]).view(packed.dtype)


def _panels(codes: View, scales: View, zeros: View | None, groups: Groups, form: RowFormat, width: int) -> BlockPanels:
    columns, code_bytes = product(scales.shape) // groups.blocks, groups.per_block * form.group * form.bits // 8
    read_codes, read_scales, read_zeros = reader(codes), reader(scales), reader(zeros) if zeros else None
    shape = (columns, groups.blocks, -1)

    def make() -> Array:
        parts, runs = [read_scales().reshape(shape)], read_codes().reshape(shape)
        if read_zeros:
            points = read_zeros().reshape(columns, -1)
            if points.dtype == np.uint8:
                parts.append(unpacked(points, form.bits)[:, : groups.blocks, None].astype(np.uint8))
            else:
                parts.append(points.astype(np.float32).reshape(shape))
        if spare := code_bytes - runs.shape[2]:
            runs = np.pad(runs, [(0, 0), (0, 0), (0, spare)])
        return _interleaved([*parts, np.ascontiguousarray(runs).view(np.uint32)], width)

    zero_type = None if zeros is None else "i8" if zeros.dtype == "uint8" else "float"
    weights = WeightFormat(TYPES[scales.dtype].stored, zero_type)
    panel_bytes = groups.blocks * width * (weights.header_bytes + code_bytes)

    def origins(part: View, start: int, item: int) -> list[Origin]:
        sizes = (columns, groups.blocks, product(part.shape) * part.itemsize // (columns * groups.blocks))
        return rearranged(part, functools.partial(_part_of, shape=sizes, width=width, start=start, item=item))

    parts = [*origins(scales, 0, scales.itemsize), *origins(codes, weights.header_bytes, WORD)]
    packed = constant_view("uint8", (-(-columns // width), panel_bytes), make, origins=parts)
    return BlockPanels(packed.address, panel_bytes, kernels.panel_routine(form, weights))


def _stored(site: CpuSite, index: int) -> ir.Value:
    value = behind_cast(site, index) or site.input(index)
    require(value.const_value is not None, "constant weights")
    site.read_instead(index, value)
    return value


@lowers("MatMulNBits", "constant weights, without `g_idx`", domain="com.microsoft")
def matmul_n_bits(site: CpuSite) -> Anchor:
    depth, columns, block = map(site.attribute, ("K", "N", "block_size"))
    bits, emitter = site.attribute("bits", 4), site.emitter
    require(bits in (2, 4, 8) and min(depth, columns, block) > 0 and block * bits % 8 == 0, "blocks of whole bytes")
    require(not site.has(4) and not site.attribute("weight_prepacked", 0), "weights in their plain order")
    site.require_types(SINGLE, 0, 2, 5)
    site.require_types(("uint8",), 1)
    site.require_types(("uint8", *SINGLE), 3)
    codes, scales, zeros = (_stored(site, index) if site.has(index) else None for index in (1, 2, 3))

    packing = kernels.rounded_packing(emitter.target, bits) if asks_for_8_bit_input(site.node) else 1
    group = LONGEST_GROUP if block > LONGEST_GROUP // 2 else LONGEST_GROUP // 2
    groups = Groups(depth, block, -(-depth // block), -(-block // group))
    form = RowFormat(bits, group, packing, site.has(3))

    def emit(finish: Finish) -> None:
        assert codes and scales
        view, width = site.values.view, emitter.target.panel_width
        weights = (view(codes), view(scales), view(zeros) if zeros else None, groups, form, width)
        panels = emitter.once(weights, lambda: _panels(*weights))
        entries = _grouped(emitter, site.view(), groups, form)
        term, out = finish(source("float32") + site.term(5).widened() if site.has(5) else source("float32"))
        tiling, scratch = cut(emitter.threads, 1, entries.shape[1], depth, columns, _MOST_ROWS), Scratch()
        sums, work = map(scratch.take, (tiling.block_rows * COLUMN_BLOCK * WORD, group * width * WORD))
        emitter.step(
            kernels.block_product,
            out,
            chunk_count(tiling),
            scratch.size,
            entries=entries.address,
            entry_bytes=form.entry_bytes,
            groups=groups,
            panels=panels,
            tiling=tiling,
            finish=site.sweep(term, out),
            sums=sums,
            work=work,
        )

    return Anchor(emit)
