"""TopK and NonMaxSuppression. Both keep a heap of keys, which hold an element's rank and then its position."""

import operator
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.operations import OPERATIONS, TYPES
from foxfire.backends.cpu.codegen.rows import MatrixRows
from foxfire.backends.cpu.codegen.strips import in_widths
from foxfire.backends.cpu.codegen.sweep import Tiling
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Index, Val

KEY_BYTES = 8
# Of a box that is kept: low y, low x, high y, high x and area.
BOX_WORDS = 5
_POSITIONS = (1 << 32) - 1
_HIGHEST = (1 << 31) - 1


def _rank(value: Val) -> Val:
    """An int32 in the order of the numbers. The two zeros are equal, and NaN is the highest."""
    if not value.is_float:
        return value
    bits = (value + 0.0).bits_as("i32")
    return value.k.select(value.ne(value), _HIGHEST, value.k.select(bits < 0, bits ^ _HIGHEST, bits))


class _Heap(NamedTuple):
    """Keys in memory, with the least at the root."""

    address: Val

    def at(self, place: Index) -> Val:
        return self.address + place * KEY_BYTES

    def sift(self, k: Builder, key: Val, start: Index, count: Index) -> None:
        """Put `key` in the place of the one at `start`, or further down."""
        place, child = k.variable(start), k.variable(start * 2 + 1)
        with k.repeat(lambda: child.get() < count):
            left, right = child.get(), k.min(child.get() + 1, count - 1)
            lesser = k.select(k.load(self.at(right)) < k.load(self.at(left)), right, left)
            moved = k.load(self.at(lesser))
            child.set(count)
            with k.when(moved < key):
                k.store(self.at(place.get()), moved)
                place.set(lesser)
                child.set(lesser * 2 + 1)
        k.store(self.at(place.get()), key)

    def pop(self, k: Builder, count: Val) -> Val:
        """The least of `count` keys."""
        least = k.load(self.address)
        self.sift(k, k.load(self.at(count - 1)), 0, count - 1)
        return least


def top_k(
    k: Builder, chunk: Val, scratch: Val, *,
    rows: MatrixRows, dtype: str, largest: bool, count: Val, tiling: Tiling, out: Val,
) -> None:  # fmt: skip
    """`out` is [row][count] positions, the best first. The heap holds the best so far; its root is the one to beat."""
    _, first_row, row_count, _, size = tiling.locate(k, chunk)
    kind, heap = TYPES[dtype], _Heap(scratch)

    def keys(row: Val, first: Val, lanes: int) -> Val:
        rank = _rank(kind.from_memory(k.load(row + first * kind.size, kind.stored, lanes)))
        return ((rank if largest else ~rank).to("i64") << 32) | (_POSITIONS - first - k.constant([*range(lanes)]))

    with k.loop(first_row, first_row + row_count) as number:
        row = rows.locate(k, rows.address, number)
        with k.loop(0, count) as place:
            k.store(heap.at(place), -(1 << 63))
        for strip in in_widths(k, 0, size, [k.lanes, 1]):
            may_enter = (keys(row, strip.column, strip.lanes) > k.load(heap.address)).fold(operator.or_)
            with k.when(may_enter), k.loop(strip.column, strip.column + strip.lanes) as column:
                k.leave_if_cancelled()
                key = keys(row, column, 1)
                with k.when(key > k.load(heap.address)):
                    heap.sift(k, key, 0, count)
        with k.loop(0, count) as taken:
            k.leave_if_cancelled()
            position = ~heap.pop(k, count - taken) & _POSITIONS
            k.store(out + ((number + 1) * count - 1 - taken) * 8, position)


class Limits(NamedTuple):
    """The most boxes of a class and the overlap that they may have; and the address of the score to exceed, if any."""

    most: Any
    overlap: Any
    least: Any


def _box(k: Builder, address: Val, is_centred: bool) -> list[Val]:
    first, second = k.load(address, "float", 2), k.load(address + 2 * WORD, "float", 2)
    if is_centred:
        first, second = first - second / 2, first + second / 2
    low, high = OPERATIONS["min"](first, second), OPERATIONS["max"](first, second)
    return [*(corner.shuffle([axis]) for corner in (low, high) for axis in range(2)), (high - low).fold(operator.mul)]


def _overlaps_any(k: Builder, box: list[Val], kept: list[Val], count: Val, overlap: Val) -> Val:
    """`kept` has the address of a row for each of a box's numbers."""
    found = k.variable(k.constant(0, "i1"))
    for strip in in_widths(k, 0, count, [k.lanes, 1]):
        other = [strip.load(row, "float") for row in kept]
        sides = (k.min(other[axis + 2], box[axis + 2]) - k.max(other[axis], box[axis]) for axis in range(2))
        height, width = (k.max(0.0, side) for side in sides)
        shared = height * width
        found.set(found.get() | (shared / (other[-1] + box[-1] - shared) > overlap).fold(operator.or_))
    return found.get()


def suppress(
    k: Builder, chunk: Val, scratch: Val, *,
    boxes: Val, scores: Val, dims: tuple[Val, Val, Val], is_centred: bool, limits: Limits, out: Val, total: Val,
) -> None:  # fmt: skip
    """`dims` are those of the scores. Writes a row of `out` for each box that is kept, and their number to `total`."""
    images, classes, size = dims
    heap, written = _Heap(scratch), k.variable(0)
    kept = [heap.at(size) + size * (index * WORD) for index in range(BOX_WORDS)]
    most, overlap = k.load(limits.most), k.load(limits.overlap, "float")
    with k.loop(0, images) as image, k.loop(0, classes) as label:
        k.leave_if_cancelled()
        row, waiting, count = scores + (image * classes + label) * size * WORD, k.variable(0), k.variable(0)
        with k.loop(0, size) as position:
            score = k.load(row + position * WORD, "float")
            with k.when(k.constant(1, "i1") if limits.least is None else score > k.load(limits.least, "float")):
                k.store(heap.at(waiting.get()), (_rank(-score).to("i64") << 32) | position)
                waiting.set(waiting.get() + 1)
        parents = waiting.get() // 2
        with k.loop(0, parents) as done:
            heap.sift(k, k.load(heap.at(parents - 1 - done)), parents - 1 - done, waiting.get())
        with k.repeat(lambda: (waiting.get() > 0) & (count.get() < most)):
            k.leave_if_cancelled()
            position = heap.pop(k, waiting.get()) & _POSITIONS
            waiting.set(waiting.get() - 1)
            box = _box(k, boxes + (image * size + position) * (4 * WORD), is_centred)
            with k.when(~_overlaps_any(k, box, kept, count.get(), overlap)):
                for address, number in zip(kept, box, strict=True):
                    k.store(address + count.get() * WORD, number)
                k.store(out + written.get() * 24, k.vector([image, label, position]))
                count.set(count.get() + 1)
                written.set(written.get() + 1)
    k.store(total, written.get())
