"""Records the range and the histogram of every float32 value of a model."""

import copy
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foxfire.drafts import write_text
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.graph.loader import Source, load
from foxfire.passes import optimize
from foxfire.quantization.sampling.histograms import Histogram
from foxfire.quantization.sampling.runner import Runner
from foxfire.quantization.sampling.samples import Feed, Samples, feeds

_FORMAT, _VERSION = "foxfire-quantization-profile", 1
_MAX_BINS = 1 << 14
_MAX_KEPT_BYTES = 256 << 20


class Profile:
    """What `profile` saw. It belongs to one model, and serves every way of quantizing it."""

    def __init__(self, model: str, histograms: Mapping[str, Histogram | None], runs: Sequence[Feed] = ()) -> None:
        self._model = model
        self._histograms = histograms  # None for a value that was not always finite.
        self._runs = runs  # The samples, to measure errors on. They are never saved.

    def save(self, path: str | os.PathLike[str]) -> None:
        values = {
            name: each and {"min": each.low, "max": each.high, "histogram": each.counts.tolist()}
            for name, each in self._histograms.items()
        }
        document = {"format": _FORMAT, "version": _VERSION, "model": self._model, "values": values}
        write_text(path, json.dumps(document, separators=(",", ":")) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Profile":
        try:
            document = json.loads(Path(path).read_bytes())
            if not isinstance(document, dict) or document.get("format") != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            if document.get("version") != _VERSION:
                message = f"profile {os.fspath(path)!r} has version {document.get('version')!r:.40}, not {_VERSION}"
                raise FoxfireError(Status.UNSUPPORTED_VERSION, message)
            if not isinstance(document.get("model"), str) or not isinstance(document.get("values"), dict):
                raise ValueError("expected the string 'model' and the object 'values'")
            return cls(document["model"], {name: _read(name, each) for name, each in document["values"].items()})
        except (OSError, ValueError, RecursionError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise FoxfireError(Status.INVALID_VALUE, f"cannot read profile {os.fspath(path)!r}: {cause}") from None


def _read(name: str, entry: Any) -> Histogram | None:
    if entry is None:
        return None
    try:
        low, high, counts = float(entry["min"]), float(entry["max"]), np.array(entry["histogram"], np.int64)
        is_range = low <= high and max(-low, high) <= float(np.finfo(np.float32).max)
        if is_range and counts.ndim == 1 and 0 < len(counts) <= _MAX_BINS and 0 <= counts.min() <= counts.max() < 2**48:
            return Histogram(low, high, counts)
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"value {name!r} needs a finite 'min' and 'max' in that order, and a 'histogram' of counts")


def profile(model: Source, samples: Samples, *, bins: int = 2048, progress: bool = False) -> Profile:
    """Run the model on `samples`: a dict of inputs with the samples along their first axis, or any number of such."""
    if not 1 <= bins <= _MAX_BINS:
        raise FoxfireError(Status.INVALID_PROPERTY, f"bins must be from 1 to {_MAX_BINS}, got {bins}")
    original = load(model)
    function, kept = optimize(original), list[Feed]()

    def keeping(runs: Iterable[Feed]) -> Iterable[Feed]:
        size = 0
        for run in runs:
            yield run
            if size < _MAX_KEPT_BYTES:
                kept.append(copy.deepcopy(dict(run)))
                size += sum(getattr(each, "nbytes", 0) or sys.getsizeof(each) for each in run.values())

    histograms = record_histograms(function, keeping(feeds(function, samples, "Profiling" if progress else None)), bins)
    return Profile(_fingerprint(original), histograms, kept)


def record_histograms(function: Function, runs: Iterable[Feed], bins: int) -> dict[str, Histogram | None]:
    runner, histograms = Runner(function), dict[str, Histogram | None]()
    for run in runs:
        for name, value in runner.values(run):
            if isinstance(value, np.ndarray) and value.dtype == np.float32 and value.size:
                is_finite = histograms.get(name, True) and math.isfinite(value.min()) and math.isfinite(value.max())
                histograms[name] = Histogram.of(value, bins, histograms.get(name)) if is_finite else None
    return histograms


def samples_of(given: Profile) -> Sequence[Feed]:
    """Those that the profile was made from. One that was read from a file has none."""
    return given._runs


def histograms_for(given: Profile | None, original: Function) -> Mapping[str, Histogram | None]:
    if not isinstance(given, Profile):
        raise FoxfireError(Status.INVALID_VALUE, f"expected a Profile, got {type(given).__name__}")
    if given._model != _fingerprint(original):
        raise FoxfireError(
            Status.INVALID_VALUE, "the profile is of another model, or of other weights; profile this one"
        )
    return given._histograms


def _fingerprint(function: Function) -> str:
    digest = hashlib.sha256()
    for node in function.graph:
        digest.update(repr([node.op_type, *(value and value.name for value in (*node.inputs, *node.outputs))]).encode())
    for _, value in sorted(function.graph.initializers.items()):
        if value.const_value is not None and value.const_value.dtype.is_floating_point():
            digest.update(value.const_value.numpy().tobytes())
    return f"sha256:{digest.hexdigest()}"
