"""Pipelines that scikit-learn fits and skl2onnx converts."""

import functools
import itertools

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import cluster, decomposition, ensemble, linear_model, naive_bayes, neighbors, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

import foxfire
from foxfire.backends.cpu import CpuBackend
from foxfire.backends.cpu.machine.target import host_target
from foxfire.compiler.ir.steps import Emulation, Step
from foxfire.graph.loader import load
from foxfire.passes import optimize
from tests.support.oracle import assert_model_matches, normal

pytestmark = pytest.mark.filterwarnings("ignore")

X = normal(150, 5)
GAPS = np.where(normal(150, 5, seed=1) > 1.3, np.float32(np.nan), X)
CODES = np.floor(np.abs(X) * 2)
REAL = X[:, 0] * X[:, 1] + X[:, 2] + normal(150) / 4
TWO, THREE = (REAL > 0).astype(int), np.array(["low", "mid", "high"])[np.digitize(REAL, [-0.5, 0.5])]
TEXTS = np.array(
    ["The cat sat, on the mat.", "žlutý kůň úpěl", "a dog and the cat", "", "dogs chase the CAT's tail"] * 30, object
)
FEW = {"n_estimators": 8, "random_state": 0}
ENCODER = ColumnTransformer(
    [("a", preprocessing.OneHotEncoder(handle_unknown="ignore"), [0, 1]), ("b", preprocessing.MinMaxScaler(), [2])]
)

PIPELINES = {
    "imputed logistic regression": (
        [SimpleImputer(), preprocessing.StandardScaler(), linear_model.LogisticRegression()],
        GAPS,
        THREE,
    ),
    "binary logistic regression": ([preprocessing.Normalizer(), linear_model.LogisticRegression()], X, TWO),
    "encoded ridge": ([ENCODER, linear_model.Ridge()], CODES, REAL),
    "ordinal codes": ([preprocessing.OrdinalEncoder(), naive_bayes.MultinomialNB()], CODES, THREE),
    "random forest": ([ensemble.RandomForestClassifier(**FEW)], X, THREE),
    "binary forest": ([ensemble.ExtraTreesClassifier(max_depth=4, **FEW)], X, TWO),
    "forest of two targets": ([ensemble.RandomForestRegressor(**FEW)], X, X[:, :2]),
    "boosting": ([ensemble.GradientBoostingClassifier(**FEW)], X, THREE),
    "binary boosting": ([ensemble.GradientBoostingClassifier(**FEW)], X, TWO),
    "boosted regression": ([ensemble.GradientBoostingRegressor(**FEW)], X, REAL),
    "adaboost": ([ensemble.AdaBoostClassifier(**FEW)], X, THREE),
    "isolation forest": ([ensemble.IsolationForest(n_estimators=3, random_state=0)], X, None),
    "support vectors": ([svm.SVC()], X, THREE),
    "binary support vectors": ([svm.SVC(kernel="poly")], X, TWO),
    "coupled probabilities": ([svm.SVC(probability=True, random_state=0)], X, THREE),
    "binary probabilities": ([svm.NuSVC(probability=True, random_state=0)], X, TWO),
    "support vector regression": ([decomposition.PCA(3), svm.SVR()], X, REAL),
    "one class": ([svm.OneClassSVM()], X, None),
    "calibrated": ([CalibratedClassifierCV(svm.LinearSVC(), cv=2)], X, TWO),
    "neighbours": ([neighbors.KNeighborsClassifier(3)], X, THREE),
    "neighbours by a scan": ([neighbors.KNeighborsRegressor(3)], X, REAL),
    "polynomial": ([preprocessing.PolynomialFeatures(), linear_model.Ridge()], X, REAL),
    "clusters": ([preprocessing.KBinsDiscretizer(3, encode="ordinal"), cluster.KMeans(3, random_state=0)], X, None),
    "perceptron": ([preprocessing.Binarizer(), MLPClassifier(4, max_iter=5, random_state=0)], X, THREE),
    "words": ([TfidfVectorizer(ngram_range=(1, 2)), linear_model.LogisticRegression()], TEXTS, THREE),
    "stop words": ([CountVectorizer(stop_words=["the", "and"], binary=True)], TEXTS, None),
    "characters": ([CountVectorizer(analyzer="char", ngram_range=(1, 3))], TEXTS, None),
    "hashing": ([FeatureHasher(16, input_type="string", dtype=np.float32)], TEXTS.reshape(-1, 3), None),
}
OPTIONS = {
    "neighbours": {"optim": "cdist"},
    "words": {"locale": "C"},
    "stop words": {"locale": "C"},
    "characters": {"locale": "C"},
}


@functools.cache
def converted(name):
    steps, x, y = PIPELINES[name]
    pipeline = make_pipeline(*steps).fit(x, y)
    types = [("X", StringTensorType([None, *x.shape[1:]]))] if x.dtype == object else None
    options = {id(steps[0]): OPTIONS[name]} if name in OPTIONS else None
    return to_onnx(pipeline, x[:1], initial_types=types, options=options, target_opset={"": 21, "ai.onnx.ml": 3})


@pytest.mark.parametrize("name", ["encoded ridge", "polynomial", "support vector regression", "neighbours by a scan"])
def test_a_numeric_pipeline_is_native_throughout(name):
    assert foxfire.check(converted(name)).status == foxfire.Status.SUCCESS


def test_the_strings_of_a_pipeline_do_not_cut_its_steps_apart():
    columns = [("scaled", preprocessing.StandardScaler(), [0]), ("coded", preprocessing.OneHotEncoder(), [1])]
    table = np.stack([X[:, 0].astype(object), THREE.astype(object)], 1)
    pipeline = make_pipeline(ColumnTransformer(columns), linear_model.LogisticRegression()).fit(table, THREE)
    types = [("number", FloatTensorType([None, 1])), ("word", StringTensorType([None, 1]))]
    model = to_onnx(pipeline, initial_types=types)
    assert_model_matches(model, {"number": X[:, :1], "word": table[:, 1:]}, "cpu", tolerance=1e-4)
    items = CpuBackend(host_target(), 1).lower(optimize(load(model))).items
    kinds = [type(item) for item in items if isinstance(item, Step | Emulation)]
    assert [kind for kind, _ in itertools.groupby(kinds)] == [Emulation, Step, Emulation]


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines(backend, name):
    x = PIPELINES[name][1]
    unseen = x[:39] if x.dtype == object or x is CODES else x[:39] + normal(39, 5) / 8
    assert_model_matches(converted(name), {"X": unseen}, backend, tolerance=1e-4)
