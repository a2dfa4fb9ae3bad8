"""Takes a block of rows through small trees, with a row in each lane, by trying every branch in turn.

Leaves are numbered from left to right, and a row's place is the first leaf of the subtree that it has reached. The
branches come parents first, and each moves the rows that are at its place, and above its threshold, to its right
subtree. That is three instructions for a vector of rows, and no load depends on another.
"""

from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val

VECTORS_IN_BLOCK = 4
LOWEST, HIGHEST = -(1 << 31), (1 << 31) - 1


class FlatTrees(NamedTuple):
    """Tables of int32 records, and the doubles of the `weights`. Features and thresholds are compared as ranks.

    A column is (a feature's offset, the rank of its NaN). A tree is (where its branches end, where its tallies end).
    A branch is (a column's offset, threshold, place, place of its right subtree). A tally is (the offset of a target's
    scores, where the weights for that target start, one for each leaf).
    """

    columns: Any
    column_count: Any
    trees: Any
    tree_count: Any
    branches: Any
    tallies: Any
    weights: Any

    def score(self, k: Builder, x: Val, row_bytes: Val, count: Val, targets: Val, scores: Val, spare: Val) -> None:
        """Writes the `scores` [row, target] of up to a block of rows. `spare` is of `spare_bytes`."""
        block = VECTORS_IN_BLOCK * k.lanes
        sums, leaves = spare, spare + targets * (block * 8)
        ranks = leaves + block * 4
        with k.loop(0, targets * block, k.lanes) as cell:
            k.store(sums + cell * 8, k.constant(0, "double", k.lanes))
        self._rank(k, x, row_bytes, count, ranks)
        first_branch, first_tally = k.variable(0), k.variable(0)
        with k.loop(0, self.tree_count) as tree:
            branch_stop, tally_stop = (each.to("i64") for each in _record(k, self.trees, tree, 2))
            self._descend(k, first_branch.get(), branch_stop, ranks, leaves)
            with k.loop(first_tally.get(), tally_stop) as tally:
                target, first_weight = (each.to("i64") for each in _record(k, self.tallies, tally, 2))
                with k.loop(0, block, 2) as row:
                    numbers = (k.load(leaves + (row + lane) * 4, "i32").to("i64") for lane in range(2))
                    pair = k.vector([k.load(self.weights + (first_weight + each) * 8, "double") for each in numbers])
                    k.store(sums + target + row * 8, k.load(sums + target + row * 8, "double", 2) + pair)
            first_branch.set(branch_stop)
            first_tally.set(tally_stop)
        with k.loop(0, count) as row, k.loop(0, targets) as target:
            k.store(scores + (row * targets + target) * 8, k.load(sums + (target * block + row) * 8))

    def _rank(self, k: Builder, x: Val, row_bytes: Val, count: Val, ranks: Val) -> None:
        """Writes [column, row]. The last row stands in for those that the block lacks."""
        block = VECTORS_IN_BLOCK * k.lanes
        with k.loop(0, block, k.lanes) as first:
            rows = [x + k.min(first + lane, count - 1) * row_bytes for lane in range(k.lanes)]
            with k.loop(0, self.column_count) as column:
                feature, for_nan = _record(k, self.columns, column, 2)
                values = k.vector([k.load(row + feature.to("i64"), "float") for row in rows])
                bits = values.bits_as("i32")
                rank = k.select(values.ne(values), for_nan, k.select(bits < 0, -(bits & HIGHEST), bits))
                k.store(ranks + (column * block + first) * 4, rank)

    def _descend(self, k: Builder, first: Val, stop: Val, ranks: Val, leaves: Val) -> None:
        places = [k.variable(k.constant(0, "i32", k.lanes)) for _ in range(VECTORS_IN_BLOCK)]
        with k.loop(first, stop) as branch:
            column, threshold, own, right = _record(k, self.branches, branch, 4)
            for index, place in enumerate(places):
                is_above = k.load(ranks + column.to("i64") + index * k.lanes * 4, "i32", k.lanes) > threshold
                place.set(k.select(is_above & place.get().eq(own), right, place.get()))
        for index, place in enumerate(places):
            k.store(leaves + index * k.lanes * 4, place.get())


def _record(k: Builder, table: Val, number: Val, fields: int) -> list[Val]:
    return [k.load(table + (number * fields + field) * 4, "i32") for field in range(fields)]


def spare_bytes(lanes: int, targets: int, columns: int) -> int:
    return VECTORS_IN_BLOCK * lanes * (8 * targets + 4 + 4 * columns)
