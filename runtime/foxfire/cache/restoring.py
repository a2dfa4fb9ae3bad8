"""Turns an entry's bytes back into objects. Pickles name the functions here, which import little."""

import io
import marshal
import pickle
from collections.abc import Callable, Hashable, Mapping
from types import CellType, FunctionType
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from foxfire.dtypes import Array
from foxfire.forking import import_module, importing

# Objects that an entry only names, such as devices and open files. Its reader has its own under the same names.
Shared: TypeAlias = Mapping[Hashable, Any]
# The name of the entry's own bytes, in which its arrays lie.
MEMORY = "memory"
# A closure that another library made says under this attribute how to make it again, as `__reduce__` would.
REDUCTION = "foxfire_reduction"

_Value = TypeVar("_Value")


class Later(Generic[_Value]):
    """A part of an entry that is seldom needed, and so is unpickled only by `get`. Graphs keep their weights in it."""

    def __init__(self, get: Callable[[], _Value]) -> None:
        self._get = get

    @classmethod
    def of(cls, value: _Value) -> "Later[_Value]":
        return cls(lambda: value)

    def get(self) -> _Value:
        value = self._get()
        self._get = lambda: value
        return value


class _Unpickler(pickle.Unpickler):
    shared: Shared

    def persistent_load(self, name: Hashable) -> Any:
        return self.shared[name]

    def find_class(self, module: str, name: str) -> Any:
        with importing():  # Not around all of the load, which takes LLVM's lock, as a fork does before it waits.
            return super().find_class(module, name)


def restore(pickled: Array, shared: Shared) -> Any:
    unpickler = _Unpickler(io.BytesIO(pickled.tobytes()))
    unpickler.shared = shared
    return unpickler.load()


def later(pickled: Array, shared: Shared) -> Later[Any]:
    return Later(lambda: restore(pickled, shared))


def array(memory: Array, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return np.ndarray(shape, dtype, memory, offset, strides)


def closure(module: str, code: bytes, defaults: Any, keyword_defaults: Any, captured: list[Any]) -> FunctionType:
    cells = tuple(map(CellType, captured))
    function = FunctionType(marshal.loads(code), vars(import_module(module)), None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def same(value: _Value) -> _Value:
    return value
