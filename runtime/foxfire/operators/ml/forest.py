"""One form for every kind of tree ensemble, and the walk of all its trees together."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module
from foxfire.operators.kit.arrays import check_choice, full
from foxfire.operators.kit.checks import check_parallel
from foxfire.operators.kit.ragged import joined_ranges, run_starts

# In the order of TreeEnsemble's numbers for them.
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_MEMBER = _MODES.index("BRANCH_MEMBER")
# For each mode, whether a feature below, at and above the threshold takes the true branch.
_TRUTH = np.array([[1, 1, 0], [1, 0, 0], [0, 1, 1], [0, 0, 1], [0, 1, 0], [1, 0, 1], [0, 1, 0]], bool)
_VOTES_AT_ONCE = 1 << 17


def _invalid(message: str) -> FoxfireError:
    return FoxfireError(Status.INVALID_MODEL, message)


def _check_numbers(what: str, numbers: Array, stop: int) -> None:
    wrong = numbers[(numbers < 0) | (numbers >= stop)]
    if wrong.size:
        raise _invalid(f"{what} {wrong[0]} is out of range [0, {stop})")


@dataclass(frozen=True)
class Forest:
    """A place in a tree is a branch's number, or the complement (~) of a leaf's number.

    A branch compares a feature with its threshold. Its four `children` are for below, at, above and NaN. Leaf i
    has the votes from `vote_starts[i]` to `vote_starts[i + 1]`, and each vote gives a weight to a target.
    """

    roots: Array
    features: Array
    thresholds: Array
    children: Array
    vote_starts: Array
    vote_targets: Array
    vote_weights: Array
    targets: int
    aggregate: str

    def __post_init__(self) -> None:
        coo_array, csgraph = import_module("scipy.sparse").coo_array, import_module("scipy.sparse.csgraph")
        check_choice("aggregate_function", self.aggregate, AGGREGATES)
        _check_numbers("target", self.vote_targets, self.targets)
        _check_numbers("feature", self.features, 2**31 - 1)
        count, places = len(self.features), np.concatenate([self.roots, self.children.ravel()])
        _check_numbers("node", places[places >= 0], count)
        _check_numbers("leaf", ~places[places < 0], len(self.vote_starts) - 1)
        parents, children = np.nonzero(self.children >= 0)[0], self.children[self.children >= 0]
        if len(parents):
            edges = coo_array((np.ones(len(parents), bool), (parents, children)), (count, count))
            if (parents == children).any() or csgraph.connected_components(edges, connection="strong")[0] < count:
                raise _invalid("a node of a tree leads back to itself")

    @property
    def width(self) -> int:
        """How many features a row needs."""
        return int(self.features.max(initial=-1)) + 1

    def scores(self, rows: Array) -> Array:
        """The aggregate [row, target] of the votes, in float64. A target without votes gets 0."""
        if rows.shape[1] < self.width:
            raise FoxfireError(Status.INVALID_SHAPE, f"the trees read {self.width} features, got {rows.shape[1]}")
        y = full((len(rows), self.targets), 0, np.dtype(np.float64))
        counts, trees = np.diff(self.vote_starts), len(self.roots)
        at_once = max(1, _VOTES_AT_ONCE // max(1, trees * int(counts.max(initial=0))))
        for start in range(0, len(rows), at_once):
            block = y[start : start + at_once]
            leaves = self._leaves(rows[start : start + at_once])
            votes = joined_ranges(self.vote_starts[leaves], counts[leaves])
            row_starts = np.repeat(np.arange(len(block)) * self.targets, trees)
            cells = np.repeat(row_starts, counts[leaves]) + self.vote_targets[votes]
            flat, weights = block.reshape(-1), self.vote_weights[votes]
            if self.aggregate in ("MIN", "MAX"):
                flat[cells] = weights
            {"MIN": np.minimum, "MAX": np.maximum}.get(self.aggregate, np.add).at(flat, cells, weights)
        return y / max(trees, 1) if self.aggregate == "AVERAGE" else y

    def _leaves(self, rows: Array) -> Array:
        """The leaf that each row reaches in each tree. Every step takes all unfinished walks down one level."""
        values, children = rows.astype(np.float64).ravel(), self.children.ravel()
        places = np.tile(self.roots, len(rows))
        walking = np.flatnonzero(places >= 0)
        row_starts = walking // max(len(self.roots), 1) * rows.shape[1]
        while len(walking):
            branches = places[walking]
            value, threshold = values[row_starts + self.features[branches]], self.thresholds[branches]
            reached = children[4 * branches + (value >= threshold) + (value > threshold) + 3 * np.isnan(value)]
            places[walking] = reached
            inner = reached >= 0
            walking, row_starts = walking[inner], row_starts[inner]
        return ~places


def _children(modes: Array, true: Array, false: Array, missing_is_true: Array) -> Array:
    return np.where(np.column_stack([_TRUTH[modes], missing_is_true != 0]), true[:, None], false[:, None])


def _columns(attributes: dict[str, Any], prefix: str, *names: str) -> list[Array]:
    """Parallel lists of integers."""
    lists = {f"{prefix}_{name}": np.array(attributes.get(f"{prefix}_{name}", ()), np.int64).ravel() for name in names}
    check_parallel(**lists)
    return list(lists.values())


def reals(attributes: dict[str, Any], name: str) -> Array:
    """A list of floats, or the tensor of doubles that may stand for it."""
    return np.array(attributes.get(f"{name}_as_tensor", attributes.get(name, ())), np.float64).ravel()


def _missing_is_true(attributes: dict[str, Any], count: int) -> Array:
    return np.array(attributes.get("nodes_missing_value_tracks_true") or [0] * count, np.int64)


def forest_of_labelled_nodes(attributes: dict[str, Any], votes: str, targets: int, aggregate: str) -> Forest:
    """From a classifier or regressor, whose nodes are named by tree and number. `votes` is its votes' prefix."""
    trees, ids, features, true, false = _columns(
        attributes, "nodes", "treeids", "nodeids", "featureids", "truenodeids", "falsenodeids"
    )
    names, thresholds = attributes.get("nodes_modes", ()), reals(attributes, "nodes_values")
    missing = _missing_is_true(attributes, len(ids))
    check_parallel(nodes_nodeids=ids, nodes_modes=names, nodes_values=thresholds, nodes_missing=missing)
    codes = {"LEAF": -1} | {name: code for code, name in enumerate(_MODES[:_MEMBER])}
    for name in set(names):
        check_choice("a node's mode", name, codes)
    modes = np.fromiter(map(codes.__getitem__, names), np.int64, len(names))
    inner = modes >= 0
    places = np.where(inner, np.cumsum(inner) - 1, ~(np.cumsum(~inner) - 1))
    _check_numbers("a tree's or node's number", np.concatenate([trees, ids]), 2**31)
    keys, firsts = np.unique(trees << 32 | ids, return_index=True)
    if len(keys) < len(ids):
        raise _invalid("two nodes of one tree have the same number")

    def find(in_trees: Array, numbers: Array) -> Array:
        wanted = in_trees << 32 | numbers
        for absent in np.flatnonzero(~np.isin(wanted, keys))[:1]:
            raise _invalid(f"tree {in_trees[absent]} has no node {numbers[absent]}")
        return firsts[np.searchsorted(keys, wanted)]

    true, false = find(trees[inner], true[inner]), find(trees[inner], false[inner])
    vote_trees, vote_nodes, vote_targets = _columns(attributes, votes, "treeids", "nodeids", "ids")
    weights = reals(attributes, f"{votes}_weights")
    check_parallel(ids=vote_targets, weights=weights)
    leaves = ~places[find(vote_trees, vote_nodes)]
    order = np.argsort(leaves, kind="stable")[np.count_nonzero(leaves < 0) :]  # Some converters give branches votes.
    # A tree's root is its first node that is no other's child. If there is none, Forest finds the cycle.
    orphans = np.setdiff1d(np.arange(len(ids)), np.concatenate([true, false]))
    return Forest(
        places[orphans[np.unique(trees[orphans], return_index=True)[1]]],
        features[inner],
        thresholds[inner],
        _children(modes[inner], places[true], places[false], missing[inner]),
        np.searchsorted(leaves[order], np.arange(np.count_nonzero(~inner) + 1)),
        vote_targets[order],
        weights[order],
        targets,
        aggregate,
    )


def forest_of_indexed_nodes(attributes: dict[str, Any]) -> Forest:
    """From TreeEnsemble, whose branches and leaves are named by their positions."""
    modes, features, true, true_is_leaf, false, false_is_leaf = _columns(
        attributes, "nodes", "modes", "featureids", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"
    )
    thresholds, missing = reals(attributes, "nodes_splits"), _missing_is_true(attributes, len(modes))
    (targets,), (roots,) = _columns(attributes, "leaf", "targetids"), _columns(attributes, "tree", "roots")
    weights, aggregate = reals(attributes, "leaf_weights"), attributes.get("aggregate_function", 1)
    check_parallel(nodes_modes=modes, nodes_splits=thresholds, nodes_missing=missing)
    check_parallel(leaf_targetids=targets, leaf_weights=weights)
    check_choice("aggregate_function", aggregate, range(len(AGGREGATES)))
    _check_numbers("mode", modes, len(_MODES))
    _check_numbers("node", np.concatenate([roots, true[true_is_leaf == 0], false[false_is_leaf == 0]]), len(modes))
    _check_numbers("leaf", np.concatenate([true[true_is_leaf != 0], false[false_is_leaf != 0]]), len(weights))
    children = _children(modes, np.where(true_is_leaf, ~true, true), np.where(false_is_leaf, ~false, false), missing)
    members = reals(attributes, "membership_values")
    features, thresholds, children = _search_sets(features, thresholds, children, modes == _MEMBER, members)
    count = attributes.get("n_targets", int(targets.max(initial=-1)) + 1)
    starts = np.arange(len(weights) + 1)
    return Forest(roots, features, thresholds, children, starts, targets, weights, count, AGGREGATES[aggregate])


def _search_sets(features: Array, thresholds: Array, children: Array, is_set: Array, members: Array) -> Sequence[Array]:
    """Turn each test of membership into a binary search, with a new branch for each member."""
    owners, set_of = np.flatnonzero(is_set), np.cumsum(np.isnan(members))[~np.isnan(members)]
    members, sizes = members[~np.isnan(members)], np.bincount(set_of, minlength=len(owners))
    if len(sizes) != len(owners) or not sizes.all():
        raise _invalid(f"membership_values must hold {len(owners)} sets, none of them empty")
    members = members[np.lexsort((members, set_of))]
    added, low = children[owners[set_of]], run_starts(sizes)
    high = low + sizes
    middle = tops = (low + high) // 2
    while len(middle):
        low, high = np.concatenate([low, middle + 1]), np.concatenate([middle, high])
        parents, sides, more = np.tile(middle, 2), np.repeat([0, 2], len(middle)), low < high
        low, high = low[more], high[more]
        middle = (low + high) // 2
        added[parents[more], sides[more]] = len(features) + middle
    thresholds[owners], children[owners] = members[tops], added[tops]
    return (
        np.concatenate([features, features[owners[set_of]]]),
        np.concatenate([thresholds, members]),
        np.concatenate([children, added]),
    )
