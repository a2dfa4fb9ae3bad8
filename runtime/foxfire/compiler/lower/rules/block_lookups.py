"""GatherBlockQuantized, as a formula: each element looks up its byte, its scale and its zero point."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.compiler.ir.buffers import Origin
from foxfire.compiler.ir.constants import constant_view
from foxfire.compiler.ir.terms import Term, apply, constant, load, position, where
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.rules.lookups import INDICES, look_up
from foxfire.compiler.lower.site import SINGLE, Fusible, LoweringSite, require
from foxfire.compiler.lower.table import lowers
from foxfire.graph.symbolic import ceil_div, product
from foxfire.operators.microsoft.blocks import unpacked

_NIBBLES = ("int4", "uint4")


def _remainder(number: Term, divisor: int) -> Term:
    return number - number / divisor * divisor


def _unpacked_shape(site: LoweringSite, index: int, bits: int) -> tuple[int, ...]:
    *outer, last = (dim for dim in site.shape(index) if isinstance(dim, int))
    return (*outer, last * 8 // bits if site.dtype(index) == "uint8" else last)


def _nibbles(tensor: ir.TensorProtocol) -> View:
    count = tensor.size
    origin = Origin(tensor, lambda stored: unpacked(stored, 4)[:count].astype(np.uint8))
    return constant_view("uint8", (tensor.nbytes,), lambda: np.frombuffer(tensor.tobytes(), np.uint8), origins=[origin])


def _code(site: LoweringSite, index: int, bits: int, coordinates: Sequence[Term]) -> Term:
    """Of an input whose codes fill its bytes from the low bits up."""
    shape, per_byte, tensor = _unpacked_shape(site, index, bits), 8 // bits, site.input(index).const_value
    if site.dtype(index) in _NIBBLES:
        assert tensor is not None
        packed = site.emitter.once((_nibbles, site.input(index)), lambda: _nibbles(tensor))
    else:
        packed = site.emitter.reshape(site.view(index), (product(site.shape(index)),))
    flat = constant(0, "int64")
    for coordinate, dim in zip(coordinates, shape, strict=True):
        flat = flat * dim + coordinate
    code = byte = look_up(packed, {0: flat / per_byte}, 0).cast("int32")
    for place in range(1, per_byte):
        code = where(apply("equal", _remainder(flat, per_byte), place), byte / (1 << bits * place), code)
    code = _remainder(code, 1 << bits)
    return where(code > 7, code - 16, code) if site.dtype(index) == "int4" else code


@lowers("GatherBlockQuantized", "a table of fixed size", domain="com.microsoft")
def gather_block_quantized(site: LoweringSite) -> Fusible:
    site.require_types(("uint8", *_NIBBLES))
    site.require_types(INDICES, 1)
    site.require_types(SINGLE, 2)
    site.require_types((site.dtype(),), 3)
    is_packed, block, rank = site.dtype() == "uint8", site.attribute("block_size", 128), len(site.shape())
    bits = site.attribute("bits", 4) if is_packed else 4
    for index in filter(site.has, (0, 2, 3)):
        require(all(isinstance(dim, int) and dim for dim in site.shape(index)), "a table of fixed size")
        if site.dtype(index) in _NIBBLES:
            require(site.input(index).const_value is not None, "constant 4-bit codes")
            site.read_instead(index)

    gathered, blocked = site.attribute("gather_axis", 0) % rank, site.attribute("quantize_axis", 1) % rank
    shape = _unpacked_shape(site, 0, bits)
    blocks = tuple(-(-dim // block) if axis == blocked else dim for axis, dim in enumerate(shape))
    require(site.shape(2) == blocks, "a scale for each block")
    if site.has(3):
        stored = (*blocks[:-1], ceil_div(blocks[-1] * bits, 8)) if is_packed else blocks
        require(site.shape(3) == stored, "a zero point for each block")

    def along(axis: int) -> Term:
        after = rank - 1 - axis + (len(site.shape(1)) - 1 if axis < gathered else 0)
        return position((shape[axis], *[1] * after), (1, *[0] * after))

    def build() -> Term:
        given, size = load(site.view(1).pad_rank(after=rank - 1 - gathered)).cast("int64"), shape[gathered]
        is_inside = (given >= -size) & (given < size)
        index = where(is_inside, where(given < 0, given + size, given), 0)
        element = [index if axis == gathered else along(axis) for axis in range(rank)]
        its_block = [each / block if axis == blocked else each for axis, each in enumerate(element)]
        zero = _code(site, 3, bits, its_block) if site.has(3) else (1 << bits - 1) * is_packed
        scale = look_up(site.view(2), dict(enumerate(its_block)), 0).widened()
        return where(is_inside, (_code(site, 0, bits, element) - zero).cast("float32") * scale, 0)

    return Fusible(build, inlines=())
