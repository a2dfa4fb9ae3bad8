"""The three tree operators: a Forest, and what each makes of its scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.checks import check_parallel
from foxfire.kernels.common import check_choice
from foxfire.kernels.ml import ml_kernel
from foxfire.kernels.ml.forest import Forest, forest_of_indexed_nodes, forest_of_labelled_nodes, reals
from foxfire.kernels.ml.scores import TRANSFORMS, as_rows, class_labels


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


@ml_kernel("TreeEnsemble", since=5)
def tree_ensemble(*, post_transform: int = 0, **attributes: Any) -> Ensemble:
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    return Ensemble(forest_of_indexed_nodes(attributes), np.zeros(1), list(TRANSFORMS)[post_transform], dtype=None)


def _base_values(attributes: dict[str, Any], targets: int) -> Array:
    base = reals(attributes, "base_values")
    if len(base) > 1:
        check_parallel(base_values=base, targets=range(targets))
    return base if len(base) else np.zeros(1)


@ml_kernel("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    *, aggregate_function: str = "SUM", n_targets: int = 1, post_transform: str = "NONE", **attributes: Any
) -> Ensemble:
    forest = forest_of_labelled_nodes(attributes, "target", n_targets, aggregate_function)
    return Ensemble(forest, _base_values(attributes, n_targets), post_transform)


@ml_kernel("TreeEnsembleClassifier")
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
