"""Views of constants, whose rearrangements are done once, when the model is compiled."""

from collections.abc import Callable, Sequence

import numpy as np

from foxfire.compiler.ir.buffers import Constant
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


def constant_view(
    dtype: str, shape: Sequence[Dim], make: Callable[[], Array], order: Sequence[int] | None = None
) -> View:
    """`make` gives the elements in the order in which they are stored."""
    buffer = Constant(product(shape) * ITEM_SIZES[dtype], lambda: make().astype(dtype, copy=False))
    return View.over(buffer, dtype, shape, order)


def filled(dtype: str, shape: Sequence[Dim], number: float) -> View:
    return constant_view(dtype, shape, lambda: np.full(shape, number, dtype))
