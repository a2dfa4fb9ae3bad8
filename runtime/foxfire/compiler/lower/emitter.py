"""What lowerings ask of a backend: steps that compute a formula or a reduction."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np
import onnx_ir as ir

from foxfire.compiler.ir.buffers import Buffer, typical
from foxfire.compiler.ir.constants import constant_view, is_constant, reader, rearranged
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.steps import Item, Label, Step
from foxfire.compiler.ir.terms import Term, load
from foxfire.compiler.ir.views import Shape, View, collapse
from foxfire.graph.symbolic import Dim, product
from foxfire.report import ROUNDED

_Made = TypeVar("_Made")


def with_innermost(order: Sequence[int], axis: int) -> list[int]:
    return [*(each for each in order if each != axis), axis]


def main_order(term: Term, shape: Shape) -> list[int]:
    """The order of axes in the first full-sized tensor that a formula reads."""
    views = (part.detail.pad_rank(before=len(shape) - part.detail.rank) for part in term.parts() if part.op == "load")
    for view in views:
        if view.lookups and view.rank > 2 and view.shape[1] != 1 and view.is_contiguous(1):
            return [0, *range(2, view.rank), 1]  # An image keeps its channels last when its pixels are looked up.
        if typical(product(view.shape)) == typical(product(shape)) and not view.is_broadcast:
            return view.order()
    return list(range(len(shape)))


def merged(term: Term, views: list[View], shape: Shape, parts: Sequence[Sequence[int]]) -> tuple[Term, list[View]]:
    """Rearranges the term's views and `views`: the axes of each part in turn, in as few dimensions as can be."""
    spread = {view: view.broadcast_to(shape) for view in (*term.views(), *views)}
    dims: list[Dim] = []
    strides: dict[View, list[Dim]] = {view: [] for view in spread}
    for axes in parts:
        own, runs = collapse([shape[a] for a in axes], [[view.strides[a] for a in axes] for view in spread.values()])
        dims += own or [1]
        for kept, each in zip(strides.values(), runs, strict=True):
            kept += each or [0]
    changed = {view: replace(view, shape=tuple(dims), strides=tuple(strides[view])) for view in spread}
    return term.rearrange(changed.__getitem__), [changed[view] for view in views]


def reduction_layout(
    term: Term, shape: Shape, order: Sequence[int], axes: Sequence[int]
) -> tuple[View, list[int], list[int], list[int]]:
    """A view for the result; the axes whose size is not 1, outermost first; and of those, the kept and the reduced."""
    out = View.fresh(term.dtype, [1 if axis in axes else dim for axis, dim in enumerate(shape)], order)
    moving = [axis for axis in order if shape[axis] != 1]
    kept, reduced = ([axis for axis in moving if (axis in axes) is wanted] for wanted in (False, True))
    return out, moving, kept, reduced


class Emitter(ABC):
    """Appends the steps of one graph to `items`. `owner` and `label` are given to each new step.

    With `may_read_weights`, a lowering may choose by their values among steps that take no more memory. With
    `may_round`, it may compute in less precision than the model asks for, and then adds its node to `rounded_nodes`.
    """

    # What a report says of those nodes.
    rounding = ROUNDED

    def __init__(self, may_read_weights: bool, may_round: bool = False) -> None:
        self.may_read_weights, self.may_round = may_read_weights, may_round
        self.items: list[Item] = []
        self.rounded_nodes: list[ir.Node] = []
        self.owner: int | None = None
        self.label = Label(())
        self._conversions: dict[tuple[View, str, tuple[int, ...]], View] = {}
        self._made: dict[Hashable, Any] = {}

    @abstractmethod
    def store(self, term: Term, out: View) -> View:
        """Compute a formula that does not reduce, broadcast to the shape of `out`, which is returned."""

    @abstractmethod
    def store_rows(self, term: Term, shape: Shape, out: View) -> View:
        """Compute a formula that reduces along the last axis of `shape`. In `out` that axis may have size 1."""

    @abstractmethod
    def reduce(self, op: str, term: Term, shape: Shape, axes: Sequence[int]) -> View:
        """One of REDUCTIONS over any axes, which are kept with size 1."""

    def supports(self, dtype: str) -> bool:
        return dtype in ITEM_SIZES

    def add_step(self, call: Any, buffers: list[Buffer], out: View) -> None:
        """`buffers` are all that the step uses, that of `out` among them."""
        self.items.append(Step(self.owner, self.label, call, buffers, (out.buffer,)))

    def also_writes(self, view: View) -> None:
        """Give the last step a second result."""
        step = self.items[-1]
        assert isinstance(step, Step)
        step.writes += (view.buffer,)

    @contextmanager
    def shared(self) -> Iterator[None]:
        """For steps whose results any node may use."""
        owner, self.owner = self.owner, None
        yield
        self.owner = owner

    @contextmanager
    def conditionally(self) -> Iterator[None]:
        """For steps that may be skipped or repeated, and whose conversions no later step may therefore use."""
        kept = dict(self._conversions), dict(self._made)
        yield
        self._conversions, self._made = kept

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """What `make` gave when the key was first met. Weights that several nodes read are thus prepared once."""
        if key not in self._made:
            self._made[key] = make()
        return cast(_Made, self._made[key])

    def compute(self, term: Term, shape: Shape, order: Sequence[int] | None = None) -> View:
        return self.store(term, View.fresh(term.dtype, shape, main_order(term, shape) if order is None else order))

    def copy(self, view: View, order: Sequence[int], dtype: str | None = None) -> View:
        key = view, dtype or view.dtype, tuple(order)
        if key in self._conversions:
            return self._conversions[key]
        if is_constant(view) and not view.is_broadcast:
            stored = view.permute(order)
            origins = rearranged(stored, np.asarray) if key[1] == view.dtype else []
            self._conversions[key] = constant_view(key[1], view.shape, reader(stored), order, origins)
        else:
            with self.shared():
                self._conversions[key] = self.compute(load(view).cast(key[1]), view.shape, order)
        return self._conversions[key]

    def dense(self, view: View, order: Sequence[int]) -> View:
        """The same numbers without gaps, with the axes in this order."""
        return view if view.permute(order).is_dense else self.copy(view, order)

    def along(self, view: View, axis: int, dtype: str) -> View:
        """The same numbers as `dtype`, with those along `axis` side by side."""
        axis %= view.rank
        if view.dtype == dtype and view.is_contiguous(axis):
            return view
        return self.copy(view, with_innermost(view.order(), axis), dtype)

    def reshape(self, view: View, shape: Shape) -> View:
        return view.reshape(shape) or View.over(self.copy(view, range(view.rank)).buffer, view.dtype, shape)
