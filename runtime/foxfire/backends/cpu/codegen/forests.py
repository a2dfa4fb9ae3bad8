"""Walks the trees of an ensemble. Several walks advance together without branches, so that their loads overlap."""

import functools
import math
import operator
from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.codegen.flat_forests import VECTORS_IN_BLOCK, FlatTrees
from foxfire.backends.cpu.codegen.operations import TYPES
from foxfire.backends.cpu.machine.builder import Builder, Val

TREES_AT_ONCE = 8
SCORE_BYTES = 8
# A place in a tree is a branch's offset in bytes, or the complement of a leaf's number. The children are for a
# feature that is at, below and above the threshold, and for NaN.
BRANCH = np.dtype({"names": ["children", "threshold", "feature"], "formats": ["4i4", "f8", "i8"]})
VOTE = np.dtype({"names": ["weight", "target"], "formats": ["f8", "i8"]})


class Trees(NamedTuple):
    """The addresses of a Forest's arrays. `size` roots make whole groups, and features and targets are in bytes."""

    roots: Val
    size: Val
    branches: Val
    vote_starts: Val
    votes: Val
    aggregate: str

    def leaves(self, k: Builder, first: Val, row: Val, element: str) -> list[Val]:
        places = [k.variable(k.load(self.roots + (first + tree) * 8)) for tree in range(TREES_AT_ONCE)]
        with k.repeat(lambda: functools.reduce(operator.and_, (each.get() for each in places)) >= 0):
            for place in places:
                branch = self.branches + k.max(0, place.get())  # A walk that has ended reads the first branch in vain.
                threshold = k.load(branch + _offset(BRANCH, "threshold"), "double")
                value = k.load(row + k.load(branch + _offset(BRANCH, "feature")), element).to("double")
                side = (~(value >= threshold)).to("i64") * 4 + (~(value <= threshold)).to("i64") * 8
                place.set(k.select(place.get() < 0, place.get(), k.load(branch + side, "i32").to("i64")))
        return [~each.get() for each in places]

    def vote(self, k: Builder, leaf: Val, scores: Val) -> None:
        combine = {"MIN": k.min, "MAX": k.max}.get(self.aggregate, operator.add)
        first, stop = (k.load(self.vote_starts + each * 8) for each in (leaf, leaf + 1))
        with k.loop(first, stop) as number:
            vote = self.votes + number * VOTE.itemsize
            score = scores + k.load(vote + _offset(VOTE, "target"))
            k.store(score, combine(k.load(score, "double"), k.load(vote + _offset(VOTE, "weight"), "double")))


def _offset(record: np.dtype, field: str) -> int:
    assert record.fields is not None
    return record.fields[field][1]


def walk_forest(
    k: Builder, chunk: Val, scratch: Val, *,
    trees: Trees, flat: FlatTrees | None, x: Val, row_bytes: Val, x_type: str, rows: Val, rows_in_chunk: Val,
    targets: Val, divisor: Val, scores_at: Val, base: Val, out: Val, out_type: str,
    labels: Val | None, winners: Val | None,
) -> None:  # fmt: skip
    """Writes each row's scores and, given `labels`, that of its highest. `flat` takes all but the last few rows."""
    first, kind, scores = chunk * rows_in_chunk, TYPES[out_type], scratch + scores_at
    count, is_extreme = k.min(rows_in_chunk, rows - first), trees.aggregate in ("MIN", "MAX")
    with k.loop(0, count * targets) as cell:
        k.store(scores + cell * SCORE_BYTES, k.constant(math.nan if is_extreme else 0, "double"))
    done, block = k.variable(0), VECTORS_IN_BLOCK * k.lanes
    if flat is not None:
        with k.repeat(lambda: count - done.get() >= block // 3):
            row, taken = done.get(), k.min(block, count - done.get())
            own_scores = scores + row * targets * SCORE_BYTES
            flat.score(k, x + (first + row) * row_bytes, row_bytes, taken, targets, own_scores, scratch)
            done.set(row + taken)
    with k.loop(0, trees.size, TREES_AT_ONCE) as tree, k.loop(done.get(), count) as row:
        for leaf in trees.leaves(k, tree, x + (first + row) * row_bytes, TYPES[x_type].stored):
            trees.vote(k, leaf, scores + row * targets * SCORE_BYTES)
    with k.loop(0, count) as row:
        best, winner = k.variable(k.constant(-math.inf, kind.stored)), k.variable(0)
        with k.loop(0, targets) as target:
            total = k.load(scores + (row * targets + target) * SCORE_BYTES, "double")
            total = k.select(total.ne(total), 0, total) if is_extreme else total / divisor.to("double")
            score = (total + k.load(base + target * SCORE_BYTES, "double")).to(kind.stored)
            k.store(out + ((first + row) * targets + target) * kind.size, score)
            winner.set(k.select(score > best.get(), target, winner.get()))
            best.set(k.max(score, best.get()))
        if labels is not None and winners is not None:
            k.store(winners + (first + row) * 8, k.load(labels + winner.get() * 8))
