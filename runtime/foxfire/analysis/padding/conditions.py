"""What must be true in a run for its dropped positions to be skipped."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from foxfire.dtypes import Array


class Layout(NamedTuple):
    """The axes on which a value has the rows and their positions. One axis may hold both, row after row."""

    rows: int
    positions: int

    @property
    def is_merged(self) -> bool:
        return self.rows == self.positions


class Condition(Protocol):
    @property
    def reads(self) -> tuple[str, ...]:
        """The names of the values that it looks at."""

    def holds(self, values: Mapping[str, Array], kept: Array) -> bool:
        """`kept` is [row, position], and has something in every row."""


Conditions = frozenset[Condition]


@dataclass(frozen=True)
class Picked:
    """The positions that are read from each row are kept."""

    positions: tuple[int, ...]
    reads: tuple[str, ...] = ()

    def holds(self, values: Mapping[str, Array], kept: Array) -> bool:
        length = kept.shape[1]
        return all(-length <= each < length and kept[:, each].all() for each in self.positions)


@dataclass(frozen=True)
class Blanked:
    """At each dropped position a value is zero, or else `is_set`. It broadcasts to a tensor of this rank and layout."""

    reads: tuple[str]
    layout: Layout
    rank: int
    is_set: bool = False

    def holds(self, values: Mapping[str, Array], kept: Array) -> bool:
        rows, positions = self.layout
        shape = [1] * self.rank
        shape[rows] = len(kept)
        shape[positions] *= kept.shape[1]
        kept = (kept.T if positions < rows else kept).reshape(shape)
        return bool((kept | ((values[self.reads[0]] != 0) == self.is_set)).all())


@dataclass(frozen=True)
class Hidden:
    """An attention's masks, [row, head, query, key], hide the dropped keys from its queries.

    A key is hidden if `margin` less is added to its scores than to another's.

    With `kept_queries`, there is a query at each position and only the kept ones matter. With `nothing_else`, the
    masks leave the scores of the kept keys as they are. With `blind_gives_nan`, even a dropped query must see some
    key, for its NaN would reach the others through weights of zero.
    """

    reads: tuple[str, ...]
    margin: float
    kept_queries: bool
    nothing_else: bool
    blind_gives_nan: bool

    def holds(self, values: Mapping[str, Array], kept: Array) -> bool:
        keys = kept[:, None, None, :]
        with np.errstate(all="ignore"):
            added = functools.reduce(np.add, (_as_addend(values[name]) for name in self.reads))
            added = np.broadcast_to(added, np.broadcast_shapes(added.shape, keys.shape))
            if self.blind_gives_nan and not np.isfinite(added.max(-1)).all():
                return False
            if self.nothing_else:
                fine = np.where(keys, added == 0, added <= -self.margin).all(-1)
            else:
                best = added.max(-1, where=keys, initial=-np.inf)
                fine = np.isfinite(best) & (best - added.max(-1, where=~keys, initial=-np.inf) >= self.margin)
        return bool((fine | ~kept[:, None, :] if self.kept_queries else fine).all())


def _as_addend(mask: Array) -> Array:
    if mask.ndim > 1 and (mask == mask[..., :1, :]).all():  # Exporters repeat it for each query.
        mask = mask[..., :1, :]
    return np.where(mask, np.float32(0), np.float32(-np.inf)) if mask.dtype == bool else mask
