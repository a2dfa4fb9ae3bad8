"""Chooses, for each run of a model of texts, whether to compute its masked positions."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from foxfire.analysis.padding.recipe import Indices, Packing
from foxfire.backends.protocol import Executable
from foxfire.context import RunContext
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Expr, compile_dims
from foxfire.limits import LIMITS
from foxfire.tracing import TraceLevel

# With less padding than this, moving the tokens costs what skipping saves.
_LEAST_SHARE = 1 / 16
# They only have to be there. One token is a number that no guard refuses.
_UNUSED = Indices(np.zeros(1, np.int64), np.zeros(1, np.int64), np.arange(2))


def index_tokens(kept: Array) -> Indices[Array]:
    """`kept` has something in every row."""
    offsets = np.concatenate([[0], kept.sum(1).cumsum()])
    places = np.maximum(kept.cumsum().reshape(kept.shape) - 1, offsets[:-1, None])
    return Indices(np.flatnonzero(kept), places.ravel(), offsets)


def _shape_test(packing: Packing) -> Callable[[tuple[int, ...]], bool]:
    """Whether the model takes a batch of some shape, and its values then have the shapes of the proof."""
    symbols = [dim for dim in packing.sizes if isinstance(dim, Expr)]
    evaluate = compile_dims([guard.dim for guard in packing.guards], symbols)

    def fits(shape: tuple[int, ...]) -> bool:
        values = evaluate([size for size, dim in zip(shape, packing.sizes, strict=True) if isinstance(dim, Expr)])
        return all(guard.holds(value) for guard, value in zip(packing.guards, values, strict=True))

    return functools.lru_cache(LIMITS.max_cached_plans)(fits)


class PaddingSkipper:
    """The Executable of a model, made from that of the Function which has its packed form too."""

    def __init__(self, both: Executable, packing: Packing) -> None:
        self._both, self._packing = both, packing
        self._unused = dict(zip(packing.indices, _UNUSED, strict=True))
        self._fits = _shape_test(packing)

    def run(self, inputs: Mapping[str, Any], outputs: Sequence[str], context: RunContext) -> dict[str, Any]:
        start_ns, padded = time.monotonic_ns(), {**inputs, **self._unused}
        kept = self._kept(inputs, outputs)
        if kept is None or not self._conditions_hold(padded, outputs, kept, context):
            return self._both.run(padded, outputs, context)
        packed = {**inputs, **dict(zip(self._packing.indices, index_tokens(kept), strict=True))}
        if context.trace is not None:
            args = {"tokens": str(np.count_nonzero(kept)), "positions": str(kept.size)}
            context.trace.add("pack", TraceLevel.RUNTIME, start_ns, time.monotonic_ns(), args)
        names = [self._packing.outputs[name] for name in outputs]
        results = self._both.run(packed, names, context)
        return {output: results[name] for output, name in zip(outputs, names, strict=True)}

    def _kept(self, inputs: Mapping[str, Any], outputs: Sequence[str]) -> Array | None:
        """None if the inputs alone show that the run is to be computed in full."""
        packing = self._packing
        mask = inputs[packing.mask]
        if np.count_nonzero(mask) >= mask.size * (1 - _LEAST_SHARE) or not packing.outputs.keys() >= {*outputs}:
            return None
        texts = [inputs[name] for name in packing.texts]
        if any(each.shape[:2] != mask.shape for each in texts) or not self._fits(mask.shape):
            return None
        if not all(np.isfinite(each).all() for each in texts if each.dtype.kind == "f"):  # No mask hides a NaN.
            return None
        kept = mask != 0
        return kept if kept.any(1).all() else None

    def _conditions_hold(
        self, inputs: Mapping[str, Any], outputs: Sequence[str], kept: Array, context: RunContext
    ) -> bool:
        conditions = {each for name in outputs for each in self._packing.conditions[name]}
        witnesses = {name: self._packing.witnesses[name] for each in conditions for name in each.reads}
        results = self._both.run(inputs, sorted(witnesses.values()), context) if witnesses else {}
        values = {name: results[output] for name, output in witnesses.items()}
        return all(each.holds(values, kept) for each in conditions)
