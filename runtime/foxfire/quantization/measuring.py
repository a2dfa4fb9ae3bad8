"""How far a changed model's values are from the original's."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import origins
from foxfire.graph.loader import Source, load
from foxfire.passes import optimize
from foxfire.quantization.edits.storing import DEQUANTIZED
from foxfire.quantization.sampling.runner import Runner, is_float
from foxfire.quantization.sampling.samples import Samples, feeds, token_mask
from foxfire.quantization.sampling.worst import WorstError, as_array


@dataclass(frozen=True)
class Difference:
    """Over all samples: the norm of the error over the original's norm, the largest error, and the cosine.

    An output also has `worst_error`: the error of its worst sample, row or channel, by which a mode is chosen.
    """

    name: str
    op_type: str
    relative_error: float
    max_error: float
    cosine: float
    worst_error: float | None = None


@dataclass(frozen=True)
class Differences:
    """A layer is named after its node, and its error includes that of the layers before it."""

    layers: tuple[Difference, ...]
    outputs: tuple[Difference, ...]


class _Sums:
    def __init__(self) -> None:
        self.squares = np.zeros(4)  # Of the original, the changed and their difference; then their product.
        self.largest = 0.0

    def add(self, expected: Array, got: Array) -> None:
        if expected.shape != got.shape:  # A shape that depends on the data has changed with it.
            expected, got = np.zeros(1), np.full(1, np.inf)
        elif expected.dtype.kind in "OSTU":
            expected, got = np.ones(expected.shape), np.asarray(expected == got)
        finite = np.isfinite(expected)
        a, b = expected[finite].astype(np.float64), got[finite].astype(np.float64)
        error = np.where(np.isfinite(b), np.abs(a - b), np.inf)
        with np.errstate(all="ignore"):
            self.squares += [np.einsum("i,i", *pair) for pair in ((a, a), (b, b), (error, error), (a, b))]
        self.largest = max(self.largest, float(error.max(initial=0)))

    def difference(self, name: str, op_type: str, worst: float | None = None) -> Difference:
        expected, got, error, product = self.squares.tolist()
        relative = math.sqrt(error / expected) if expected else math.inf if error else 0.0
        cosine = product / math.sqrt(expected * got) if 0 < expected * got < math.inf else float(not error)
        return Difference(name, op_type, relative, self.largest, cosine, worst)


def measure(original: Source, changed: Source, samples: Samples, *, progress: bool = False) -> Differences:
    """Run a model and what `quantize` or `convert` made of it on `samples`, and compare layers and outputs.

    Layers are compared where they are floats. An output of strings counts as 1 where it is kept, and 0 where not.
    """
    before, after = optimize(load(original)), load(changed)
    outputs = [spec.name for spec in before.outputs]
    if outputs != [spec.name for spec in after.outputs]:
        raise FoxfireError(Status.UNIDENTIFIED_NAME, "the models' outputs differ, so one was not made from the other")
    producers = {str(value.name): node for node in before.graph for value in node.outputs}
    present = {value.name for node in after.graph for value in node.outputs}
    rounded = {name + DEQUANTIZED: name for name in producers if name + DEQUANTIZED in present and name not in outputs}
    superseded = set(rounded.values())
    sums, runners = defaultdict[str, _Sums](_Sums), (Runner(before), Runner(after))
    worst = defaultdict[str, WorstError](WorstError)
    for feed in feeds(before, samples, "Measuring" if progress else None):
        expected = {name: value for name, value in runners[0].values(feed) if name in outputs or is_float(value)}
        for name, got in runners[1].values(feed):
            source = rounded.get(name, name)
            if name in superseded or source not in expected:
                continue
            pair = as_array(expected.pop(source)), as_array(got)
            sums[source].add(*pair)
            if source in outputs:
                worst[source].add(*pair, token_mask(feed))
    layers = (sums[name].difference(origins(n)[0], n.op_type) for name, n in producers.items() if name in sums)
    results = (sums[name].difference(name, "", worst[name].error()) for name in outputs if name in sums)
    return Differences(tuple(layers), tuple(results))
