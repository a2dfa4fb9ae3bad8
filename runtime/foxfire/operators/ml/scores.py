"""What regressors and classifiers share: rows of features, labels, and the transforms of scores."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module
from foxfire.graph.symbolic import Dim
from foxfire.operators.elementwise.activations import sigmoid
from foxfire.operators.kit.checks import check_rank
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.softmax import softmax

Transform: TypeAlias = Callable[[Array], Array]


def _softmax_of_nonzero(scores: Array) -> Array:
    counted = np.abs(scores) > 1e-7
    return np.where(counted, softmax(np.where(counted, scores, -np.inf)), 0)


def _probit(scores: Array) -> Array:
    return import_module("scipy.special").ndtri(scores)


# In the order of TreeEnsemble's numbers for them.
TRANSFORMS: dict[str, Transform] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": softmax,
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_of_nonzero,
    "PROBIT": _probit,
}


def transformed(name: str, scores: Array) -> Array:
    return np.asarray(TRANSFORMS[name](scores), np.float32)


def class_labels(integers: Sequence[int], strings: Sequence[str]) -> Array:
    if bool(integers) == bool(strings):
        raise FoxfireError(Status.INVALID_MODEL, "expected a list of either integers or strings, and not of both")
    return np.array(strings, object) if strings else np.array(integers, np.int64)


def as_rows(x: Array) -> Array:
    check_rank("X", x, 1, 2)
    return x if x.ndim == 2 else x[None]


def as_matrix(name: str, values: Sequence[float], rows: int) -> Array:
    if rows < 1 or len(values) % rows:
        raise FoxfireError(Status.INVALID_MODEL, f"{name} has {len(values)} elements, which do not form {rows} rows")
    return np.array(values, np.float64).reshape(rows, len(values) // rows)


def both_signs(margins: Array) -> Array:
    """The scores of two classes, from one column that favours the second."""
    return np.concatenate([-margins, margins], 1)


def attribute_length(site: ShapeSite, *names: str) -> int:
    return sum(len(site.attribute(name, ())) for name in names)


def class_count(site: ShapeSite) -> int:
    return attribute_length(site, "classlabels_ints", "classlabels_int64s", "classlabels_strings")


def output_labels_and_scores(site: ShapeSite, rows: Dim, scores: int) -> None:
    site.output([rows], dtype=ir.DataType.STRING if site.attribute("classlabels_strings") else ir.DataType.INT64)
    site.output([rows, scores], dtype=ir.DataType.FLOAT)
