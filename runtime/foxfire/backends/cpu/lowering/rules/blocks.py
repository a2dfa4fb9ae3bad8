"""MatMulNBits."""

import onnx_ir as ir

from foxfire.backends.cpu.lowering.block_products import emit_block_product
from foxfire.backends.cpu.lowering.block_weights import BlockWeights
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.constants import constant_view, reader
from foxfire.compiler.ir.terms import source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.products import behind_cast
from foxfire.compiler.lower.site import SINGLE, Anchor, Finish, require
from foxfire.operators.microsoft.blocks import asks_for_8_bit_input, unpacked


def _stored(site: CpuSite, index: int) -> ir.Value:
    value = behind_cast(site, index) or site.input(index)
    require(value.const_value is not None, "constant weights")
    site.read_instead(index, value)
    return value


def _zero_points(given: View, bits: int, columns: int, blocks: int) -> View:
    read, shape = reader(given), (columns, blocks)
    if given.dtype == "uint8":
        return constant_view("uint8", shape, lambda: unpacked(read().reshape(columns, -1), bits)[:, :blocks])
    return constant_view("float32", shape, lambda: read().reshape(shape))


@lowers("MatMulNBits", "constant weights, without `g_idx`", domain="com.microsoft")
def matmul_n_bits(site: CpuSite) -> Anchor:
    depth, columns, block = map(site.attribute, ("K", "N", "block_size"))
    bits, emitter = site.attribute("bits", 4), site.emitter
    require(bits in (2, 4, 8) and min(depth, columns, block) > 0 and block * bits % 8 == 0, "blocks of whole bytes")
    require(not site.has(4) and not site.attribute("weight_prepacked", 0), "weights in their plain order")
    site.require_types(SINGLE, 0, 2, 5)
    site.require_types(("uint8",), 1)
    site.require_types(("uint8", *SINGLE), 3)
    stored, blocks = [_stored(site, index) for index in (1, 2, 3) if site.has(index)], -(-depth // block)

    def block_weights() -> BlockWeights:
        codes, scales, *zeros = map(site.values.view, stored)
        runs = emitter.reshape(codes, (columns, blocks, block * bits // 8))
        points = _zero_points(zeros[0], bits, columns, blocks) if zeros else None
        return BlockWeights(runs, emitter.reshape(scales, (columns, blocks)), points, bits, depth, block)

    def emit(finish: Finish) -> None:
        weights = emitter.once((*stored, bits, depth, block), block_weights)
        term, out = finish(source("float32") + site.term(5).widened() if site.has(5) else source("float32"))
        rounds = asks_for_8_bit_input(site.node)
        emit_block_product(emitter, site.view(), weights, site.sweep(term, out), out, rounds=rounds)

    return Anchor(emit)
