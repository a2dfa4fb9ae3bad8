"""Lays out a forest for the kernel that tries every branch, if that is quicker than walking."""

from typing import NamedTuple

import numpy as np

from foxfire.backends.cpu.codegen.flat_forests import HIGHEST, LOWEST, VECTORS_IN_BLOCK, FlatTrees
from foxfire.compiler.ir.constants import view_of_array
from foxfire.dtypes import Array
from foxfire.operators.kit.ragged import joined_ranges, run_starts
from foxfire.operators.ml.forest import Forest

# Measured cycles: to try a branch on a vector of rows; and for one row, to walk down a level, and to rank or tally.
_TRY_CYCLES, _WALK_CYCLES, _LOAD_CYCLES = 2, 7, 2
_MAX_DEPTH = 64
# Tallies have a weight for every leaf, voting or not.
_MAX_WEIGHTS_PER_LEAF = 16


class _Nodes(NamedTuple):
    """Branches or leaves, by their number in the Forest, each with its tree and the position of its first leaf."""

    numbers: Array
    trees: Array
    places: Array


def _levels(forest: Forest) -> list[Array] | None:
    """The branches at each depth. None if they do not form trees with two ways to go at each."""
    below, at, above, missing = forest.children.T
    reached = np.concatenate([forest.roots, below, above])
    has_two_ways = ((at == below) | (at == above)) & ((missing == below) | (missing == above))
    if not has_two_ways.all() or np.bincount(reached[reached >= 0]).max(initial=0) > 1:
        return None
    levels, places = list[Array](), forest.roots
    while len(branches := places[places >= 0]) and len(levels) <= _MAX_DEPTH:
        levels.append(branches)
        places = np.concatenate([below[branches], above[branches]])
    return levels if 0 < len(levels) <= _MAX_DEPTH else None


def _numbered(forest: Forest, levels: list[Array]) -> tuple[_Nodes, Array, _Nodes, int]:
    """The branches, level by level, with the place of each one's right subtree; the leaves; the trees' summed depth."""
    below, above = forest.children[:, 0], forest.children[:, 2]
    leaves_under = np.ones(len(below) + 1, np.int64)  # The last stands for any leaf.
    for level in reversed(levels):
        leaves_under[level] = leaves_under[below[level].clip(-1)] + leaves_under[above[level].clip(-1)]
    nodes = _Nodes(forest.roots, np.arange(len(forest.roots)), np.zeros_like(forest.roots))
    branches, rights, leaves, depth = [], [], [], 0
    while len(nodes.numbers):
        leaves.append(np.array(nodes)[:, nodes.numbers < 0])
        branches.append(np.array(nodes)[:, nodes.numbers >= 0])
        numbers, trees, places = branches[-1]
        rights.append(places + leaves_under[below[numbers].clip(-1)])
        nodes = _Nodes(np.append(below[numbers], above[numbers]), np.tile(trees, 2), np.append(places, rights[-1]))
        depth += len(np.unique(trees))
    return _Nodes(*np.concatenate(branches, 1)), np.concatenate(rights), _Nodes(*np.concatenate(leaves, 1)), depth


def _thresholds(forest: Forest) -> Array:
    """For each branch, the rank of the greatest float32 that goes left. Ranks rise with the numbers, by ones."""
    with np.errstate(over="ignore"):
        nearest = forest.thresholds.astype(np.float32)
    bits = nearest.view(np.int32).astype(np.int64)
    equal_goes_right = forest.children[:, 1] != forest.children[:, 0]
    is_too_high = np.where(equal_goes_right, nearest >= forest.thresholds, nearest > forest.thresholds)
    return np.where(bits < 0, -(bits & HIGHEST), bits) - is_too_high


def _tallies(forest: Forest, leaves: _Nodes) -> tuple[Array, Array, Array, Array] | None:
    """Each tally's tree, target and first weight, and the weights. None if a leaf votes twice for a target."""
    counts = np.diff(forest.vote_starts)[~leaves.numbers]
    votes = joined_ranges(forest.vote_starts[~leaves.numbers], counts)
    keys = leaves.trees.repeat(counts) * forest.targets + forest.vote_targets[votes]
    keys, tally_of_vote = np.unique(keys, return_inverse=True)
    trees, targets = np.divmod(keys, forest.targets)
    sizes = np.bincount(leaves.trees)[trees]
    cells = run_starts(sizes)[tally_of_vote] + leaves.places.repeat(counts)
    if sizes.sum() > min(_MAX_WEIGHTS_PER_LEAF * len(counts), HIGHEST) or len(np.unique(cells)) < len(cells):
        return None
    weights = np.zeros(sizes.sum())
    weights[cells] = forest.vote_weights[votes]
    return trees, targets, run_starts(sizes), weights


def flattened(forest: Forest, lanes: int) -> FlatTrees | None:
    """For features in float32. The sums are those of the walk, bit for bit."""
    if forest.aggregate not in ("SUM", "AVERAGE") or (levels := _levels(forest)) is None:
        return None
    if _TRY_CYCLES * sum(map(len, levels)) / lanes >= _WALK_CYCLES * len(levels) * len(forest.roots):
        return None  # Trees this large take long even to number.
    branches, rights, leaves, depth = _numbered(forest, levels)
    missing_goes_right = forest.children[:, 3] != forest.children[:, 0]
    columns, column_of = np.unique((2 * forest.features + missing_goes_right)[branches.numbers], return_inverse=True)
    if (tallies := _tallies(forest, leaves)) is None:
        return None
    tally_trees, targets, first_weights, weights = tallies
    block, tree_count = VECTORS_IN_BLOCK * lanes, len(forest.roots)
    cycles = _TRY_CYCLES * len(rights) / lanes + _LOAD_CYCLES * (len(columns) + len(targets))
    largest_offset = max(4 * forest.width, 4 * block * len(columns), 8 * block * forest.targets)
    if cycles >= _WALK_CYCLES * depth or largest_offset > HIGHEST:
        return None

    def records(*fields: Array) -> Array:
        return np.stack(fields, 1).astype(np.int32)

    order = np.lexsort((branches.places, branches.trees))  # It is stable, so parents stay first.
    tried = records(column_of * block * 4, _thresholds(forest)[branches.numbers], branches.places, rights)[order]
    ends = (np.bincount(each, minlength=tree_count).cumsum() for each in (branches.trees, tally_trees))
    return FlatTrees(
        view_of_array(records(columns // 2 * 4, np.where(columns % 2, HIGHEST, LOWEST))).address,
        len(columns),
        view_of_array(records(*ends)).address,
        tree_count,
        view_of_array(tried).address,
        view_of_array(records(targets * block * 8, first_weights)).address,
        view_of_array(weights).address,
    )
