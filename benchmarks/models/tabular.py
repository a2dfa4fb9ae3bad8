"""How each tabular model is fitted, on a seeded table, and converted with its converter's defaults."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxmltools
from lightgbm import LGBMClassifier
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import decomposition, ensemble, linear_model, preprocessing, svm
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

from benchmarks.models import Cases, Feed
from benchmarks.models.inputs import SENTENCES
from foxfire.dtypes import Array

_FITTED_ROWS, _ROWS, _FEATURES = 1500, 2500, 24
_OPSETS = {"": 21, "ai.onnx.ml": 3}

_rng = np.random.default_rng(0)
NUMBERS = _rng.standard_normal((_ROWS, _FEATURES), np.float32)
WITH_GAPS = np.where(_rng.random(NUMBERS.shape) < 0.05, np.float32(np.nan), NUMBERS)
CODES = np.floor(np.abs(NUMBERS) * 3)
AMOUNT = NUMBERS[:, :8].sum(1) + 2 * NUMBERS[:, 8] * NUMBERS[:, 9] + _rng.standard_normal(_ROWS)
TWO, THREE = (AMOUNT > 0).astype(np.int64), np.digitize(AMOUNT, [-1.5, 1.5])
NAMED = np.array(["low", "middle", "high"])[THREE]
TEXTS = np.array([" ".join(_rng.choice(" ".join(SENTENCES).split(), count)) for count in _rng.integers(5, 25, _ROWS)])


def _cases(columns: Feed) -> Cases:
    """Rows that the model has not seen."""
    return {f"r{rows}": {name: each[-rows:] for name, each in columns.items()} for rows in (1, 1000)}


def pipeline(path: Path, steps: list[Any], x: Array, y: Array, **options: Any) -> Cases:
    """`options` are the converter's, for the last step."""
    fitted = make_pipeline(*steps).fit(x[:_FITTED_ROWS], y[:_FITTED_ROWS])
    onnx.save(to_onnx(fitted, x[:1], options={id(steps[-1]): options}, target_opset=_OPSETS), path)
    return _cases({"X": x})


def mixed_columns(path: Path) -> Cases:
    """Numbers with gaps, and categories given as strings."""
    words = np.char.add("kind ", CODES[:, :4].astype(int).clip(max=6).astype(str))
    encoders = [
        ("numbers", make_pipeline(SimpleImputer(), preprocessing.StandardScaler()), list(range(_FEATURES))),
        ("one_hot", preprocessing.OneHotEncoder(handle_unknown="ignore"), [_FEATURES, _FEATURES + 1]),
        ("ordinal", preprocessing.OrdinalEncoder(), [_FEATURES + 2, _FEATURES + 3]),
    ]
    table = np.concatenate([WITH_GAPS.astype(object), words.astype(object)], 1)
    fitted = make_pipeline(ColumnTransformer(encoders), linear_model.LogisticRegression())
    fitted.fit(table[:_FITTED_ROWS], NAMED[:_FITTED_ROWS])
    types = [("numbers", data_types.FloatTensorType([None, _FEATURES]))]
    types += [(f"word{index}", data_types.StringTensorType([None, 1])) for index in range(4)]
    onnx.save(to_onnx(fitted, initial_types=types, target_opset=_OPSETS), path)
    return _cases({"numbers": WITH_GAPS} | {f"word{index}": words[:, [index]] for index in range(4)})


def word_counts(path: Path) -> Cases:
    counter = TfidfVectorizer(ngram_range=(1, 2), max_features=2000)
    fitted = make_pipeline(counter, linear_model.LogisticRegression()).fit(TEXTS[:_FITTED_ROWS], TWO[:_FITTED_ROWS])
    types, options = [("X", data_types.StringTensorType([None]))], {id(counter): {"locale": "C"}}
    onnx.save(to_onnx(fitted, initial_types=types, options=options, target_opset=_OPSETS), path)
    return _cases({"X": TEXTS})


def boosted(path: Path, model: Any, y: Array, convert: Callable[..., onnx.ModelProto]) -> Cases:
    model.fit(WITH_GAPS[:_FITTED_ROWS], y[:_FITTED_ROWS])
    onnx.save(convert(model, initial_types=[("X", FloatTensorType([None, _FEATURES]))]), path)
    return _cases({"X": WITH_GAPS})


def _of(*steps: Any, x: Array = NUMBERS, y: Array, **options: Any) -> Callable[[Path], Cases]:
    return partial(pipeline, steps=list(steps), x=x, y=y, **options)


_ENCODED = ColumnTransformer(
    [
        ("one_hot", preprocessing.OneHotEncoder(handle_unknown="ignore"), list(range(6))),
        ("scaled", preprocessing.MinMaxScaler(), list(range(6, _FEATURES))),
    ]
)
_TREES = {"n_estimators": 100, "random_state": 0, "n_jobs": 1}

RECIPES: dict[str, Callable[[Path], Cases]] = {
    "logistic": _of(
        SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression(), x=WITH_GAPS, y=THREE
    ),
    "one-hot-ridge": _of(_ENCODED, linear_model.Ridge(), x=CODES, y=AMOUNT),
    "mixed-columns": mixed_columns,
    "svc": _of(preprocessing.StandardScaler(), svm.SVC(probability=True, random_state=0), y=THREE),
    "svr": _of(preprocessing.RobustScaler(), decomposition.PCA(12), svm.SVR(), y=AMOUNT),
    "perceptron": _of(
        preprocessing.StandardScaler(), MLPClassifier((64, 32), max_iter=20, random_state=0), y=THREE, zipmap=False
    ),
    "random-forest": _of(ensemble.RandomForestClassifier(max_depth=8, **_TREES), y=NAMED),
    "tf-idf": word_counts,
    "xgboost": partial(boosted, model=XGBRegressor(**_TREES), y=AMOUNT, convert=onnxmltools.convert_xgboost),
    "lightgbm": partial(
        boosted, model=LGBMClassifier(verbose=-1, **_TREES), y=TWO, convert=onnxmltools.convert_lightgbm
    ),
}
