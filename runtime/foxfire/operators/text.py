"""Operators on strings, which are object arrays of str, and n-gram counting."""

import itertools
from collections.abc import Callable, Mapping, Sequence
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


def each_of(function: Callable[[Any], Any], x: Array, dtype: Any = object) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size).reshape(x.shape)


def look_up(numbers: Mapping[Any, int], x: Array) -> Array:
    """The number of each element, or -1."""
    return np.fromiter(map(numbers.get, x.ravel().tolist(), itertools.repeat(-1)), np.int64, x.size).reshape(x.shape)


def pad_lists(lists: Array, pad: str) -> tuple[Array, Array]:
    """An array of lists of strings as a tensor with one more axis, and the lists' lengths."""
    counts = each_of(len, lists, np.int64)
    y = full((*lists.shape, int(counts.max(initial=0))), pad, np.dtype(object))
    y[np.arange(y.shape[-1]) < counts[..., None]] = np.fromiter(itertools.chain.from_iterable(lists.flat), object)
    return y, counts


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
    return pad_lists(each_of(lambda text: text.split(delimiter or None, maxsplit), x), "")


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
        kept = x[each_of(lambda word: fold(word) not in stops, x, bool)]
        y = each_of(_CASES[case_change_action], kept) if kept.size else np.array([""], object)
        return y.reshape(*x.shape[:-1], -1)

    return normalize


operator("StringNormalizer", kernels={10: string_normalizer}, traits=Trait.CLERICAL, factory=True)


class _Grams:
    """The pool's n-grams of one length, as a trie with a sorted array of keys for each level."""

    def __init__(self, tokens: Array, columns: Array, vocabulary: int) -> None:
        self.base, self.levels = vocabulary + 1, []
        prefixes = np.zeros(len(tokens), np.int64)
        for token in tokens.T:
            keys, prefixes = np.unique(prefixes * self.base + token, return_inverse=True)
            self.levels.append(keys)
        self.columns = np.empty(len(self.levels[-1]), np.int64)
        self.columns[prefixes] = columns

    def find(self, tokens: Array, stride: int) -> tuple[Array, Array]:
        """The row and the output column of each n-gram whose tokens are `stride` apart."""
        starts = np.ones((len(tokens), tokens.shape[1] - (len(self.levels) - 1) * stride), bool)
        rows, places = np.nonzero(starts)
        prefixes = np.zeros(len(rows), np.int64)
        for level, keys in enumerate(self.levels):
            wanted = prefixes * self.base + tokens[rows, places + level * stride]  # An unknown token, -1, is no key.
            prefixes = np.searchsorted(keys, wanted)
            found = keys.take(prefixes, mode="clip") == wanted
            rows, places, prefixes = rows[found], places[found], prefixes[found]
        return rows, self.columns[prefixes]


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
) -> Callable[[Array], Array]:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    pool, columns = np.array(pool_strings or pool_int64s, object), np.array(ngram_indexes, np.int64)
    numbers = {token: number for number, token in enumerate(dict.fromkeys(pool))}
    sections = dict(enumerate(np.split(look_up(numbers, pool), ngram_counts[1:]), 1))
    counts = [len(section) / length for length, section in sections.items()]
    if any(count % 1 for count in counts) or sum(counts) != len(columns) or columns.min(initial=0) < 0:
        raise FoxfireError(Status.INVALID_MODEL, "ngram_counts and ngram_indexes do not describe the pool")
    tries = [
        _Grams(section.reshape(-1, length), own, len(numbers))
        for (length, section), own in zip(
            sections.items(), np.split(columns, np.cumsum(counts[:-1], dtype=int)), strict=True
        )
        if min_gram_length <= length <= max_gram_length and len(section)
    ]
    factors = full([int(columns.max(initial=-1)) + 1], 1, np.dtype(np.float32))
    if len(weights) and mode != "TF":
        check_parallel(weights=weights, ngram_indexes=ngram_indexes)
        factors[columns] = weights

    def vectorize(x: Array) -> Array:
        check_rank("X", x, 1, 2)
        tokens = np.atleast_2d(look_up(numbers, x))
        y = full((len(tokens), len(factors)), 0, factors.dtype)
        for trie in tries:
            gaps = len(trie.levels) - 1
            for stride in range(1, 1 + (min(max_skip_count + 1, (tokens.shape[1] - 1) // gaps) if gaps else 1)):
                np.add.at(y, trie.find(tokens, stride), 1)
        return ((y > 0 if mode == "IDF" else y) * factors).reshape(*x.shape[:-1], len(factors))

    return vectorize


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
