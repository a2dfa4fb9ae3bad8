"""Where each value of a graph is: in a view for native steps, in a slot for emulated nodes, or not yet computed."""

import functools

import numpy as np
import onnx_ir as ir

from foxfire.compiler.ir.buffers import Buffer, Constant, Derived, Imported, Origin, listed
from foxfire.compiler.ir.formulas import ITEM_SIZES
from foxfire.compiler.ir.steps import Export, LoweredGraph
from foxfire.compiler.ir.terms import Term, constant, load, size_term
from foxfire.compiler.ir.views import Shape, View
from foxfire.compiler.lower.emitter import Emitter
from foxfire.dtypes import numpy_type
from foxfire.graph.function import small_constant
from foxfire.graph.symbolic import Dim, product
from foxfire.operators.kit.facts import Shapes


@functools.cache  # NumPy works a name out anew each time.
def _type_name(code: ir.DataType | None) -> str:
    return "unknown" if code is None else numpy_type(code).name


class Values:
    """`inlined` holds the formulas of values that are computed inside their readers' step."""

    def __init__(self, lowered: LoweredGraph, shapes: Shapes, emitter: Emitter) -> None:
        self._lowered, self._shapes, self._emitter = lowered, shapes, emitter
        self.views: dict[ir.Value, View] = {}
        self.inlined: dict[ir.Value, Term] = {}
        self._slots: dict[ir.Value, int] = {}

    def dtype(self, value: ir.Value) -> str:
        return _type_name(self._shapes[value].dtype)

    def shape(self, value: ir.Value) -> Shape:
        shape = self._shapes[value].shape
        assert shape is not None
        return shape

    def new_slot(self, value: ir.Value) -> int:
        self._slots[value] = self.unnamed_slot()
        return self._slots[value]

    def unnamed_slot(self) -> int:
        self._lowered.slot_count += 1
        return self._lowered.slot_count - 1

    def term(self, value: ir.Value) -> Term:
        if value in self.inlined:
            return self.inlined[value]
        if product(self.shape(value)) == 1:
            if (known := small_constant(value)) is not None:
                return constant(known.item(), self.dtype(value))
            if contents := self._shapes[value].contents:
                return size_term(contents[0], self.dtype(value))
        return load(self.view(value))

    def view(self, value: ir.Value) -> View:
        if value not in self.views:
            dtype, shape = self.dtype(value), self.shape(value)
            self.views[value] = View.over(self._buffer(value, dtype, product(shape) * ITEM_SIZES[dtype]), dtype, shape)
        return self.views[value]

    def _buffer(self, value: ir.Value, dtype: str, size: Dim) -> Buffer:
        if value.const_value is not None:
            return Constant(size, value.const_value.numpy, [Origin(value.const_value, np.asarray)])
        if value in self._slots:
            return Imported(size, self._slots[value], dtype, self.shape(value))
        contents = self._shapes[value].contents
        assert contents is not None
        return Derived(size, functools.partial(listed, dtype), contents)

    def slot(self, value: ir.Value) -> int:
        """A slot that holds the value as an ordinary dense tensor."""
        if value in self._slots:
            return self._slots[value]
        if value.const_value is not None:
            self._lowered.constants[self.new_slot(value)] = value.const_value
            return self._slots[value]
        self._slots[value] = self.export(self.view(value))
        return self._slots[value]

    def export(self, view: View) -> int:
        """A new slot, which holds the view's elements as an ordinary dense tensor."""
        is_whole = view.is_dense and view.offset == 0 and view.buffer.size == product(view.shape) * view.itemsize
        if not is_whole or isinstance(view.buffer, Constant | Derived):
            with self._emitter.shared():
                view = self._emitter.compute(load(view), view.shape, range(view.rank))
        slot = self.unnamed_slot()
        self._lowered.items.append(Export(view.buffer, view.dtype, view.shape, slot))
        return slot
