"""Runs of different lengths, laid end to end in one array."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.limits import check_tensor_size


def run_starts(lengths: Array) -> Array:
    return np.cumsum(lengths, dtype=np.int64) - lengths


def run_numbers(lengths: Array) -> Array:
    """For each position, the run that it belongs to."""
    check_tensor_size([int(lengths.sum(dtype=np.float64))], 8)
    return np.repeat(np.arange(len(lengths)), lengths)


def joined_ranges(starts: Array | int, lengths: Array) -> Array:
    """range(start, start + length) for each run."""
    runs = run_numbers(lengths)
    return np.arange(len(runs)) + (starts - run_starts(lengths))[runs]
