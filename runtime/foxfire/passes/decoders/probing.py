"""Computes what a decoder derives from lengths alone: its masks and positions.

Exporters spell these in countless ways, so they are not matched but run, for one unpadded sequence. That needs no
weights and no tokens, and is cheap even at the end of the context.
"""

import numpy as np
import onnx_ir as ir

from foxfire.analysis.stepping import DecoderInterface, Meaning
from foxfire.dtypes import Array
from foxfire.errors import FoxfireError
from foxfire.graph.function import Function, place, subgraphs
from foxfire.graph.symbolic import Dim, Expr, compile_dims, symbols_of
from foxfire.operators.calling import bind
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import is_repeatable, operator_of
from foxfire.operators.traits import Trait

# Masks are tried up to this length at most, and so no packed decoder takes a longer text.
LONGEST_CONTEXT = 1 << 18


class UnpackableError(Exception):
    """Why a packed decoder is not known to give the same answers."""


class BiasedError(UnpackableError):
    """All that is against it is a bias on the scores, such as ALiBi. No token knows of a later one."""


class Probe:
    """A step that gives `new` tokens after `past` others."""

    def __init__(self, function: Function, shapes: Shapes, interface: DecoderInterface, past: int, new: int) -> None:
        self.past, self.new, self.total = past, new, past + new
        self.positions = np.arange(past, past + new)
        self._function, self._shapes = function, shapes
        inputs = {value.name: value for value in function.graph.inputs}
        feed = {inputs[name]: array for name, array in interface.feed([0] * new, past).items() if name in inputs}
        self._input_shapes = {value: array.shape for value, array in feed.items()}
        for state in interface.states:
            self._input_shapes[inputs[state.input]] = tuple(dim or past for dim in state.shape)
        tokens = inputs[interface.named(Meaning.TOKENS)[0]]
        self._known: dict[ir.Value, Array] = {value: array for value, array in feed.items() if value is not tokens}

    def __getitem__(self, wanted: ir.Value) -> Array:
        """It raises UnpackableError if the value depends on the tokens themselves."""
        stack = [wanted]
        while stack:
            value = stack[-1]
            if value in self._known:
                stack.pop()
            elif value.const_value is not None:
                self._known[value] = value.const_value.numpy()
            elif missing := self._missing_inputs(value):
                stack += missing
            else:
                self._compute(value.producer())
        return self._known[wanted]

    def _missing_inputs(self, value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or subgraphs(node) or not is_repeatable(node, self._function.opset(node)):
            raise UnpackableError(f"a mask or a position depends on {value.name!r}")
        if operator_of(node).has(Trait.MEASUREMENT):
            return []
        return [each for each in node.inputs if each is not None and each not in self._known]

    def _compute(self, node: ir.Node | None) -> None:
        assert node is not None
        is_measurement = operator_of(node).has(Trait.MEASUREMENT)
        inputs = [each and (self._stand_in(each) if is_measurement else self._known[each]) for each in node.inputs]
        try:
            results = bind(node, self._function.opset(node))(*inputs)
        except FoxfireError as error:
            raise UnpackableError(f"at a length of {self.total}, {error}") from None
        if not all(isinstance(each, np.ndarray) for each in results):
            raise UnpackableError(f"{place(node)} gives no tensor")
        self._known.update(zip(node.outputs, results, strict=True))  # type: ignore[arg-type]

    def _stand_in(self, value: ir.Value) -> Array:
        """An array of the value's shape."""
        if value in self._known or (shape := self._shapes[value].shape) is None:
            return self[value]
        return np.broadcast_to(np.float32(0), self._sizes(shape))

    def _sizes(self, dims: tuple[Dim, ...]) -> tuple[int, ...]:
        symbols = list(symbols_of(*dims))
        return compile_dims(dims, symbols)([self._size(symbol) for symbol in symbols])

    def _size(self, symbol: Expr) -> int:
        value, axis = self._shapes.sources[symbol]
        return (self._input_shapes.get(value) or self[value].shape)[axis]
