"""Chooses a token from logits, without sorting the vocabulary."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status

_BLOCK = 256
_FLOAT32 = np.finfo(np.float32)
# Less likely tokens get this log-weight: it is nothing beside 1, and keeps clear of slow subnormal numbers.
_FLOOR = -60.0


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 takes the likeliest token. Otherwise a token is drawn from the fewest of the likeliest
    whose probabilities reach `top_p`."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise FoxfireError(Status.INVALID_VALUE, f"temperature must be a number from 0, got {self.temperature!r}")
        if not (isinstance(self.top_p, Real) and 0 <= self.top_p <= 1):
            raise FoxfireError(Status.INVALID_VALUE, f"top_p must be a number from 0 to 1, got {self.top_p!r}")
        if self.seed is not None and not isinstance(self.seed, Integral):
            raise FoxfireError(Status.INVALID_VALUE, f"seed must be a whole number, got {self.seed!r}")


class Sampler:
    """One generation's source of tokens."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._is_greedy = sampling.temperature < float(_FLOAT32.tiny) or sampling.top_p == 0
        if not self._is_greedy:
            self._random = np.random.default_rng(None if sampling.seed is None else int(sampling.seed) % 2**64)

    def choose(self, logits: Array) -> int:
        """A token outside the nucleus is drawn again, from among those that are likelier than it."""
        logits = logits.astype(np.float32, copy=False)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise FoxfireError(Status.INTERNAL_ERROR, f"the model gave the logit {logits[best]} for token {best}")
        if self._is_greedy:
            return best
        weights = self._weights(logits, best)
        token = self._draw(weights)
        if self._sampling.top_p < 1:
            nucleus = self._sampling.top_p * weights.sum()
            while (weights := weights * (weights > weights[token])).sum() >= nucleus and weights[best]:
                token = self._draw(weights)
        return token

    def _weights(self, logits: Array, best: int) -> Array:
        """In proportion to the probabilities, and padded with zeros to whole blocks."""
        weights = np.zeros(len(logits) + -len(logits) % _BLOCK, np.float32)
        scaled = np.subtract(logits, logits[best], out=weights[: len(logits)])
        with np.errstate(over="ignore"):
            scaled /= min(self._sampling.temperature, float(_FLOAT32.max))
        np.exp(np.maximum(scaled, _FLOOR, out=scaled), out=scaled)
        return weights

    def _draw(self, weights: Array) -> int:
        blocks = weights.reshape(-1, _BLOCK)
        block = self._race(blocks.sum(axis=1))
        return block * _BLOCK + self._race(blocks[block])

    def _race(self, weights: Array) -> int:
        """The first to ring of clocks with these rates.

        The last bits of logits can depend on the batch. They change the winner only of a near tie, whereas in a
        running sum they would move every boundary.
        """
        return int((weights / self._random.standard_exponential(len(weights))).argmax())
