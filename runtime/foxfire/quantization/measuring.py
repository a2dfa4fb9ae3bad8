"""How far a changed model's values are from the original's."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array, Value
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import origins
from foxfire.graph.loader import Source, load
from foxfire.passes import optimize
from foxfire.quantization.integers import DEQUANTIZED
from foxfire.quantization.samples import Runner, Samples, feeds, is_float


@dataclass(frozen=True)
class Difference:
    """Over all samples: the norm of the error over the original's norm, the largest error, and the cosine."""

    name: str
    op_type: str
    relative_error: float
    max_error: float
    cosine: float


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
        finite = np.isfinite(expected)
        a, b = expected[finite].astype(np.float64), got[finite].astype(np.float64)
        error = np.where(np.isfinite(b), np.abs(a - b), np.inf)
        with np.errstate(all="ignore"):
            self.squares += [np.einsum("i,i", *pair) for pair in ((a, a), (b, b), (error, error), (a, b))]
        self.largest = max(self.largest, float(error.max(initial=0)))

    def difference(self, name: str, op_type: str) -> Difference:
        expected, got, error, product = self.squares.tolist()
        relative = math.sqrt(error / expected) if expected else math.inf if error else 0.0
        cosine = product / math.sqrt(expected * got) if 0 < expected * got < math.inf else float(not error)
        return Difference(name, op_type, relative, self.largest, cosine)


def measure(original: Source, changed: Source, samples: Samples, *, progress: bool = False) -> Differences:
    """Run a model and what `quantize` or `convert` made of it on `samples`, and compare layers and outputs.

    Layers are compared where they are floats, and outputs where they are numbers.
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

    def is_compared(name: str, value: Value) -> bool:
        return is_float(value) or (name in outputs and isinstance(value, np.ndarray) and value.dtype.kind in "biu")

    for feed in feeds(before, samples, "Measuring" if progress else None):
        expected = {name: value for name, value in runners[0].values(feed) if is_compared(name, value)}
        for name, got in runners[1].values(feed):
            source = rounded.get(name, name)
            if name not in superseded and isinstance(wanted := expected.pop(source, None), np.ndarray):
                sums[source].add(wanted, np.asarray(got))
    layers = (sums[name].difference(origins(n)[0], n.op_type) for name, n in producers.items() if name in sums)
    return Differences(tuple(layers), tuple(sums[name].difference(name, "") for name in outputs if name in sums))
