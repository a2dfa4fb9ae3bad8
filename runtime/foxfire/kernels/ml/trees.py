"""The three tree operators: a Forest, and what each makes of its scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.checks import check_parallel
from foxfire.kernels.common import check_choice
from foxfire.kernels.ml import ml_kernel
from foxfire.kernels.ml.forest import Forest, forest_of_indexed_nodes, forest_of_labelled_nodes, reals
from foxfire.kernels.ml.scores import TRANSFORMS, as_rows, both_signs, class_labels, score_transform


@dataclass(frozen=True)
class Ensemble:
    """`finish` gives the outputs from the forest's scores and the input. A backend may walk the forest itself."""

    forest: Forest
    finish: Callable[[Array, Array], Any]

    def __call__(self, x: Array) -> Any:
        return self.finish(self.forest.scores(as_rows(x)), x)


@ml_kernel("TreeEnsemble", since=5)
def tree_ensemble(*, post_transform: int = 0, **attributes: Any) -> Ensemble:
    check_choice("post_transform", post_transform, range(len(TRANSFORMS)))
    transform = score_transform(list(TRANSFORMS)[post_transform], None)
    return Ensemble(forest_of_indexed_nodes(attributes), lambda scores, x: transform(scores).astype(x.dtype))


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
    base, transform = _base_values(attributes, n_targets), score_transform(post_transform)
    return Ensemble(forest, lambda scores, x: transform(scores + base))


@ml_kernel("TreeEnsembleClassifier")
def tree_ensemble_classifier(
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **attributes: Any,
) -> Ensemble:
    labels, transform = class_labels(classlabels_int64s, classlabels_strings), score_transform(post_transform)
    forest = forest_of_labelled_nodes(attributes, "class", len(labels), "SUM")
    base, voted = _base_values(attributes, len(labels)), np.unique(forest.vote_targets)
    # With two classes, converters write one score, which is the second's: a probability or a margin.
    one_score = len(labels) == 2 and len(voted) == 1
    is_probability = post_transform in ("NONE", "PROBIT") and (forest.vote_weights >= 0).all()

    def finish(scores: Array, x: Array) -> tuple[Array, Array]:
        scores = scores + base
        if one_score:
            scores = both_signs(scores[:, voted])
            scores[:, 0] += is_probability
        return labels[scores.astype(np.float32).argmax(1)], transform(scores)

    return Ensemble(forest, finish)
