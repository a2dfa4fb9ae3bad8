"""Operators on strings, which are object arrays of str, and n-gram counting."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import re2

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.limits import check_tensor_size
from foxfire.operators.elementwise.rules import broadcasting_operator
from foxfire.operators.kit.arrays import broadcast_shape, check_broadcast, check_choice, full, mismatch
from foxfire.operators.kit.axes import every_axis, example_axis
from foxfire.operators.kit.checks import check_parallel, check_rank
from foxfire.operators.kit.shapes import ShapeSite, rows_and_features
from foxfire.operators.record import operator
from foxfire.operators.traits import Trait

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}
_CELLS_AT_ONCE = 1 << 16
_POINTER_BYTES = np.dtype(object).itemsize


def each_of(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def look_up(numbers: Mapping[Any, int], x: Array) -> Array:
    """The number of each element, or -1."""
    return np.fromiter(map(numbers.get, x.ravel().tolist(), itertools.repeat(-1)), np.int64, x.size).reshape(x.shape)


def pad_lists(lists: list[list[str]], shape: tuple[int, ...], pad: str) -> Array:
    """A list of strings for each element of `shape`, as a tensor with one more axis."""
    width = max(map(len, lists), default=0)
    check_tensor_size((*shape, width), _POINTER_BYTES)
    cells: list[str] = []
    for each in lists:
        cells += each
        cells += [pad] * (width - len(each))
    return np.fromiter(cells, object, len(cells)).reshape(*shape, width)


def compile_pattern(pattern: str, *, longest_match: bool = False) -> Any:
    """RE2 is the standard's syntax, and matches in linear time."""
    options = re2.Options()
    options.log_errors, options.longest_match = False, longest_match
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise FoxfireError(Status.INVALID_MODEL, f"{pattern!r} is not a regular expression of RE2: {error}") from None


def string_concat(a: Array, b: Array) -> Array:
    check_broadcast(a, b)
    shape = broadcast_shape(a.shape, b.shape)
    check_tensor_size([sum(np.broadcast_to(each_of(len, x, np.int64), shape).sum() for x in (a, b))], 1)
    return np.asarray(a + b, object)


broadcasting_operator("StringConcat", kernels={20: string_concat})


def string_split(x: Array, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Array, Array]:
    parts = [text.split(delimiter or None, maxsplit) for text in x.flat]
    return pad_lists(parts, x.shape, ""), np.fromiter(map(len, parts), np.int64, x.size).reshape(x.shape)


operator("StringSplit", kernels={20: string_split}, traits=Trait.CLERICAL)


def regex_full_match(*, pattern: str = "") -> Callable[[Array], Array]:
    match = compile_pattern(pattern).fullmatch
    return lambda x: each_of(lambda text: match(text) is not None, x, bool)


operator(
    "RegexFullMatch",
    kernels={20: regex_full_match},
    factory=True,
    traits=Trait.ELEMENTWISE,
    shape=lambda site: site.output(site.shape(0)),
    batch_axes=every_axis,
)


def string_normalizer(
    *, case_change_action: str = "NONE", is_case_sensitive: int = 0, locale: str = "", stopwords: Sequence[str] = ()
) -> Callable[[Array], Array]:
    """Case follows Unicode's default mapping in every locale."""
    check_choice("case_change_action", case_change_action, _CASES)
    fold = _CASES["NONE" if is_case_sensitive else "LOWER"]
    stops = frozenset(map(fold, stopwords))

    def normalize(x: Array) -> Array:
        if x.shape[:-1] not in ((), (1,)) or not x.ndim:
            raise mismatch(f"X must have shape [C] or [1, C], got {list(x.shape)}")
        kept = [word for word in x.flat if fold(word) not in stops] if stops else x.flat
        words = [*map(_CASES[case_change_action], kept)] or [""]
        return np.array(words, object, ndmin=x.ndim)

    return normalize


operator("StringNormalizer", kernels={10: string_normalizer}, traits=Trait.CLERICAL, factory=True)


def _grams(tokens: list[Any], length: int, stride: int) -> Iterable[Any]:
    """Each run of `length` tokens that are `stride` apart, as a tuple; or the tokens themselves."""
    return tokens if length == 1 else zip(*[tokens[place * stride :] for place in range(length)], strict=False)


@dataclass(frozen=True)
class GramCounter:
    """`known` has, for each length, the column of each n-gram. A count is multiplied by its column's factor."""

    known: dict[int, dict[Any, int]]
    max_skip_count: int
    is_binary: bool
    factors: Array

    def __call__(self, x: Array) -> Array:
        check_rank("X", x, 1, 2)
        rows, width = x.tolist() if x.ndim == 2 else [x.tolist()], len(self.factors)
        y, one = full([len(rows) * width], 0, self.factors.dtype), np.float32(1)
        cells: list[int] = []
        for length, column_of in self.known.items():
            strides = min(self.max_skip_count + 1, (x.shape[-1] - 1) // (length - 1)) if length > 1 else 1
            for stride, (row, tokens) in itertools.product(range(1, strides + 1), enumerate(rows)):
                found = map(column_of.get, _grams(tokens, length, stride))
                cells += [row * width + column for column in found if column is not None]
                if len(cells) > _CELLS_AT_ONCE:
                    np.add.at(y, cells, one)
                    cells = []
        np.add.at(y, np.array(cells, np.intp), one)
        y = y.reshape(*x.shape[:-1], width)
        return (y > 0 if self.is_binary else y) * self.factors


def tf_idf_vectorizer(
    *,
    max_gram_length: int,
    max_skip_count: int,
    min_gram_length: int,
    mode: str,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> GramCounter:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    pool, columns = np.array(pool_strings or pool_int64s, object), np.array(ngram_indexes, np.int64)
    sections = dict(enumerate(np.split(pool, ngram_counts[1:]), 1))
    counts = [len(section) / length for length, section in sections.items()]
    if any(count % 1 for count in counts) or sum(counts) != len(columns) or columns.min(initial=0) < 0:
        raise FoxfireError(Status.INVALID_MODEL, "ngram_counts and ngram_indexes do not describe the pool")
    # For each length, the column of each of its n-grams.
    known: dict[int, dict[Any, int]] = {}
    owned = np.split(columns, np.cumsum(counts[:-1], dtype=int))
    for (length, section), own in zip(sections.items(), owned, strict=True):
        if min_gram_length <= length <= max_gram_length and len(section):
            grams = section if length == 1 else map(tuple, section.reshape(-1, length))
            known[length] = dict(zip(grams, own.tolist(), strict=True))
    factors = full([int(columns.max(initial=-1)) + 1], 1, np.dtype(np.float32))
    if len(weights) and mode != "TF":
        check_parallel(weights=weights, ngram_indexes=ngram_indexes)
        factors[columns] = weights
    return GramCounter(known, max_skip_count, mode == "IDF", factors)


def _tf_idf_shape(site: ShapeSite) -> None:
    rows_and_features(site)
    site.output([*site.shape(0)[:-1], site.size(max(site.attribute("ngram_indexes")) + 1)])


operator(
    "TfIdfVectorizer",
    kernels={9: tf_idf_vectorizer},
    traits=Trait.CLERICAL,
    factory=True,
    shape=_tf_idf_shape,
    batch_axes=example_axis,
)
