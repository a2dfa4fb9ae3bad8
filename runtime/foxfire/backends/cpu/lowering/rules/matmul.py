"""Matrix products."""

from collections.abc import Callable

import numpy as np

from foxfire.backends.cpu.lowering.operands import Operands
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.compiler.ir.constants import constant_view, filled, reader
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Anchor, Finish, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import product
from foxfire.operators.traits import Role


def _by_one_matrix(
    operands: Operands, left: View, right: Matrices, result: Term, finish: Finish, is_vector: bool = False
) -> None:
    """All the rows of `left`, whatever its rank, make one product."""
    site, (term, out) = operands.site, finish(result)
    sweep = site.sweep(term, out, lambda view: view.pad_rank(after=int(is_vector)))
    rows, depth = matrix_rows(operands.widened(left), 0), operands.words(left.shape[-1])
    emit_product(site.emitter, rows, product(left.shape[:-1]), depth, right, (), sweep, out)


def _batched(site: CpuSite, operands: Operands, finish: Finish) -> None:
    left, is_row = operands.widened(site.view(0)), len(site.shape(0)) == 1
    batch = site.out_shape[: -1 if is_row else -2]
    left = left.broadcast_to((*batch, *left.pad_rank(before=1).shape[-2:]))
    term, out = finish(operands.result())
    rows = matrix_rows(left, len(batch))
    emit_product(site.emitter, rows, left.shape[-2], left.shape[-1], site.view(1), batch, site.sweep(term, out), out)


@lowers("MatMul", "float32 and float16; constant 4- and 8-bit weights stay narrow")
@lowers("MatMulInteger QLinearMatMul", "a constant 8-bit matrix; one zero point for the input")
def matmul(site: CpuSite) -> Anchor:
    rank = len(site.shape(site.position(Role.WEIGHTS)))
    operands = Operands(site, column_axis=rank - 1)
    require(rank == 2 or not operands.left, "one matrix of weights")
    if rank == 2:
        operands.look_behind(depth_axis=0)

    def emit(finish: Finish) -> None:
        if rank > 2:
            return _batched(site, operands, finish)
        right = operands.matrices(lambda view: view.pad_rank(before=1, after=2 - rank))
        _by_one_matrix(operands, operands.input(), right, operands.result(), finish, is_vector=rank == 1)

    is_plain = not operands.right and min(rank, len(site.shape())) >= 2 and site.input(1).const_value is None
    return Anchor(emit, is_plain)


def _turned(is_turned: int) -> Callable[[View], View]:
    return lambda view: view.permute([*range(view.rank - 2), -1, -2]) if is_turned and view.rank > 1 else view


@lowers("Gemm", "float32 and float16; constant 4- and 8-bit weights stay narrow")
def gemm(site: CpuSite) -> Anchor:
    alpha, beta, turns_right = site.attribute("alpha", 1.0), site.attribute("beta", 1.0), site.attribute("transB", 0)
    operands = Operands(site, column_axis=0 if turns_right else 1)
    operands.look_behind(depth_axis=1 - operands.column_axis)

    def emit(finish: Finish) -> None:
        right = operands.matrices(lambda view: _turned(turns_right)(view).pad_rank(before=1))
        y = operands.result(adds_bias=False)  # This one may have rows too.
        y = y if alpha == 1 else alpha * y
        if site.has(2) and beta != 0:
            y += site.term(2).widened() if beta == 1 else beta * site.term(2).widened()
        _by_one_matrix(operands, _turned(site.attribute("transA", 0))(operands.input()), right, y, finish)

    return Anchor(emit)


def _unpacked(packed: View, bits: int, rows: int, count: int) -> View:
    """[1, count, rows] codes, from `rows` runs of bytes that each hold codes from the low bits up."""
    read = reader(packed)

    def make() -> Array:
        runs = read().reshape(rows, -1)
        return (runs if bits == 8 else np.stack([runs & 15, runs >> 4], -1).reshape(rows, -1))[:, :count]

    return constant_view("uint8", (1, count, rows), make, order=(0, 2, 1))


@lowers("MatMulNBits", "constant 4- or 8-bit weights with integer zero points", domain="com.microsoft")
def matmul_n_bits(site: CpuSite) -> Anchor:
    depth, columns, bits, block = (
        site.attribute("K"),
        site.attribute("N"),
        site.attribute("bits", 4),
        site.attribute("block_size"),
    )
    require(
        bits in (4, 8) and min(depth, columns, block) > 0 and block % 2 == 0 and not site.has(4),
        "4 or 8 bits, in order",
    )
    blocks, operands = -(-depth // block), Operands(site, column_axis=1)
    site.require_types(("uint8",), 1, 3)
    sizes = {1: blocks * block * bits // 8, 2: blocks, 3: -(-blocks * bits // 8), 5: 1}
    for index in filter(site.has, sizes):
        require(product(site.shape(index)) == columns * sizes[index], "weights of the stated size")
        require(index == 5 or site.input(index).const_value is not None, "constant weights")
    require(site.shape()[-1:] == (depth,) and site.out_shape == (*site.shape()[:-1], columns), "an input of depth K")

    def emit(finish: Finish) -> None:
        if site.has(3):
            zeros = _unpacked(site.view(3), bits, columns, blocks)
        else:
            zeros = filled("uint8", (1, blocks, columns), 1 << bits - 1)
        scales = site.emitter.along(site.emitter.reshape(site.view(2), (1, columns, blocks)), -1, "float32")
        codes = _unpacked(site.view(1), bits, columns, depth)
        right = Matrices(codes, f"uint{bits}", zeros, scales.permute((0, 2, 1)), block)
        _by_one_matrix(operands, site.view(), right, operands.result(), finish)

    return Anchor(emit)
