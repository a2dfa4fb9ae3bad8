"""The kernel of every matrix product and dense convolution.

A program sums one tile of the result in float32, a slice of the depth at a time, and applies the epilogue to it.
When there are too few tiles to fill a card, several programs share the depth of each. They leave their sums in scratch
memory, and the last to arrive adds them in a fixed order, so the result does not depend on which that is.
"""

import functools
import math
from typing import NamedTuple, Protocol

from foxfire.backends.cuda.codegen.blocks import power_of_two
from foxfire.backends.cuda.codegen.formulas import Index, Region
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer, Scratch, Tile, Values, ceil_div
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Dim, product, terms_of

# The least side of a block that the tensor cores multiply.
LEAST_SIDE = 16
# Fewer steps would not pay for the trip through scratch memory.
_LEAST_SHARED_STEPS = 4
_MOST_SPLITS = 16
# Tiles are taken down bands of so many, which keeps both operands of the running programs in the second cache.
_BAND = 8


class _Candidate(NamedTuple):
    """A step reads `slice_bytes` of each row, and the depth is split until there are about `fill` programs."""

    rows: int
    columns: int
    warps: int
    stages: int
    fill: int = 0
    slice_bytes: int = 128


_SMALL = _Candidate(64, 64, 4, 3, 192), _Candidate(32, 32, 4, 4, 256), _Candidate(LEAST_SIDE, 64, 4, 4, 512)
_LARGE = _Candidate(128, 128, 8, 3), _Candidate(128, 64, 4, 3)
# tf32x3 holds two halves of each operand and a second sum, with which those would run out of registers.
_LARGE_IN_HALVES = _Candidate(128, 128, 8, 4, slice_bytes=64), _Candidate(128, 64, 8, 3)


class Left(Protocol):
    """The left operand. Its lines may use `matrix`, `row`, `is_row`, `depth` and DEPTH."""

    def begin(self, k: Writer) -> None:
        """Before the loop, set `steps` to its length."""

    def load(self, k: Writer) -> None:
        """For `step`, set the block `left`, its places `deep` along the depth, and `is_deep` where they count."""


class MatrixRows(NamedTuple):
    """`view` is [*batch, *rows, depth]."""

    view: View
    batch_rank: int

    def begin(self, k: Writer) -> None:
        view, rank = self.view, self.batch_rank
        indices = [Index("matrix", range(rank)), Index("row[:, None]", range(rank, view.rank - 1))]
        k.line(f"left_rows = {Region(k, view.shape, indices).address(view)}")
        k.line(WHOLE_STEPS)

    def load(self, k: Writer) -> None:
        k.line(WHOLE_SLICE)
        address = f"left_rows + deep[None, :] * {k.stride(self.view, -1)}"
        k.line(f"left = tl.load({address}, mask=is_row[:, None] & is_deep[None, :], other=0.0)")


# For an operand whose depth is one run.
WHOLE_STEPS = "steps = (depth - 1) // DEPTH + 1"
WHOLE_SLICE = "deep = step * DEPTH + tl.arange(0, DEPTH)\nis_deep = deep < depth"

_PLACE = f"""\
tile = tl.program_id(0)
down = (rows - 1) // ROWS + 1
across = (columns - 1) // COLUMNS + 1
matrix = tile // (down * across)
in_matrix = tile % (down * across)
band = in_matrix // ({_BAND} * across) * {_BAND}
in_band = in_matrix - band * across
band_height = tl.minimum(down - band, {_BAND})
row = (band + in_band % band_height) * ROWS + tl.arange(0, ROWS)
column = in_band // band_height * COLUMNS + tl.arange(0, COLUMNS)
is_row = row < rows
is_column = column < columns"""

_SHARE = """\
splits = tl.num_programs(1) if FILL else 1
split = tl.program_id(1) if FILL else 0
share = (steps + splits - 1) // splits
sums = tl.zeros([ROWS, COLUMNS], tl.float32)"""

# Sets `is_last` in the last of a `tile`'s `splits` to get here, which may then read what the others stored, past its
# first cache (`.cg`). One thread does the atomic, so the barriers order the other threads' accesses around it.
ARRIVAL = """\
tl.debug_barrier()
is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") == splits - 1
tl.debug_barrier()"""

_LEAVE_PART = """\
inside = tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
own_parts = parts + tile * splits * (ROWS * COLUMNS) + inside
tl.store(own_parts + split * (ROWS * COLUMNS), sums)"""

_ADD_PARTS = """\
if is_last:
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for part in range(splits):
        sums += tl.load(own_parts + part * (ROWS * COLUMNS), cache_modifier=".cg")"""


def dot_precision(dtype: str, may_round: bool) -> str:
    """The argument of `tl.dot`. tf32x3 adds three products of halves, and drops the lesser two where they are NaN."""
    return f', input_precision="{"tf32" if may_round else "tf32x3"}"' if dtype == "float32" else ""


def _tile_count(values: Values) -> int:
    down, across = ceil_div(values["rows"], values["ROWS"]), ceil_div(values["columns"], values["COLUMNS"])
    return values["matrices"] * down * across


def _splits(values: Values) -> int:
    most = min(_MOST_SPLITS, values["depth"] // (_LEAST_SHARED_STEPS * values["DEPTH"]))
    return max(1, min(most, values["FILL"] // max(1, _tile_count(values))))


def _grid(values: Values) -> tuple[int, int]:
    return _tile_count(values), _splits(values)


def _shared_tiles(values: Values) -> int:
    return _tile_count(values) if _splits(values) > 1 else 0


def _part_elements(values: Values) -> int:
    return _shared_tiles(values) * _splits(values) * values["ROWS"] * values["COLUMNS"]


def _suits(values: Values) -> bool:
    """A tile must be half full. Large ones must be enough for half a card, and small ones not for many cards."""
    height, count = values["ROWS"], _tile_count(values)
    if height == LEAST_SIDE:
        return values["rows"] <= LEAST_SIDE
    is_half_full = height < 2 * values["rows"]
    return is_half_full and (count >= 48 if height > 64 else height == 64 or count <= 2048)


def _side(wanted: int, size: Dim) -> int:
    return min(wanted, max(LEAST_SIDE, power_of_two(size))) if isinstance(size, int) else wanted


@functools.lru_cache(256)
def _tiles(matrices: Dim, rows: Dim, columns: Dim, run: Dim, itemsize: int, in_halves: bool) -> tuple[Tile, ...]:
    """Each takes a second or so to compile, so those are left out that no shape can suit."""
    tiles = []
    for each in (_SMALL[0], *(_LARGE_IN_HALVES if in_halves else _LARGE), *_SMALL[1:]):
        sides = {"ROWS": each.rows, "COLUMNS": _side(each.columns, columns)}
        warps = each.warps if sides["COLUMNS"] == each.columns else 4
        tiles.append(
            Tile.of(warps, each.stages, **sides, DEPTH=_side(each.slice_bytes // itemsize, run), FILL=each.fill)
        )
    if isinstance(matrices, int) and isinstance(rows, int) and isinstance(columns, int):
        sizes = {"matrices": matrices, "rows": rows, "columns": columns}
        tiles = [tile for tile in tiles if _suits(sizes | dict(tile.constants))] or tiles[:1]
    elif math.gcd(*terms_of(rows).values()) > LEAST_SIDE:
        tiles.pop()
    return tuple(dict.fromkeys(tiles))


def multiply(left: Left, right: View, term: Term, out: View, *, dtype: str, may_round: bool, run: Dim) -> Call:
    """`right` is [*batch, depth, column], and `out`, like the views of `term`, is [*batch, *rows, column].

    The operands are multiplied as `dtype`, which is the left one's. A slice of the depth is no longer than `run`.
    """
    k, batch_rank = Writer("product"), right.rank - 2
    matrices, rows, columns = product(out.shape[:batch_rank]), product(out.shape[batch_rank:-1]), out.shape[-1]
    for name, size in {"matrices": matrices, "rows": rows, "columns": columns, "depth": right.shape[-2]}.items():
        k.argument(name, Integer(size))
    k.argument("parts", Scratch("float32", _part_elements))
    k.argument("arrivals", Scratch("int32", _shared_tiles, is_zeroed=True))
    matrix = Index("matrix", range(batch_rank))

    k.line(_PLACE)
    left.begin(k)
    right_columns = Region(k, right.shape, [matrix, Index("column[None, :]", [right.rank - 1])]).address(right)
    k.line(_SHARE)
    with k.block("for step in range(split * share, tl.minimum(steps, split * share + share)):"):
        left.load(k)
        address = f"{right_columns} + deep[:, None] * {k.stride(right, -2)}"
        k.line(f"right = tl.load({address}, mask=is_deep[:, None] & is_column[None, :], other=0.0)")
        k.line(f"sums = tl.dot(left, right.to(tl.{dtype}), sums{dot_precision(dtype, may_round)})")
    k.line("is_last = splits > 0")
    with k.block("if FILL:"), k.block("if splits > 1:"):
        k.line("\n".join([_LEAVE_PART, ARRIVAL, _ADD_PARTS]))
    with k.block("if is_last:"):
        down = Index("row[:, None]", range(batch_rank, out.rank - 1), "is_row[:, None]")
        across = Index("column[None, :]", [out.rank - 1], "is_column[None, :]")
        Region(k, out.shape, [matrix, down, across]).store(term, out, "sums")
    in_halves = dtype == "float32" and not may_round
    return k.call(_grid, _tiles(matrices, rows, columns, run, ITEM_SIZES[dtype], in_halves), _suits)
