"""Cuts a shape into the blocks that programs take, for kernels that compute each element on its own."""

from collections.abc import Sequence
from typing import NamedTuple

from foxfire.backends.cuda.codegen.formulas import Index, Region
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer
from foxfire.compiler.ir.views import Shape
from foxfire.graph.symbolic import Dim, ceil_div, product

# Eight for each thread of four warps: two of the widest loads of float32, or one of float16.
BLOCK_ELEMENTS = 1024
WARP = 32
_UNKNOWN_COLUMNS = 128


class Cut(NamedTuple):
    """Some axes, counted through as one, of which a program takes `length` places."""

    axes: Sequence[int]
    length: int


def power_of_two(count: int) -> int:
    """The least that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()


def lanes(length: int, place: int, rank: int) -> str:
    """0, 1, 2... along one dimension of a block."""
    spread = ", ".join(":" if each == place else "None" for each in range(rank))
    return f"tl.arange(0, {length})" + (f"[{spread}]" if rank > 1 else "")


def in_rows(shape: Shape, outer: Sequence[int], inner: Sequence[int]) -> list[Cut]:
    """Rows and columns, so that a column needs no division; or one flat run, if rows would leave many lanes idle."""
    width = product(shape[axis] for axis in inner)
    if all(shape[axis] == 1 for axis in outer):
        return [Cut([*outer, *inner], BLOCK_ELEMENTS)]
    if isinstance(width, int):
        lengths = (BLOCK_ELEMENTS >> shift for shift in range(BLOCK_ELEMENTS.bit_length()))
        columns = next(each for each in lengths if -width % each * 8 <= width)
        if columns < min(WARP, width):
            return [Cut([*outer, *inner], BLOCK_ELEMENTS)]
    else:
        columns = _UNKNOWN_COLUMNS
    return [Cut(outer, BLOCK_ELEMENTS // columns), Cut(inner, columns)]


class Blocks(Region):
    """The block of the running program, with a dimension for each cut of more than one place.

    Programs are numbered along the grid's first axis alone, which has room for any count, with the last cut fastest.
    """

    def __init__(self, k: Writer, shape: Shape, cuts: Sequence[Cut]) -> None:
        lengths = [cut.length for cut in cuts if cut.length > 1]
        self.dims = ", ".join(map(str, lengths))
        self._programs: Dim = 1
        indices: list[Index] = []
        rest, place = k.let("tl.program_id(0)"), len(lengths)
        for position, cut in reversed(list(enumerate(cuts))):
            size = product(shape[axis] for axis in cut.axes)
            count, own = ceil_div(size, cut.length), rest
            self._programs *= count
            if position:
                own, rest = k.let(f"{rest} % {k.size(count)}"), k.let(f"{rest} // {k.size(count)}")
            if cut.length == 1:
                indices.insert(0, Index(own, cut.axes))
                continue
            place -= 1
            index = k.let(f"{own} * {cut.length} + {lanes(cut.length, place, len(lengths))}")
            indices.insert(0, Index(index, cut.axes, k.let(f"{index} < {k.size(size)}")))
        super().__init__(k, shape, indices)

    def call(self) -> Call:
        self.k.argument("programs", Integer(self._programs))
        return self.k.call(lambda values: (values["programs"],))
