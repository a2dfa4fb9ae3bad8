"""Keeps a Function for the inputs that have no plan, without keeping a second copy of its weights."""

from collections.abc import Callable
from typing import NamedTuple

import onnx_ir as ir

from foxfire.compiler.ir.buffers import Constant
from foxfire.compiler.ir.steps import Emulation, LoweredGraph
from foxfire.compiler.run.machine import Machine
from foxfire.compiler.run.resources import Resources, constants_of
from foxfire.dtypes import Array, numpy_type
from foxfire.graph.copying import copy_function
from foxfire.graph.function import Function, all_graphs
from foxfire.graph.tensors import DeferredTensor, constant_tensor, holds_memory, is_large
from foxfire.values import HOST_MEMORY


class _Packed(NamedTuple):
    constant: Constant
    restore: Callable[[Array], Array]


class Originals:
    """Where the interpreter is to find each weight of `given`: in its packed form, in its file, or else in a copy.

    It must be made before the Resources are, which drop the constants' origins.
    """

    def __init__(self, given: Function, lowered: LoweredGraph, machine: Machine) -> None:
        self._given, self._on_host = given, machine.memory is HOST_MEMORY
        # With fixed shapes and only native steps there is one plan, and no other input.
        self._are_needed = bool(lowered.readings) or any(isinstance(item, Emulation) for item in lowered.items)
        self._emulated = {id(tensor) for graph in lowered.all_graphs() for tensor in graph.constants.values()}
        self._packed: dict[int, _Packed] = {}
        for constant in constants_of(lowered):
            for tensor, restore, is_exact in constant.origins:
                # Rounded values serve only where the exact ones would take a copy.
                is_at_hand = id(tensor) in self._packed or id(tensor) in self._emulated or not holds_memory(tensor)
                if is_exact or not is_at_hand:
                    self._packed[id(tensor)] = _Packed(constant, restore)

    def copied_bytes(self) -> int:
        """What the copies take of the device's memory."""
        if not self._are_needed or not self._on_host:
            return 0
        tensors = {id(tensor): tensor for _, tensor in _weights(self._given) if holds_memory(tensor)}
        copied = (tensors[key] for key in tensors.keys() - self._packed.keys() - self._emulated)
        return sum(tensor.size * numpy_type(tensor.dtype).itemsize for tensor in copied)

    def function(self, resources: Resources) -> Function | None:
        """`given`, holding no more than was counted."""
        if not self._are_needed or not self._on_host:
            return self._given if self._are_needed else None
        function = copy_function(self._given)
        kept: dict[int, ir.TensorProtocol] = {}
        for value, tensor in _weights(function):
            if id(tensor) not in kept:
                kept[id(tensor)] = self._to_keep(tensor, resources)
            value.const_value = kept[id(tensor)]
        return function

    def _to_keep(self, tensor: ir.TensorProtocol, resources: Resources) -> ir.TensorProtocol:
        if (packed := self._packed.get(id(tensor))) is None:
            return constant_tensor(tensor.numpy()) if holds_memory(tensor) else tensor
        stored, restore = resources.stored(packed.constant), packed.restore
        code, shape = tensor.dtype, tensor.shape.numpy()
        return DeferredTensor(lambda: restore(stored).view(numpy_type(code)).reshape(shape), code, shape)


def _weights(function: Function) -> list[tuple[ir.Value, ir.TensorProtocol]]:
    values = (value for graph in all_graphs(function.graph) for value in graph.initializers.values())
    pairs = ((value, value.const_value) for value in values if value.const_value is not None)
    return [(value, tensor) for value, tensor in pairs if is_large(tensor.shape.numpy())]
