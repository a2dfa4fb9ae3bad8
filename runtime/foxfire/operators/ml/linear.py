"""Linear models and support vector machines. They compute in float64."""

import itertools
from collections.abc import Sequence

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
    Classifier,
    Transform,
    as_matrix,
    as_rows,
    attribute_length,
    both_signs,
    class_count,
    class_labels,
    output_labels_and_scores,
    score_transform,
)
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import ML, operator

_LEAST_PROBABILITY = 1e-7


def _products(x: Array, vectors: Array) -> Array:
    rows = as_rows(x)
    check_shape("X", rows, None, vectors.shape[1])
    return matmul(rows.astype(np.float64), vectors.T)


def _affine(coefficients: Sequence[float], intercepts: Sequence[float], count: int) -> Transform:
    weights = as_matrix("coefficients", coefficients, count)
    offsets = np.array(intercepts or [0.0] * count)
    check_parallel(intercepts=offsets, targets=weights)
    return lambda x: _products(x, weights) + offsets


def linear_regressor(
    *, coefficients: Sequence[float], intercepts: Sequence[float] = (), post_transform: str = "NONE", targets: int = 1
) -> Transform:
    score, finish = _affine(coefficients, intercepts, targets), score_transform(post_transform)
    return lambda x: finish(score(x))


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
) -> Classifier:
    labels, finish = class_labels(classlabels_ints, classlabels_strings), score_transform(post_transform)
    one_margin = len(labels) == 2 and len(intercepts) == 1
    score = _affine(coefficients, intercepts, 1 if one_margin else len(labels))

    def classify(x: Array) -> tuple[Array, Array]:
        scores = both_signs(score(x)) if one_margin else score(x)
        return labels[scores.argmax(1)], finish(scores)

    return classify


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


def _similarity(vectors: Array, kernel_type: str, kernel_params: Sequence[float]) -> Transform:
    """The kernel function between each row and each support vector."""
    check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    gamma, offset, degree = kernel_params or (0, 0, 0)
    squares = np.square(vectors).sum(1)

    def similarity(x: Array) -> Array:
        products = _products(x, vectors)
        if kernel_type == "RBF":
            own = np.square(as_rows(x), dtype=np.float64).sum(1, keepdims=True)
            return np.exp(-gamma * np.maximum(own - 2 * products + squares, 0))
        if kernel_type == "LINEAR":
            return products
        return (gamma * products + offset) ** degree if kernel_type == "POLY" else np.tanh(gamma * products + offset)

    return similarity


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
) -> Transform:
    score, finish = _affine(coefficients, rho, 1), score_transform(post_transform)
    features: Transform = as_rows
    if n_supports:
        features = _similarity(as_matrix("support_vectors", support_vectors, n_supports), kernel_type, kernel_params)

    def regress(x: Array) -> Array:
        scores = score(features(x))
        return finish(np.where(scores > 0, 1.0, -1.0) if one_class else scores)

    return regress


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
    for _ in range(max(100, classes)):
        p = result[unsettled]
        qp = np.einsum("rij,rj->ri", q, p)
        moving = np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= 0.005 / classes
        unsettled, p, q = unsettled[moving], p[moving], q[moving]
        if not len(unsettled):
            break
        for i in range(classes):
            qp = np.einsum("rij,rj->ri", q, p)
            p[:, i] += ((p * qp).sum(1) - qp[:, i]) / q[:, i, i]
            p /= p.sum(1, keepdims=True)
        result[unsettled] = p
    return result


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
) -> Classifier:
    labels, finish = class_labels(classlabels_ints, classlabels_strings), score_transform(post_transform)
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
    vectors = as_matrix("support_vectors", support_vectors, sum(vectors_per_class))
    similarity, duals = (
        _similarity(vectors, kernel_type, kernel_params),
        as_matrix("coefficients", coefficients, classes - 1),
    )
    owned = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(vectors_per_class)])]
    first, second = np.triu_indices(classes, 1)

    def classify(x: Array) -> tuple[Array, Array]:
        similar = similarity(x)
        check_tensor_size((len(similar), classes, classes), 8)
        # shares[row, i, j] comes from class i's vectors, against the j-th of the other classes.
        shares = np.stack([similar[:, own] @ duals[:, own].T for own in owned], 1)
        margins = shares[:, first, second - 1] + shares[:, second, first] + rho

        def contests(chances: Array) -> Array:
            wins = np.zeros((len(margins), classes, classes))
            wins[:, first, second], wins[:, second, first] = chances, 1.0 - chances
            return wins

        if prob_a:
            chances = np.clip(sigmoid(-(margins * prob_a + prob_b)), _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
            scores = _couple(contests(chances))
        else:
            scores = both_signs(margins) if classes == 2 else margins
        return labels[contests(margins > 0).sum(2).argmax(1)], finish(scores)

    return classify


def _svm_classifier_shape(site: ShapeSite) -> None:
    classes, vectors = class_count(site), sum(site.attribute("vectors_per_class", ()))
    rows = _rows(site, "support_vectors", vectors) if vectors else _rows(site, "coefficients", classes)
    by_pair = vectors and classes != 2 and not site.attribute("prob_a")
    output_labels_and_scores(site, rows, classes * (classes - 1) // 2 if by_pair else classes)


operator(
    "SVMClassifier", ML, kernels={1: svm_classifier}, factory=True, shape=_svm_classifier_shape, batch_axes=example_axis
)
