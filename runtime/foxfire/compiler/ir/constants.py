"""Views of constants, whose rearrangements are done once, when the model is compiled."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from foxfire.compiler.ir.buffers import Constant, Origin
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.views import View
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, product


def is_constant(view: View) -> bool:
    numbers = (*view.shape, *view.strides, view.offset)
    return isinstance(view.buffer, Constant) and all(isinstance(each, int) for each in numbers) and 0 not in view.shape


def reader(view: View) -> Callable[[], Array]:
    """The function that gives the elements of a constant view."""
    assert isinstance(view.buffer, Constant)
    make = view.buffer.make
    return lambda: np.ndarray(view.shape, view.dtype, np.ascontiguousarray(make()), view.offset, view.strides)  # type: ignore[arg-type]


def rearranged(view: View, undo: Callable[[Array], Array]) -> list[Origin]:
    """The origins of a Constant made from `view`, whose elements `undo` gives back from that Constant's."""
    buffer = view.buffer
    is_whole = view.permute(view.order()).is_dense and product(view.shape) * view.itemsize == buffer.size
    if not isinstance(buffer, Constant) or not is_whole:
        return []
    # `restore` outlives the compilation, so it must not hold the view, the buffer or the tensor.
    size, shape, dtype, strides = buffer.size, view.shape, view.dtype, view.strides

    def restore(earlier: Callable[[Array], Array], stored: Array) -> Array:
        whole = np.empty(size, np.uint8)  # type: ignore[arg-type]
        np.ndarray(shape, dtype, whole, 0, strides)[...] = undo(stored.view(dtype)).reshape(shape)  # type: ignore[arg-type]
        return earlier(whole)

    return [each._replace(restore=functools.partial(restore, each.restore)) for each in buffer.origins]


def constant_view(
    dtype: str,
    shape: Sequence[Dim],
    make: Callable[[], Array],
    order: Sequence[int] | None = None,
    origins: Sequence[Origin] = (),
) -> View:
    """`make` gives the elements in the order in which they are stored."""
    buffer = Constant(product(shape) * ITEM_SIZES[dtype], lambda: make().astype(dtype, copy=False), origins)
    return View.over(buffer, dtype, shape, order)


def view_of_array(array: Array) -> View:
    return constant_view(array.dtype.name, array.shape, lambda: array)


def filled(dtype: str, shape: Sequence[Dim], number: float) -> View:
    return constant_view(dtype, shape, lambda: np.full(shape, number, dtype))
