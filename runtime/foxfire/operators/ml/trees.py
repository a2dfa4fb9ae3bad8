"""The three tree operators: a Forest, and what each makes of its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim
from foxfire.operators.kit.arrays import check_choice
from foxfire.operators.kit.axes import example_axis
from foxfire.operators.kit.checks import check_parallel
from foxfire.operators.kit.shapes import ShapeSite, rows_and_features
from foxfire.operators.ml.forest import Forest, forest_of_indexed_nodes, forest_of_labelled_nodes, reals
from foxfire.operators.ml.scores import TRANSFORMS, as_rows, class_count, class_labels, output_labels_and_scores
from foxfire.operators.record import ML, operator


@dataclass(frozen=True)
class Ensemble:
    """The transform of the forest's scores plus `base`, in `dtype` or else the input's type.

    A classifier, which has `labels`, first gives that of each row's highest score.
    """

    forest: Forest
    base: Array
    transform: str
    labels: Array | None = None
    dtype: type | None = np.float32

    def __post_init__(self) -> None:
        check_choice("post_transform", self.transform, TRANSFORMS)

    def __call__(self, x: Array) -> Array | tuple[Array, Array]:
        scores = self.forest.scores(as_rows(x)) + self.base
        y = TRANSFORMS[self.transform](scores).astype(self.dtype or x.dtype)
        return y if self.labels is None else (self.labels[scores.astype(y.dtype).argmax(1)], y)


def tree_ensemble(*, post_transform: int = 0, **attributes: Any) -> Ensemble:
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    return Ensemble(forest_of_indexed_nodes(attributes), np.zeros(1), list(TRANSFORMS)[post_transform], dtype=None)


def _base_values(attributes: dict[str, Any], targets: int) -> Array:
    base = reals(attributes, "base_values")
    if len(base) > 1:
        check_parallel(base_values=base, targets=range(targets))
    return base if len(base) else np.zeros(1)


def tree_ensemble_regressor(
    *, aggregate_function: str = "SUM", n_targets: int = 1, post_transform: str = "NONE", **attributes: Any
) -> Ensemble:
    forest = forest_of_labelled_nodes(attributes, "target", n_targets, aggregate_function)
    return Ensemble(forest, _base_values(attributes, n_targets), post_transform)


def _tree_rows(site: ShapeSite) -> Dim:
    rows, features = rows_and_features(site)
    modes, used = site.attribute("nodes_modes"), site.attribute("nodes_featureids", ())
    if site.node.op_type != "TreeEnsemble":
        used = [feature for feature, mode in zip(used, modes, strict=True) if mode != "LEAF"]
    needed = max(used, default=-1) + 1
    site.require_nonnegative(features - needed, f"the trees read {needed} features, got {{}}", features)
    return rows


def _tree_regressor_shape(site: ShapeSite) -> None:
    site.output([_tree_rows(site), site.size(site.attribute("n_targets", 1))])


operator(
    "TreeEnsemble", ML, kernels={5: tree_ensemble}, factory=True, shape=_tree_regressor_shape, batch_axes=example_axis
)
operator(
    "TreeEnsembleRegressor",
    ML,
    kernels={1: tree_ensemble_regressor},
    factory=True,
    shape=_tree_regressor_shape,
    batch_axes=example_axis,
)


def tree_ensemble_classifier(
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> Ensemble:
    labels = class_labels(classlabels_int64s, classlabels_strings)
    forest = forest_of_labelled_nodes(attributes, "class", len(labels), "SUM")
    base, voted, weights = _base_values(attributes, len(labels)), np.unique(forest.vote_targets), forest.vote_weights
    if len(labels) == 2 and len(voted) == 1:
        # Converters write only the second class's score s. The first's is 1 - s for a probability, and otherwise -s.
        is_probability = post_transform in ("NONE", "PROBIT") and (weights >= 0).all()
        base = np.resize(base, 2)[voted] * [-1, 1] + [is_probability, 0]
        targets, weights = np.tile([0, 1], len(weights)), np.outer(weights, [-1, 1]).ravel()
        forest = replace(forest, vote_starts=2 * forest.vote_starts, vote_targets=targets, vote_weights=weights)
    return Ensemble(forest, base, post_transform, labels)


def _tree_classifier_shape(site: ShapeSite) -> None:
    output_labels_and_scores(site, _tree_rows(site), class_count(site))


operator(
    "TreeEnsembleClassifier",
    ML,
    kernels={1: tree_ensemble_classifier},
    factory=True,
    shape=_tree_classifier_shape,
    batch_axes=example_axis,
)
