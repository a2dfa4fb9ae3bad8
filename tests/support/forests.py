"""Makes the attributes of random tree ensembles."""

from collections import defaultdict

import numpy as np
from onnx import numpy_helper

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
FEATURES = 5


def rows(rng, count, missing=0.1):
    """Small whole numbers, which often meet a threshold exactly."""
    x = rng.integers(-3, 4, (count, FEATURES)).astype(np.float32)
    x[rng.random(x.shape) < missing] = np.nan
    return x


def labelled_trees(rng, votes, targets, trees=7, depth=5, modes=MODES):
    """For a classifier, whose `votes` are "class", or for a regressor, whose are "target"."""
    lists = defaultdict(list)

    def add(prefix, **values):
        for name, value in values.items():
            lists[f"{prefix}_{name}"].append(value)

    for tree in range(trees):
        depths = [0]
        for node, level in enumerate(depths):
            is_leaf = level == depth or rng.random() < 0.2
            children = (0, 0) if is_leaf else (len(depths), len(depths) + 1)
            add("nodes", treeids=tree, nodeids=node, truenodeids=children[0], falsenodeids=children[1])
            add("nodes", modes="LEAF" if is_leaf else str(rng.choice(modes)), featureids=int(rng.integers(FEATURES)))
            add("nodes", values=float(rng.integers(-2, 3)), missing_value_tracks_true=int(rng.integers(2)))
            depths += [level + 1] * 2 * (not is_leaf)
            for target in rng.permutation(targets)[: rng.integers(1, targets + 1) * is_leaf]:
                add(votes, treeids=tree, nodeids=node, ids=int(target), weights=rng.normal())
    return dict(lists)


def indexed_tree(modes, splits, true, false, weights, members=()):
    """One tree of TreeEnsemble on feature 0. A child below zero is the complement of a leaf's number."""
    attributes = {"tree_roots": [0], "n_targets": 1, "leaf_targetids": [0] * len(weights)}
    attributes |= {
        "nodes_featureids": [0] * len(modes),
        "nodes_modes": numpy_helper.from_array(np.array(modes, np.uint8)),
    }
    for side, children in (("true", true), ("false", false)):
        attributes[f"nodes_{side}nodeids"] = [max(child, ~child) for child in children]
        attributes[f"nodes_{side}leafs"] = [int(child < 0) for child in children]
    reals = {"nodes_splits": splits, "leaf_weights": weights} | ({"membership_values": members} if len(members) else {})
    return attributes | {name: numpy_helper.from_array(np.array(each, np.float32)) for name, each in reals.items()}
