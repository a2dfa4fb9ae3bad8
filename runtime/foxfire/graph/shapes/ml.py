"""Rules for ai.onnx.ml, and for the text operators that its converters use."""

import onnx_ir as ir

from foxfire.graph.shapes.site import Site, UnknownError, rule
from foxfire.graph.symbolic import Dim, product

_DOMAIN = "ai.onnx.ml"
_FLOAT, _INT64, _STRING = ir.DataType.FLOAT, ir.DataType.INT64, ir.DataType.STRING


def _examples(site: Site, index: int = 0) -> tuple[Dim, Dim]:
    """The numbers of rows and features. An input of one axis is one row."""
    shape = site.shape(index, 1 if len(site.shape(index)) == 1 else 2)
    return product(shape[:-1]), shape[-1]


def _count(site: Site, *names: str) -> int:
    return sum(len(site.attribute(name, ())) for name in names)


def _rows(site: Site, numbers: str, vectors: int) -> Dim:
    """The input's rows, each as long as one of the `vectors` that the attribute `numbers` holds."""
    rows, features = _examples(site)
    site.equal(features, _count(site, numbers) // vectors, "the input's and the model's features")
    return rows


def _tree_rows(site: Site) -> Dim:
    rows, features = _examples(site)
    modes, used = site.attribute("nodes_modes"), site.attribute("nodes_featureids", ())
    if site.node.op_type != "TreeEnsemble":
        used = [feature for feature, mode in zip(used, modes, strict=True) if mode != "LEAF"]
    needed = max(used, default=-1) + 1
    site.require_nonnegative(features - needed, f"the trees read {needed} features, got {{}}", features)
    return rows


def _classes(site: Site) -> int:
    return _count(site, "classlabels_ints", "classlabels_int64s", "classlabels_strings")


def _classify(site: Site, rows: Dim, scores: int) -> None:
    site.output([rows], dtype=_STRING if site.attribute("classlabels_strings") else _INT64)
    site.output([rows, scores], dtype=_FLOAT)


@rule("LinearClassifier", _DOMAIN)
def linear_classifier(site: Site) -> None:
    one_margin = _classes(site) == 2 and _count(site, "intercepts") == 1
    _classify(site, _rows(site, "coefficients", 1 if one_margin else _classes(site)), _classes(site))


@rule("SVMClassifier", _DOMAIN)
def svm_classifier(site: Site) -> None:
    classes, vectors = _classes(site), sum(site.attribute("vectors_per_class", ()))
    rows = _rows(site, "support_vectors", vectors) if vectors else _rows(site, "coefficients", classes)
    by_pair = vectors and classes != 2 and not site.attribute("prob_a")
    _classify(site, rows, classes * (classes - 1) // 2 if by_pair else classes)


@rule("TreeEnsembleClassifier", _DOMAIN)
def tree_classifier(site: Site) -> None:
    _classify(site, _tree_rows(site), _classes(site))


@rule("LinearRegressor", _DOMAIN)
def linear_regressor(site: Site) -> None:
    targets = site.attribute("targets", 1)
    site.output([_rows(site, "coefficients", targets), site.size(targets)])


@rule("SVMRegressor", _DOMAIN)
def svm_regressor(site: Site) -> None:
    vectors = site.attribute("n_supports", 0)
    site.output([_rows(site, "support_vectors", vectors) if vectors else _rows(site, "coefficients", 1), 1])


@rule("TreeEnsemble TreeEnsembleRegressor", _DOMAIN)
def tree_regressor(site: Site) -> None:
    site.output([_tree_rows(site), site.size(site.attribute("n_targets", 1))])


@rule("Binarizer Scaler Imputer", _DOMAIN)
def by_feature(site: Site) -> None:
    for name in ("offset", "scale", "imputed_value_floats", "imputed_value_int64s"):
        if _count(site, name) > 1:
            site.equal(site.shape(0, min_rank=1)[-1], _count(site, name), f"the features and the length of {name}")
    site.output(site.shape(0))


@rule("Normalizer", _DOMAIN)
def normalizer(site: Site) -> None:
    _examples(site)
    site.output(site.shape(0))


@rule("LabelEncoder CategoryMapper", _DOMAIN)
def encoder(site: Site) -> None:
    listed = {"values_strings": _STRING, "values_int64s": _INT64, "values_floats": _FLOAT}
    dtypes = [dtype for name, dtype in listed.items() if name in site.node.attributes]
    if (values := site.attribute("values_tensor")) is not None:
        dtypes.append(values.dtype)
    if not dtypes and site.info(0).dtype is None:
        raise UnknownError
    site.output(site.shape(0), dtype=dtypes[0] if dtypes else _INT64 if site.info(0).dtype == _STRING else _STRING)


@rule("OneHotEncoder", _DOMAIN)
def one_hot_encoder(site: Site) -> None:
    site.output([*site.shape(0), _count(site, "cats_int64s", "cats_strings")])


@rule("ArrayFeatureExtractor", _DOMAIN)
def feature_extractor(site: Site) -> None:
    site.output([*(site.shape(0)[:-1] or (1,)), product(site.shape(1))])


@rule("FeatureVectorizer", _DOMAIN)
def feature_vectorizer(site: Site) -> None:
    blocks = [_examples(site, index) for index in range(len(site.inputs))]
    for rows, _ in blocks:
        site.equal(rows, blocks[0][0], "the inputs' rows")
    widths = site.attribute("inputdimensions") or [width for _, width in blocks]
    site.output([blocks[0][0], sum(map(site.size, widths))])


@rule("TfIdfVectorizer")
def tf_idf(site: Site) -> None:
    _examples(site)
    site.output([*site.shape(0)[:-1], site.size(max(site.attribute("ngram_indexes")) + 1)])
