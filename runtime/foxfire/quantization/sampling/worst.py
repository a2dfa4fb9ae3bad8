"""The error of one output where it is worst, so that good samples cannot hide a bad one.

An error is the norm of a difference as a share of the original's size. It is taken for each sample (the first axis),
each row (the last axis) and each channel (one position of the second or the last axis, over all samples).
Padding is left out: nobody reads it, and a transformer's answer there can turn on the last bit.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from foxfire.dtypes import Array
from foxfire.quantization.sampling.runner import is_float

# An offset that all values share, as logits do, says nothing, and is left out of a size. It takes this many values to
# tell one, and this share of the size always stays.
_MIN_VALUES_FOR_OFFSET = 8
_MIN_SIZE_WITHOUT_OFFSET = 0.02
# A row counts as at least this share of its sample's typical one. Of an image's rows many are all but empty.
_MIN_TOKEN_ROW, _MIN_IMAGE_ROW = 0.25, 1.0
# A small channel, such as a rare class, is rough even in a good model. The test is for one that is lost.
_CHANNEL_WEIGHT = 0.25
_MIN_CHANNEL_VALUES = 16
# From here on a value stands in for infinity, as in a mask.
_HUGE = 1e30
# One changed label does not condemn a sample that has few.
_MIN_LABELS_OF_SAMPLE = 256


class _Parts(NamedTuple):
    """For each of some parts of an output: its length, its sum, and the sums of its and its error's squares."""

    lengths: Array
    total: Array
    squares: Array
    error_squares: Array

    @staticmethod
    def along(axes: int | tuple[int, ...], expected: Array, error: Array, counted: Array) -> "_Parts":
        terms = expected, np.square(expected), np.square(error)
        return _Parts(np.maximum(counted.sum(axes), 1), *(each.sum(axes, where=counted) for each in terms))

    def sizes(self, offset: float) -> Array:
        """Root mean squares."""
        centred = self.squares - 2 * offset * self.total + self.lengths * offset**2
        return np.sqrt(np.clip(centred, _MIN_SIZE_WITHOUT_OFFSET**2 * self.squares, self.squares) / self.lengths)

    def errors(self, sizes: Array) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(self.error_squares == 0, 0, np.sqrt(self.error_squares / self.lengths) / sizes)


class _Rows(NamedTuple):
    """Those of one run, as [sample, row]. Each counts as at least the share `least` of a typical one."""

    parts: _Parts
    is_token: Array
    least: float


class WorstError:
    def __init__(self) -> None:
        self.compared = 0  # How many labels and finite numbers were seen.
        self._is_broken = False
        self._samples: list[_Parts] = []
        self._rows: list[_Rows] = []
        self._channels: dict[tuple[int, int], Array] = {}  # By axis and length: count, zeros, squares, error's squares.
        self._labels = self._changed_labels = 0
        self._worst_label_share = 0.0

    def add(self, expected: Array, got: Array, mask: Array | None = None) -> None:
        """The output of one run, from the original and from the changed model, and the run's `token_mask`."""
        if expected.shape != got.shape:
            self._is_broken = True
        elif expected.size and is_float(expected):
            self._add_floats(np.atleast_1d(expected), np.atleast_1d(got), _is_token(expected.shape, mask))
        elif expected.size:
            self._add_labels(np.atleast_1d(expected), np.atleast_1d(got))

    def _add_labels(self, expected: Array, got: Array) -> None:
        changed = (expected != got).reshape(len(expected), -1)
        self.compared += changed.size
        self._labels += changed.size
        self._changed_labels += int(changed.sum())
        share = changed.sum(1).max() / max(changed.shape[1], _MIN_LABELS_OF_SAMPLE)
        self._worst_label_share = max(self._worst_label_share, float(share))

    def _add_floats(self, expected: Array, got: Array, is_token: Array) -> None:
        expected, got = expected.astype(np.float64), got.astype(np.float64)
        finite = np.isfinite(expected)
        if not np.isfinite(got[finite]).all() or not np.array_equal(expected[~finite], got[~finite], equal_nan=True):
            self._is_broken = True
            return
        self.compared += int(finite.sum())
        # A mask's stand-in for infinity would dwarf the values beside it, so it only has to be kept.
        counted = finite & ~((np.abs(expected) >= _HUGE) & np.isclose(got, expected, rtol=0.01))
        expected = np.where(counted, expected, 0)
        error = np.where(counted, got, 0) - expected
        if expected.ndim > 2:
            shape = len(expected), -1, expected.shape[-1]
            parts = _Parts.along(2, expected.reshape(shape), error.reshape(shape), counted.reshape(shape))
            least = _MIN_TOKEN_ROW if expected.ndim == 3 else _MIN_IMAGE_ROW
            self._rows.append(_Rows(parts, is_token[..., 0].reshape(shape[:2]), least))
        counted &= is_token
        self._samples.append(_Parts.along(tuple(range(1, expected.ndim)), expected, error, counted))
        for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
            others = tuple(each for each in range(expected.ndim) if each != axis)
            parts, key = _Parts.along(others, expected, error, counted), (axis, expected.shape[axis])
            sums = np.stack(
                [parts.lengths, (counted & (expected == 0)).sum(others), parts.squares, parts.error_squares]
            )
            self._channels[key] = self._channels.get(key, 0) + sums

    def error(self) -> float:
        """Infinite if a shape changed, or a value became or ceased to be NaN or infinite.

        For labels it is the square root of the share that changed: the same figure for values that are all 1 or lost.
        """
        if self._is_broken:
            return math.inf
        label_share = max(self._changed_labels / max(self._labels, 1), self._worst_label_share)
        return float(max([math.sqrt(label_share), *self._float_errors()]))

    def row_error(self) -> float:
        """That of the worst row, even if it is padding."""
        return max((float(errors.max()) for errors, _ in self._row_errors()), default=0.0)

    def _float_errors(self) -> Iterator[float]:
        if not self._samples:
            return
        samples, offset, typical = self._all_samples()
        yield samples.errors(np.maximum(samples.sizes(offset), typical * _chance_share(samples.lengths))).max()
        yield from (errors.max(initial=0, where=is_token) for errors, is_token in self._row_errors())
        for counts, zeros, squares, error_squares in self._channels.values():
            judged = (counts >= _MIN_CHANNEL_VALUES) & (zeros == 0) & (squares > 0)  # A clamp's channel may be dead.
            yield _CHANNEL_WEIGHT * math.sqrt((error_squares[judged] / squares[judged]).max(initial=0))

    def _row_errors(self) -> Iterator[tuple[Array, Array]]:
        if not self._rows:
            return
        _, offset, typical = self._all_samples()
        for rows, is_token, least in self._rows:
            sizes = rows.sizes(offset)
            of_sample = np.maximum(np.sqrt(np.square(sizes).mean(1, keepdims=True)), typical * least)
            yield rows.errors(np.maximum(sizes, of_sample * np.maximum(least, _chance_share(rows.lengths)))), is_token

    def _all_samples(self) -> tuple[_Parts, float, float]:
        """With the offset that their values share, and a typical one's size."""
        samples = _Parts(*map(np.concatenate, zip(*self._samples, strict=True)))
        count = samples.lengths.sum()
        offset = samples.total.sum() / count if count >= _MIN_VALUES_FOR_OFFSET else 0.0
        sizes = samples.sizes(offset)
        return samples, offset, float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def _is_token(shape: tuple[int, ...], mask: Array | None) -> Array:
    """False at the padding of [sample, position, values] and of [sample, head, position, values]."""
    if mask is None or len(shape) not in (3, 4) or (shape[0], shape[-2]) != mask.shape:
        return np.broadcast_to(True, shape)
    return np.broadcast_to(mask[:, :, None] if len(shape) == 3 else mask[:, None, :, None], shape)


def _chance_share(count: Array) -> Array:
    """One or two numbers can be near zero by chance, so a short part counts as at least this share of a typical one."""
    return np.minimum(2 / count, 1) ** 2


def as_array(value: Any) -> Array:
    """A tensor, or the contents of a sequence or a map. Maps that follow each other, as ZipMap's do, become rows."""
    if isinstance(value, Mapping):
        return np.array(list(value.values()))
    if not isinstance(value, list):
        return np.zeros(0) if value is None else np.asarray(value)
    items = [as_array(each) for each in value]
    if len({each.shape for each in items}) == 1:
        return np.stack(items)
    return np.concatenate([each.ravel() for each in items])[None] if items else np.zeros(0)
