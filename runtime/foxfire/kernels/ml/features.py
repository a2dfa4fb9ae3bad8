"""Operators that encode, scale and arrange features."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.kernels.checks import check_parallel, check_range, check_shape
from foxfire.kernels.common import check_choice, full, invalid_value, mismatch, zero_of
from foxfire.kernels.ml import ml_kernel
from foxfire.kernels.ml.scores import Transform, as_rows, class_labels
from foxfire.kernels.text import each_of, look_up

_ATTRIBUTE_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULTS = {"O": ("default_string", "_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}


def _finder(keys: Array) -> Transform:
    """The function from elements to their places in `keys`, or -1. NaN finds NaN, and the last of equal keys wins."""
    if keys.dtype == object or not keys.size:
        places = {key: place for place, key in enumerate(keys.tolist())}
        return lambda x: look_up(places, x)
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]

    def find(x: Array) -> Array:
        nearest = np.searchsorted(ordered, x, "right") - 1
        found = ordered[nearest]
        return np.where((found == x) | ((found != found) & (x != x)), order[nearest], -1)

    return find


def _mapping(keys: Array, values: Array, attributes: dict[str, Any]) -> Transform:
    check_parallel(keys=keys, values=values)
    default = attributes.get("default_tensor", attributes.get(*_DEFAULTS[values.dtype.kind]))
    find, table = _finder(keys), np.concatenate([values, np.array(default, values.dtype).reshape(1)])

    def apply(x: Array) -> Array:
        if (x.dtype == object) != (keys.dtype == object):
            raise FoxfireError(Status.MISMATCHING_DATATYPE, "the input and the keys must both be strings, or neither")
        return table[find(x).ravel()].reshape(x.shape)

    return apply


def _listed(attributes: dict[str, Any], role: str) -> Array:
    given = [suffix for suffix in _ATTRIBUTE_TYPES if f"{role}_{suffix}" in attributes]
    if len(given) != 1:
        raise FoxfireError(Status.INVALID_MODEL, f"expected one {role}_* attribute, got {len(given)}")
    return np.array(attributes[f"{role}_{given[0]}"], _ATTRIBUTE_TYPES[given[0]]).ravel()


@ml_kernel("LabelEncoder", since=2)
def label_encoder(**attributes: Any) -> Transform:
    return _mapping(_listed(attributes, "keys"), _listed(attributes, "values"), attributes)


@ml_kernel("CategoryMapper")
def category_mapper(*, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), **defaults: Any) -> Transform:
    integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    encode, decode = _mapping(strings, integers, defaults), _mapping(integers, strings, defaults)
    return lambda x: encode(x) if x.dtype == object else decode(x)


@ml_kernel("LabelEncoder")
def label_encoder_by_place(*, classes_strings: Sequence[str] = (), **defaults: Any) -> Transform:
    return category_mapper(cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


@ml_kernel("OneHotEncoder")
def one_hot_encoder(*, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1) -> Transform:
    categories = class_labels(cats_int64s, cats_strings)
    find = _finder(categories)

    def encode(x: Array) -> Array:
        y = full((x.size, len(categories)), 0, np.dtype(np.float32))
        places = find(x.ravel() if x.dtype == object else x.astype(np.int64).ravel())
        known = places >= 0
        if not zeros and not known.all():
            raise invalid_value(f"{x.ravel()[~known].tolist()[0]!r} is not a known category")
        y[known, places[known]] = 1
        return y.reshape(*x.shape, len(categories))

    return encode


@ml_kernel("ArrayFeatureExtractor", factory=False)
def array_feature_extractor(x: Array, indices: Array) -> Array:
    rows = np.atleast_2d(x)
    y = full((*rows.shape[:-1], indices.size), zero_of(x.dtype), x.dtype)
    return rows.take(check_range("index", indices.ravel(), rows.shape[-1]), -1, out=y)


@ml_kernel("Binarizer", factory=False)
def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return np.asarray(x > threshold).astype(x.dtype)


def _per_feature(name: str, values: Array, x: Array) -> Array:
    if values.size != 1 and values.shape != x.shape[-1:]:
        raise mismatch(f"{name} has {values.size} elements, which does not fit an input of shape {list(x.shape)}")
    return values


@ml_kernel("Imputer")
def imputer(
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Transform:
    values = np.array(imputed_value_floats or imputed_value_int64s)
    replaced = replaced_value_float if imputed_value_floats else replaced_value_int64

    def impute(x: Array) -> Array:
        missing = np.isnan(x) if np.isnan(replaced) else x == replaced
        return np.where(missing, _per_feature("the list of imputed values", values, x).astype(x.dtype), x)

    return impute


@ml_kernel("Scaler")
def scaler(*, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Transform:
    offsets, scales = np.array(offset, np.float32), np.array(scale, np.float32)
    return lambda x: ((x - _per_feature("offset", offsets, x)) * _per_feature("scale", scales, x)).astype(np.float32)


@ml_kernel("Normalizer", factory=False)
def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = as_rows(x).astype(np.float64)
    sizes = rows.max(1, initial=-np.inf) if norm == "MAX" else np.linalg.norm(rows, int(norm[1]), 1)
    return (rows / np.where(sizes == 0, 1, sizes)[:, None]).astype(np.float32).reshape(x.shape)


@ml_kernel("FeatureVectorizer", factory=False)
def feature_vectorizer(*inputs: Array, inputdimensions: Sequence[int] = ()) -> Array:
    """Each input is cut or padded with zeros to its stated width."""
    blocks = [as_rows(x) for x in inputs]
    widths = inputdimensions or [block.shape[1] for block in blocks]
    check_parallel(inputs=inputs, inputdimensions=widths)
    y, start = full((len(blocks[0]), sum(widths)), 0, np.dtype(np.float32)), 0
    for block, width in zip(blocks, widths, strict=True):
        check_shape("an input", block, len(y), None)
        y[:, start : start + min(width, block.shape[1])] = block[:, :width]
        start += width
    return y


def _map_values(mapping: dict[Any, Any]) -> Array:
    """Python's floats stand for float32, which is what maps of the standard's converters hold."""
    values = [each[()] if isinstance(each, np.ndarray) else each for each in mapping.values()]
    first = values[0] if values else 0.0
    return np.array(values, object if isinstance(first, str) else np.float32 if type(first) is float else None)


@ml_kernel("DictVectorizer")
def dict_vectorizer(
    *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Callable[[dict[Any, Any]], Array]:
    vocabulary = class_labels(int64_vocabulary, string_vocabulary)
    find = _finder(vocabulary)

    def vectorize(mapping: dict[Any, Any]) -> Array:
        values, places = _map_values(mapping), find(np.array(list(mapping), vocabulary.dtype))
        y = full((1, len(vocabulary)), zero_of(values.dtype), values.dtype)
        y[0, places[places >= 0]] = values[places >= 0]
        return y

    return vectorize


@ml_kernel("CastMap", factory=False)
def cast_map(mapping: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Array:
    check_choice("cast_to", cast_to, ("TO_FLOAT", "TO_INT64", "TO_STRING"))
    check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    keys, values = np.array(list(mapping), np.int64), _map_values(mapping)
    if cast_to == "TO_STRING":
        values = values if values.dtype == object else each_of("{:f}".format, values)
    else:
        values = values.astype(np.float32 if cast_to == "TO_FLOAT" else np.int64)
    if map_form == "DENSE":
        return values[None, np.argsort(keys)]
    y = full((1, max_map), "0.f" if values.dtype == object else 0, values.dtype)
    y[0, check_range("key", keys, max_map)] = values
    return y


@ml_kernel("ZipMap")
def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    labels = class_labels(classlabels_int64s, classlabels_strings).tolist()

    def zipped(x: Array) -> list[dict[Any, float]]:
        check_shape("X", as_rows(x), None, len(labels))
        return [dict(zip(labels, row, strict=True)) for row in as_rows(x).tolist()]

    return zipped
