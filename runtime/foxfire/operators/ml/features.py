"""Operators that encode, scale and arrange features."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.symbolic import product
from foxfire.limits import LIMITS, check_tensor_size
from foxfire.operators.kit.arrays import check_choice, full, invalid_value, mismatch, zero_of
from foxfire.operators.kit.axes import (
    OPAQUE,
    AxesSite,
    Flow,
    all_but_last_axis,
    every_axis,
    example_axis,
    first_axis_of_all,
)
from foxfire.operators.kit.checks import check_parallel, check_range, check_shape
from foxfire.operators.kit.shapes import ShapeSite, UnknownError, rows_and_features
from foxfire.operators.ml.scores import Transform, as_rows, attribute_length, class_labels
from foxfire.operators.record import ML, operator
from foxfire.operators.text import each_of, look_up
from foxfire.operators.traits import Role, Trait

_ATTRIBUTE_TYPES = {"strings": object, "int64s": np.int64, "floats": np.float32, "tensor": None}
_DEFAULTS = {"O": ("default_string", "_Unused"), "i": ("default_int64", -1), "f": ("default_float", -0.0)}
# Small maps are made three times as fast by copying a blank one, and filling in a label at a time.
_FEW_LABELS = 16
_FEW_CATEGORIES = 64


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


class Translation:
    """Gives each element the value of its key. The last of `values` is for those that have none."""

    def __init__(self, keys: Array, values: Array, attributes: dict[str, Any]) -> None:
        check_parallel(keys=keys, values=values)
        default = attributes.get("default_tensor", attributes.get(*_DEFAULTS[values.dtype.kind]))
        self.keys, self.values = keys, np.concatenate([values, np.array(default, values.dtype).reshape(1)])
        self._find = _finder(keys)

    def __call__(self, x: Array) -> Array:
        if x.dtype.hasobject != self.keys.dtype.hasobject:
            raise FoxfireError(Status.MISMATCHING_DATATYPE, "the input and the keys must both be strings, or neither")
        return self.values[self._find(x)] if x.ndim else self.values[self._find(x.ravel())].reshape(())


def _listed(attributes: dict[str, Any], role: str) -> Array:
    given = [suffix for suffix in _ATTRIBUTE_TYPES if f"{role}_{suffix}" in attributes]
    if len(given) != 1:
        raise FoxfireError(Status.INVALID_MODEL, f"expected one {role}_* attribute, got {len(given)}")
    return np.array(attributes[f"{role}_{given[0]}"], _ATTRIBUTE_TYPES[given[0]]).ravel()


def label_encoder(**attributes: Any) -> Transform:
    return Translation(_listed(attributes, "keys"), _listed(attributes, "values"), attributes)


def category_mapper(*, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), **defaults: Any) -> Transform:
    integers, strings = np.array(cats_int64s, np.int64), np.array(cats_strings, object)
    encode, decode = Translation(strings, integers, defaults), Translation(integers, strings, defaults)
    return lambda x: encode(x) if x.dtype == object else decode(x)


def label_encoder_by_place(*, classes_strings: Sequence[str] = (), **defaults: Any) -> Transform:
    return category_mapper(cats_int64s=range(len(classes_strings)), cats_strings=classes_strings, **defaults)


def _encoder_shape(site: ShapeSite) -> None:
    listed = {
        "values_strings": ir.DataType.STRING,
        "values_int64s": ir.DataType.INT64,
        "values_floats": ir.DataType.FLOAT,
    }
    dtypes = [dtype for name, dtype in listed.items() if name in site.node.attributes]
    if (values := site.attribute("values_tensor")) is not None:
        dtypes.append(values.dtype)
    if not dtypes and site.info(0).dtype is None:
        raise UnknownError
    site.output(
        site.shape(0),
        dtype=dtypes[0]
        if dtypes
        else ir.DataType.INT64
        if site.info(0).dtype == ir.DataType.STRING
        else ir.DataType.STRING,
    )


operator(
    "CategoryMapper",
    ML,
    kernels={1: category_mapper},
    traits=Trait.CLERICAL,
    factory=True,
    shape=_encoder_shape,
    batch_axes=every_axis,
)
operator(
    "LabelEncoder",
    ML,
    kernels={1: label_encoder_by_place, 2: label_encoder},
    traits=Trait.CLERICAL,
    factory=True,
    shape=_encoder_shape,
    batch_axes=every_axis,
)


def one_hot_encoder(*, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1) -> Transform:
    categories = class_labels(cats_int64s, cats_strings)
    find, count = _finder(categories), len(categories)
    # A row for each category, and a last one of zeros.
    codes = np.eye(count + 1, count, dtype=np.float32) if count <= _FEW_CATEGORIES else None

    def encode(x: Array) -> Array:
        places = find(x if x.dtype.hasobject else x.astype(np.int64))
        if not zeros and places.min(initial=0) < 0:
            raise invalid_value(f"{x[places < 0].tolist()[0]!r} is not a known category")
        if codes is not None and places.size * codes.strides[0] <= LIMITS.max_tensor_bytes:
            return codes.take(places, 0)
        y, places = full((x.size, len(categories)), 0, np.dtype(np.float32)), places.ravel()
        known = places >= 0
        y[known, places[known]] = 1
        return y.reshape(*x.shape, len(categories))

    return encode


def _one_hot_encoder_axes(site: AxesSite) -> Flow:
    return site.shared(range(site.ranks[0]))


def _one_hot_encoder_shape(site: ShapeSite) -> None:
    site.output([*site.shape(0), attribute_length(site, "cats_int64s", "cats_strings")])


operator(
    "OneHotEncoder",
    ML,
    kernels={1: one_hot_encoder},
    traits=Trait.CLERICAL,
    factory=True,
    shape=_one_hot_encoder_shape,
    batch_axes=_one_hot_encoder_axes,
)


def array_feature_extractor(x: Array, indices: Array) -> Array:
    rows = x if x.ndim > 1 else x.reshape(1, x.size)
    check_tensor_size((*rows.shape[:-1], indices.size), x.itemsize)
    return rows.take(check_range("index", indices.ravel(), rows.shape[-1]), -1)


def _feature_extractor_axes(site: AxesSite) -> Flow:
    # The indices are flattened, which keeps an axis only if the others are 1.
    indices = ["picked" if dim == site.result[-1] != 1 else None for dim in site.dims[1]]
    return Flow([range(site.ranks[0] - 1), indices], [[*range(site.rank - 1), "picked"]])


def _feature_extractor_shape(site: ShapeSite) -> None:
    site.output([*(site.shape(0)[:-1] or (1,)), product(site.shape(1))])


operator(
    "ArrayFeatureExtractor",
    ML,
    kernels={1: array_feature_extractor},
    inputs=(Role.DATA, Role.INDICES),
    traits=Trait.LOOKUP | Trait.CLERICAL,
    shape=_feature_extractor_shape,
    batch_axes=_feature_extractor_axes,
)


def binarizer(x: Array, *, threshold: float = 0.0) -> Array:
    return np.asarray(x > threshold).astype(x.dtype)


def _per_feature(name: str, values: Array, x: Array) -> Array:
    if values.size != 1 and values.shape != x.shape[-1:]:
        raise mismatch(f"{name} has {values.size} elements, which does not fit an input of shape {list(x.shape)}")
    return values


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


def scaler(*, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Transform:
    offsets, scales = np.array(offset, np.float32), np.array(scale, np.float32)
    return lambda x: ((x - _per_feature("offset", offsets, x)) * _per_feature("scale", scales, x)).astype(np.float32)


def _by_feature_shape(site: ShapeSite) -> None:
    for name in ("offset", "scale", "imputed_value_floats", "imputed_value_int64s"):
        if attribute_length(site, name) > 1:
            site.equal(
                site.shape(0, min_rank=1)[-1], attribute_length(site, name), f"the features and the length of {name}"
            )
    site.output(site.shape(0))


operator(
    "Binarizer", ML, kernels={1: binarizer}, traits=Trait.ELEMENTWISE, shape=_by_feature_shape, batch_axes=every_axis
)
operator("Imputer", ML, kernels={1: imputer}, factory=True, shape=_by_feature_shape, batch_axes=all_but_last_axis)
operator("Scaler", ML, kernels={1: scaler}, factory=True, shape=_by_feature_shape, batch_axes=all_but_last_axis)


def normalizer(x: Array, *, norm: str = "MAX") -> Array:
    check_choice("norm", norm, ("MAX", "L1", "L2"))
    rows = as_rows(x).astype(np.float64)
    sizes = rows.max(1, initial=-np.inf) if norm == "MAX" else np.linalg.norm(rows, int(norm[1]), 1)
    return (rows / np.where(sizes == 0, 1, sizes)[:, None]).astype(np.float32).reshape(x.shape)


def _normalizer_shape(site: ShapeSite) -> None:
    rows_and_features(site)
    site.output(site.shape(0))


operator("Normalizer", ML, kernels={1: normalizer}, shape=_normalizer_shape, batch_axes=example_axis)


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


def _feature_vectorizer_axes(site: AxesSite) -> Flow:
    return first_axis_of_all(site) if min(site.ranks) == 2 else OPAQUE


def _feature_vectorizer_shape(site: ShapeSite) -> None:
    blocks = [rows_and_features(site, index) for index in range(len(site.inputs))]
    for rows, _ in blocks:
        site.equal(rows, blocks[0][0], "the inputs' rows")
    widths = site.attribute("inputdimensions") or [width for _, width in blocks]
    site.output([blocks[0][0], sum(map(site.size, widths))])


operator(
    "FeatureVectorizer",
    ML,
    kernels={1: feature_vectorizer},
    shape=_feature_vectorizer_shape,
    batch_axes=_feature_vectorizer_axes,
)


def _map_values(mapping: dict[Any, Any]) -> Array:
    """Python's floats stand for float32, which is what maps of the standard's converters hold."""
    values = [each[()] if isinstance(each, np.ndarray) else each for each in mapping.values()]
    first = values[0] if values else 0.0
    return np.array(values, object if isinstance(first, str) else np.float32 if type(first) is float else None)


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


operator("DictVectorizer", ML, kernels={1: dict_vectorizer}, traits=Trait.CLERICAL, factory=True)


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


operator("CastMap", ML, kernels={1: cast_map}, traits=Trait.CLERICAL)


def zip_map(
    *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Callable[[Array], list[dict[Any, float]]]:
    labels = class_labels(classlabels_int64s, classlabels_strings).tolist()
    blank = dict.fromkeys(labels, 0.0)

    def zipped(x: Array) -> list[dict[Any, float]]:
        if x.shape[1:] != (len(labels),):
            x = as_rows(x)
            check_shape("X", x, None, len(labels))
        if len(labels) == 2:
            first, second = labels
            return [{first: one, second: other} for one, other in zip(*x.T.tolist(), strict=True)]
        if len(x) <= len(labels) or len(labels) > _FEW_LABELS:
            return [dict(zip(labels, row, strict=False)) for row in x.tolist()]
        maps = [blank.copy() for _ in range(len(x))]
        for label, scores in zip(labels, x.T.tolist(), strict=True):
            for each, score in zip(maps, scores, strict=True):
                each[label] = score
        return maps

    return zipped


operator("ZipMap", ML, kernels={1: zip_map}, traits=Trait.CLERICAL, factory=True)
