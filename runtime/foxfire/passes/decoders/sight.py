"""Finds which keys an attention lets each token see, from what its masks and settings come to in some probes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foxfire.analysis.sources import element_sources
from foxfire.dtypes import Array
from foxfire.graph.function import small_constant
from foxfire.passes.attention import FoundAttention
from foxfire.passes.decoders.probing import Probe, UnpackableError

# The highest score that exporters add to a key's in order to hide it.
_HIDING_SCORE = -1e4
_MOST_AXES = 4


class _Sight(NamedTuple):
    seen: Array  # [head, query, key], with one head if all are alike.
    is_biased: bool


def causal_reach(found: FoundAttention, probes: Sequence[Probe]) -> int:
    """How many earlier tokens each one sees, or -1 for all. It must see no later one."""
    longest = max(probes, key=lambda probe: probe.total)
    count = int(_sight(found, longest).seen[0, -1].sum())
    reach = -1 if count == longest.total else count - 1
    for probe in probes:
        if not count or not (_sight(found, probe).seen == _band(probe, reach, 0)).all():
            raise UnpackableError(f"the mask before {found.result.name!r} is not causal with a plain window")
        stated = (
            (found.last_keys, probe.total - 1),
            (found.total_length, probe.total),
            (found.positions, probe.positions),
        )
        for value, expected in stated:
            if value is not None and not np.array_equal(probe[value].ravel(), np.ravel(expected)):
                raise UnpackableError(f"{value.name!r} does not count the tokens")
    return reach


def is_biased(found: FoundAttention, probes: Sequence[Probe]) -> bool:
    """Whether it weighs the keys that it sees by their places."""
    return any(_sight(found, probe).is_biased for probe in probes)


def named_lengths(attentions: Sequence[FoundAttention]) -> set[int]:
    """The integers that masks are computed from, such as a window's size, but for those as small as an axis."""
    lengths: set[int] = set()
    for value in element_sources([mask for found in attentions for mask in found.masks]):
        given = small_constant(value)
        if given is not None and given.size == 1 and given.dtype.kind in "iu":
            lengths.add(abs(given.item()))
    return {length for length in lengths if length > _MOST_AXES}


def _band(probe: Probe, left: int, right: int) -> Array:
    """[query, key]. A negative reach has no bound."""
    ahead = np.arange(probe.total) - probe.positions[:, None]
    return (ahead >= (-left if left >= 0 else -probe.total)) & (ahead <= (right if right >= 0 else probe.total))


def _sight(found: FoundAttention, probe: Probe) -> _Sight:
    seen, bias = _band(probe, found.left, found.right)[None], np.zeros((), np.float32)
    try:
        for mask in (probe[value] for value in found.masks):
            if mask.dtype == bool:
                seen = seen & mask
            else:
                with np.errstate(over="ignore"):
                    bias = bias + mask.astype(np.float32)
        seen = seen & ~(bias <= _HIDING_SCORE)
    except ValueError:
        raise UnpackableError(f"a mask before {found.result.name!r} does not fit {probe.total} tokens") from None
    return _Sight(seen.reshape(-1, probe.new, probe.total), bool((seen & (bias != 0)).any()))
