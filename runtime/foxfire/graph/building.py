"""Builds nodes that belong to no graph yet."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.graph.function import constant
from foxfire.graph.tensors import constant_tensor


class Builder:
    """`op.Add(x, y)` makes a node of one opset, whatever the model's is, and returns its output.

    An input may also be an array, an int or a list of ints (int64), or a float, which takes the type of the node's
    last input that is a value.
    """

    def __init__(self, opset: int, domain: str = "") -> None:
        self._opset = opset
        self._domain = domain

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return functools.partial(self._value, op_type)

    def node(self, op_type: str, /, *inputs: Any, outputs: int = 1, **attributes: Any) -> ir.Node:
        like = next((each for each in reversed(inputs) if isinstance(each, ir.Value)), None)
        values = [self._input(each, like) for each in inputs]
        return ir.node(op_type, values, attributes, domain=self._domain, version=self._opset, num_outputs=outputs)

    def _value(self, op_type: str, /, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def _input(self, given: Any, like: ir.Value | None) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        if isinstance(given, float):
            return self.CastLike(np.array(given), like)
        return constant(constant_tensor(given if isinstance(given, np.ndarray) else np.array(given, np.int64)))
