"""The operators that skl2onnx uses for text, hashing and distances."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.forking import import_module
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import check_choice, full
from foxfire.operators.kit.axes import AxesSite, Flow, every_axis
from foxfire.operators.kit.checks import check_rank, check_shape, check_type
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.linalg import product_shape
from foxfire.operators.record import MICROSOFT, operator
from foxfire.operators.text import compile_pattern, each_of, pad_lists
from foxfire.operators.traits import Trait

# What converters write: a run of one class of characters, or one character. Python's matcher gives the same tokens
# as RE2 for these, also in linear time, and its calls cost a fiftieth as much.
_CLASS = r"\[\^?(?:[A-Za-z0-9](?:-[A-Za-z0-9])?|[_ ',.;:!?]|\\[wd])+\]"
_PLAIN_PATTERN = re.compile(rf"(?:{_CLASS}|\\w|\\d)\+?|\\w\\w\+|\\b(?:\\w)?\\w\+\\b|[ ,;:!\"'/_-]|\\[.?()\[\]|]")


def _pattern(expression: str) -> Any:
    checked = compile_pattern(expression, longest_match=True)
    return re.compile(expression, re.ASCII) if _PLAIN_PATTERN.fullmatch(expression) else checked


def _splitter(separators: Sequence[str]) -> Callable[[str], list[str]]:
    patterns = [_pattern(each) for each in separators]

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [piece for token in tokens for piece in pattern.split(token)[:: pattern.groups + 1]]
        return tokens

    return split


def _matcher(expression: str) -> Callable[[str], list[str]]:
    pattern = _pattern(expression)
    return (lambda text: [match.group() for match in pattern.finditer(text)]) if pattern.groups else pattern.findall


def tokenizer(
    *, mark: int, mincharnum: int, pad_value: str, separators: Sequence[str] = (), tokenexp: str = ""
) -> Callable[[Array], Array]:
    if bool(separators) == bool(tokenexp):
        raise FoxfireError(Status.INVALID_MODEL, "expected either separators or tokenexp, and not both")
    by_character = tokenexp == "." or list(separators) == [""]
    split = list if by_character else _matcher(tokenexp) if tokenexp else _splitter(separators)
    start, end = (["\x02"], ["\x03"]) if mark else ([], [])

    def tokens(text: str) -> list[str]:
        kept = (
            [each for each in split(text) if len(each) >= mincharnum] if mincharnum > 1 else filter(None, split(text))
        )
        return [*start, *kept, *end]

    def tokenize(x: Array) -> Array:
        if not x.dtype.hasobject:
            check_type("X", x, "object")
        check_rank("X", x, 1, 2)
        return pad_lists([*map(tokens, x.flat)], x.shape, pad_value)

    return tokenize


operator(
    "Tokenizer",
    MICROSOFT,
    kernels={1: tokenizer},
    traits=Trait.CLERICAL,
    factory=True,
    shape=lambda site: site.output(None, dtype=ir.DataType.STRING),
)


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> 32 - bits


def murmur_hash3(x: Array, *, positive: int = 1, seed: int = 0) -> Array:
    """The 32-bit hash of each number's bytes, or each string's UTF-8. All elements advance a word at a time."""
    check_type("X", x, "object", "int32", "uint32", "int64", "uint64", "float32", "float64")
    if x.dtype == object:
        encoded = each_of(str.encode, x).ravel()
        sizes = each_of(len, encoded, np.uint32)
        padded = full((x.size, int(sizes.max(initial=0)) // 4 * 4 + 4), 0, np.dtype(np.uint8))
        padded[np.arange(padded.shape[1]) < sizes[:, None]] = np.frombuffer(b"".join(encoded), np.uint8)
    else:
        sizes, padded = np.full(x.size, x.itemsize, np.uint32), x.ravel()[:, None]
    hashes = np.full(x.size, seed % 2**32, np.uint32)
    for place, words in enumerate((_rotated(padded.view("<u4") * 0xCC9E2D51, 15) * 0x1B873593).T):
        hashes ^= words  # Words of padding stay zero, and the last, partial word is not mixed further.
        hashes = np.where(place < sizes // 4, _rotated(hashes, 13) * 5 + 0xE6546B64, hashes)
    hashes ^= sizes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        hashes = (hashes ^ hashes >> shift) * factor
    return hashes.view(np.uint32 if positive else np.int32).reshape(x.shape)


def _murmur_hash_shape(site: ShapeSite) -> None:
    site.output(site.shape(0), dtype=ir.DataType.UINT32 if site.attribute("positive", 1) else ir.DataType.INT32)


operator("MurmurHash3", MICROSOFT, kernels={1: murmur_hash3}, shape=_murmur_hash_shape, batch_axes=every_axis)


def cdist(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    check_choice("metric", metric, ("euclidean", "sqeuclidean"))
    check_rank("A", a, 2)
    check_shape("B", b, None, a.shape[1])
    check_tensor_size((len(a), len(b)), 8)
    return import_module("scipy.spatial.distance").cdist(a, b, metric).astype(a.dtype)


def _distances_axes(site: AxesSite) -> Flow:
    return Flow([[0], [1]], [[0, 1]])


def _distances_shape(site: ShapeSite) -> None:
    site.output_like(0, product_shape(site, site.shape(0, 2), site.shape(1, 2)[::-1]))


operator("CDist", MICROSOFT, kernels={1: cdist}, shape=_distances_shape, batch_axes=_distances_axes)
