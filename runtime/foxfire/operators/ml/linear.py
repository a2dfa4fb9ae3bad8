"""Linear models and support vector machines. They compute in float64."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import Dim
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise.activations import sigmoid
from foxfire.operators.kit.arrays import check_choice
from foxfire.operators.kit.axes import example_axis
from foxfire.operators.kit.checks import check_parallel, check_shape
from foxfire.operators.kit.shapes import ShapeSite, rows_and_features
from foxfire.operators.ml.scores import (
    TRANSFORMS,
    as_matrix,
    as_rows,
    attribute_length,
    both_signs,
    class_count,
    class_labels,
    output_labels_and_scores,
    transformed,
)
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import ML, operator

LEAST_PROBABILITY = 1e-7
# Where libsvm stops to couple probabilities: at this error over the number of classes, or after so many rounds.
COUPLING_ERROR, COUPLING_ROUNDS = 0.005, 100


def _products(x: Array, vectors: Array) -> Array:
    rows = as_rows(x)
    check_shape("X", rows, None, vectors.shape[1])
    return matmul(rows.astype(np.float64), vectors.T)


@dataclass(frozen=True)
class LinearModel:
    """The transform of a score for each row of `weights`. A classifier, which has `labels`, first gives the winner."""

    weights: Array
    offsets: Array
    transform: str
    labels: Array | None = None

    def __post_init__(self) -> None:
        check_choice("post_transform", self.transform, TRANSFORMS)
        check_parallel(intercepts=self.offsets, targets=self.weights)

    def scores(self, x: Array) -> Array:
        return _products(x, self.weights) + self.offsets

    def __call__(self, x: Array) -> Array | tuple[Array, Array]:
        scores = self.scores(x)
        y = transformed(self.transform, scores)
        return y if self.labels is None else (self.labels[scores.argmax(1)], y)


def linear_regressor(
    *, coefficients: Sequence[float], intercepts: Sequence[float] = (), post_transform: str = "NONE", targets: int = 1
) -> LinearModel:
    weights = as_matrix("coefficients", coefficients, targets)
    return LinearModel(weights, np.array(intercepts or [0.0] * targets), post_transform)


def _rows(site: ShapeSite, numbers: str, vectors: int) -> Dim:
    """The input's rows, each as long as one of the `vectors` that the attribute `numbers` holds."""
    rows, features = rows_and_features(site)
    site.equal(features, attribute_length(site, numbers) // vectors, "the input's and the model's features")
    return rows


def _linear_regressor_shape(site: ShapeSite) -> None:
    targets = site.attribute("targets", 1)
    site.output([_rows(site, "coefficients", targets), site.size(targets)])


operator(
    "LinearRegressor",
    ML,
    kernels={1: linear_regressor},
    factory=True,
    shape=_linear_regressor_shape,
    batch_axes=example_axis,
)


def linear_classifier(
    *,
    coefficients: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    intercepts: Sequence[float] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> LinearModel:
    labels = class_labels(classlabels_ints, classlabels_strings)
    has_one_margin = len(labels) == 2 and len(intercepts) == 1
    weights = as_matrix("coefficients", coefficients, 1 if has_one_margin else len(labels))
    offsets = np.array(intercepts or [0.0] * len(labels))
    if has_one_margin:
        weights, offsets = np.concatenate([-weights, weights]), np.concatenate([-offsets, offsets])
    return LinearModel(weights, offsets, post_transform, labels)


def _linear_classifier_shape(site: ShapeSite) -> None:
    one_margin = class_count(site) == 2 and attribute_length(site, "intercepts") == 1
    output_labels_and_scores(
        site, _rows(site, "coefficients", 1 if one_margin else class_count(site)), class_count(site)
    )


operator(
    "LinearClassifier",
    ML,
    kernels={1: linear_classifier},
    factory=True,
    shape=_linear_classifier_shape,
    batch_axes=example_axis,
)


@dataclass(frozen=True)
class Similarity:
    """The kernel function between each row and each support vector."""

    vectors: Array
    kind: str
    gamma: float
    offset: float
    degree: float

    def __call__(self, x: Array) -> Array:
        products = _products(x, self.vectors)
        if self.kind == "RBF":
            own = np.square(as_rows(x), dtype=np.float64).sum(1, keepdims=True)
            distances = np.where(np.isinf(own), own, own - 2 * products + np.square(self.vectors).sum(1))
            return np.exp(-self.gamma * np.maximum(distances, 0))
        if self.kind == "LINEAR":
            return products
        scaled = self.gamma * products + self.offset
        return scaled**self.degree if self.kind == "POLY" else np.tanh(scaled)


def _similarity(vectors: Sequence[float], count: int, kernel_type: str, kernel_params: Sequence[float]) -> Similarity:
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = kernel_params or (0, 0, 0)
    return Similarity(as_matrix("support_vectors", vectors, count), kernel_type, gamma, offset, degree)


@dataclass(frozen=True)
class SvmRegressor:
    """A linear model of the similarities, or without them of the features. `one_class` keeps only a score's sign."""

    similarity: Similarity | None
    linear: LinearModel
    one_class: bool

    def __call__(self, x: Array) -> Array:
        scores = self.linear.scores(self.similarity(x) if self.similarity else x)
        return transformed(self.linear.transform, np.where(scores > 0, 1.0, -1.0) if self.one_class else scores)


def svm_regressor(
    *,
    coefficients: Sequence[float],
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> SvmRegressor:
    linear = linear_regressor(coefficients=coefficients, intercepts=rho, post_transform=post_transform)
    similarity = _similarity(support_vectors, n_supports, kernel_type, kernel_params) if n_supports else None
    return SvmRegressor(similarity, linear, bool(one_class))


def _svm_regressor_shape(site: ShapeSite) -> None:
    vectors = site.attribute("n_supports", 0)
    site.output([_rows(site, "support_vectors", vectors) if vectors else _rows(site, "coefficients", 1), 1])


operator(
    "SVMRegressor", ML, kernels={1: svm_regressor}, factory=True, shape=_svm_regressor_shape, batch_axes=example_axis
)


def _couple(wins: Array) -> Array:
    """Class probabilities from wins[row, i, j], the probability that i beats j.

    This is the second method of Wu, Lin and Weng (2004). It stops where libsvm does, to give the same numbers.
    """
    rows, classes, _ = wins.shape
    q = -wins * wins.swapaxes(1, 2)
    q[:, np.arange(classes), np.arange(classes)] = np.square(wins).sum(1)
    result, unsettled = np.full((rows, classes), 1 / classes), np.arange(rows)
    for _ in range(max(COUPLING_ROUNDS, classes)):
        p = result[unsettled]
        qp = np.einsum("rij,rj->ri", q, p)
        moving = np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= COUPLING_ERROR / classes
        unsettled, p, q = unsettled[moving], p[moving], q[moving]
        if not len(unsettled):
            break
        for i in range(classes):
            qp = np.einsum("rij,rj->ri", q, p)
            p[:, i] += ((p * qp).sum(1) - qp[:, i]) / q[:, i, i]
            p /= p.sum(1, keepdims=True)
        result[unsettled] = p
    return result


@dataclass(frozen=True)
class SvmClassifier:
    """Each pair of classes has a margin, which favours the first, and the class that wins most pairs is chosen.

    `owned` are each class's support vectors, and `duals[j]` weighs them against the j-th of the other classes.
    With `slopes` and `shifts`, which turn margins into chances, the scores are the classes' probabilities.
    """

    similarity: Similarity
    owned: list[slice]
    duals: Array
    offsets: Array
    slopes: Array
    shifts: Array
    transform: str
    labels: Array

    def by_pair(self, rows: Array) -> Array:
        """For rows of one number for each support vector, each pair's weighted sum."""
        first, second = np.triu_indices(len(self.labels), 1)
        shares = np.stack([rows[:, own] @ self.duals[:, own].T for own in self.owned], 1)
        return shares[:, first, second - 1] + shares[:, second, first]

    def __call__(self, x: Array) -> tuple[Array, Array]:
        similar, classes = self.similarity(x), len(self.labels)
        check_tensor_size((len(similar), classes, classes), 8)
        margins = self.by_pair(similar) + self.offsets
        if self.slopes.size:
            chances = sigmoid(-(margins * self.slopes + self.shifts))
            scores = _couple(_contests(np.clip(chances, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY), classes))
        else:
            scores = both_signs(margins) if classes == 2 else margins
        return self.labels[_contests(margins > 0, classes).sum(2).argmax(1)], transformed(self.transform, scores)


def _contests(chances: Array, classes: int) -> Array:
    first, second = np.triu_indices(classes, 1)
    wins = np.zeros((len(chances), classes, classes))
    wins[:, first, second], wins[:, second, first] = chances, 1.0 - chances
    return wins


def svm_classifier(
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> LinearModel | SvmClassifier:
    check_choice("post_transform", post_transform, TRANSFORMS)
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes = len(labels)
    if not sum(vectors_per_class):
        return linear_classifier(
            coefficients=coefficients,
            classlabels_ints=classlabels_ints,
            classlabels_strings=classlabels_strings,
            intercepts=list(rho[:1]) * classes,
            post_transform=post_transform,
        )
    check_parallel(labels=labels, vectors_per_class=vectors_per_class)
    check_parallel(prob_a=prob_a, prob_b=prob_b)
    pairs = classes * (classes - 1) // 2
    if (
        len(rho) != pairs
        or len(prob_a) not in (0, pairs)
        or len(coefficients) != (classes - 1) * sum(vectors_per_class)
    ):
        raise FoxfireError(Status.INVALID_MODEL, f"rho, prob_a or coefficients do not fit {classes} classes")
    return SvmClassifier(
        _similarity(support_vectors, sum(vectors_per_class), kernel_type, kernel_params),
        [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(vectors_per_class)])],
        as_matrix("coefficients", coefficients, classes - 1),
        np.array(rho),
        np.array(prob_a),
        np.array(prob_b),
        post_transform,
        labels,
    )


def _svm_classifier_shape(site: ShapeSite) -> None:
    classes, vectors = class_count(site), sum(site.attribute("vectors_per_class", ()))
    rows = _rows(site, "support_vectors", vectors) if vectors else _rows(site, "coefficients", classes)
    by_pair = vectors and classes != 2 and not site.attribute("prob_a")
    output_labels_and_scores(site, rows, classes * (classes - 1) // 2 if by_pair else classes)


operator(
    "SVMClassifier", ML, kernels={1: svm_classifier}, factory=True, shape=_svm_classifier_shape, batch_axes=example_axis
)
