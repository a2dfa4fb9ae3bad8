"""The memory that steps read and write, with sizes that are symbolic until a run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, compile_dims, symbols_of

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(eq=False)
class Buffer:
    """`size` bytes that steps write."""

    size: Dim


class Origin(NamedTuple):
    """The model's `tensor` that a Constant holds all of. `restore` gives its bytes from the Constant's.

    Unless it `is_exact`, those are the values as they were rounded.
    """

    tensor: ir.TensorProtocol
    restore: Callable[[Array], Array]
    is_exact: bool = True


@dataclass(eq=False)
class Constant(Buffer):
    make: Callable[[], Array]
    origins: Sequence[Origin] = ()


@dataclass(eq=False)
class Derived(Buffer):
    """A table that depends on shapes alone, made once for each plan as `make(*dims)`."""

    make: Callable[..., Array]
    dims: tuple[Dim, ...]


def listed(dtype: str, *numbers: int) -> Array:
    """Makes the Derived table that holds its own dims."""
    return np.array(numbers, dtype)


@dataclass(eq=False)
class Imported(Buffer):
    """The tensor in a slot."""

    slot: int
    dtype: str
    shape: tuple[Dim, ...]


@dataclass(frozen=True)
class Address:
    """A place in a buffer, in bytes."""

    buffer: Buffer
    offset: Dim = 0


@functools.lru_cache(4096)
def typical(dim: Dim) -> int:
    """A size with every unknown at 256. It guides choices of layout, and no result depends on it."""
    if isinstance(dim, int):
        return dim
    symbols = list(symbols_of(dim))
    return compile_dims([dim], symbols)([256] * len(symbols))[0]
