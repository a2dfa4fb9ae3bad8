"""The values that a tensor takes, and the part of their range that is worth keeping."""

from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array

KL_LEVELS = 255
_EMPTY_SHARE = 1e-4
# Half of a normal distribution lies within this many standard deviations.
_NORMAL_MEDIAN_SIZE = 0.6745


@dataclass(frozen=True, eq=False)
class Histogram:
    """Equal bins from the least value to the greatest. Zeros are not counted, as every schema holds them exactly."""

    low: float
    high: float
    counts: Array

    @staticmethod
    def of(x: Array, bins: int, earlier: "Histogram | None" = None) -> "Histogram":
        """The histogram of a tensor that is finite and not empty, added to an earlier one."""
        low, high = float(x.min()), float(x.max())
        counts = np.zeros(bins, np.int64)
        if earlier is not None:
            low, high = min(low, earlier.low), max(high, earlier.high)
            counts = earlier.over(low, high)
        places = (x[x != 0].astype(np.float64) - low) * (bins / (high - low) if high > low else 0)
        return Histogram(low, high, counts + np.bincount(np.minimum(places.astype(np.intp), bins - 1), minlength=bins))

    def over(self, low: float, high: float) -> Array:
        """The counts of as many bins over a wider range. Each old bin is shared out in proportion."""
        bins, totals = len(self.counts), np.append(0, np.cumsum(self.counts))
        if (low, high) == (self.low, self.high):
            return self.counts
        edges = np.linspace(low, high, bins + 1)[1:-1]
        if self.high > self.low:
            below = np.rint(np.interp(edges, np.linspace(self.low, self.high, bins + 1), totals))
        else:
            below = (edges > self.low) * totals[-1]
        return np.diff(below.astype(np.int64), prepend=0, append=totals[-1])

    def rounding_error(self, step: float) -> float:
        """The error of rounding to multiples of `step`, as a share of the spread of all but the outliers."""
        edges = np.linspace(self.low, self.high, len(self.counts) + 1)
        sizes = np.abs(edges[:-1] + edges[1:]) / 2
        if not self.counts.any():
            return 0.0
        median = np.quantile(sizes, 0.5, weights=self.counts, method="inverted_cdf")
        noise, spread = step / 12**0.5, float(median) / _NORMAL_MEDIAN_SIZE
        return noise / max(spread, noise)


def least_divergent_range(histogram: Histogram, symmetric: bool) -> tuple[float, float]:
    """The window of bins whose 255 levels lose least, by Kullback-Leibler divergence, with the rest saturated."""
    low, high = min(histogram.low, 0), max(histogram.high, 0)
    counts = histogram.over(low, high).astype(np.float64)
    if histogram.low == histogram.high or not counts.any():
        return low, high
    start, stop, best = 0, len(counts), (np.inf, 0, len(counts))
    while stop - start >= KL_LEVELS:
        if (score := _divergence(counts, start, stop)) < best[0]:
            best = score, start, stop
        cuts = [(1, 1)] if symmetric and low < 0 < high else [(1, 1), (2, 0), (0, 2)]
        # The range must go on holding zero, so the end that lies there is never cut.
        cuts = [(left, right) for left, right in cuts if (low < 0 or not left) and (high > 0 or not right)]
        left, right = min(
            cuts, key=lambda cut: counts[start : start + cut[0]].sum() + counts[stop - cut[1] : stop].sum()
        )
        start, stop = start + left, stop - right
    width = (high - low) / len(counts)
    window = min(low + best[1] * width, 0), max(low + best[2] * width, 0)
    if symmetric and low < 0 < high:
        share = max(window[0] / low, window[1] / high)
        return low * share, high * share
    return window


def _divergence(counts: Array, start: int, stop: int) -> float:
    window = counts[start:stop]
    folded = window.copy()
    folded[0] += counts[:start].sum()
    folded[-1] += counts[stop:].sum()
    groups = np.minimum(np.arange(len(window)) // (len(window) // KL_LEVELS), KL_LEVELS - 1)
    means = np.bincount(groups, window) / np.maximum(np.bincount(groups, window > 0), 1)
    levels = means[groups] * (folded > 0)
    if not levels.any():
        return np.inf
    p, q = _smoothed(folded), _smoothed(levels)
    return float((p * np.log(p / q)).sum())


def _smoothed(counts: Array) -> Array:
    """Shares of the whole, with a little moved into the empty bins so that their logarithms are finite."""
    empty = counts == 0
    raised = np.where(
        empty, _EMPTY_SHARE, np.maximum(counts - _EMPTY_SHARE * empty.sum() / (~empty).sum(), _EMPTY_SHARE)
    )
    return raised / raised.sum()
