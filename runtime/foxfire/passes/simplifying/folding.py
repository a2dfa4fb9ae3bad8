"""Computes at load what no input can change.

A small result is computed at once. One made from large weights is only described, and is computed when a backend
reads it, so a check makes the same decisions as a load without having the weights. A small result of weights, such
as their mean, is described too but stays a node, until the large results that read it have been folded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any

import numpy as np
import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.dtypes import Array, numpy_type
from foxfire.errors import FoxfireError
from foxfire.forking import importing
from foxfire.graph.extract import extract
from foxfire.graph.function import Function, all_graphs, constant, reads, subgraphs
from foxfire.graph.tensors import DeferredTensor, holds_memory, is_large
from foxfire.operators.calling import bind
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import is_matrix_product, is_random, never_fails, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import Replacement, Rewriter, Rule, is_operator, is_used, rule

# Kinds of operator whose work is in proportion to their inputs and outputs.
_CHEAP = (
    *(Trait.ELEMENTWISE, Trait.MOVEMENT, Trait.REDUCTION, Trait.CUMULATIVE),
    *(Trait.NORMALIZATION, Trait.SCATTER, Trait.GENERATOR, Trait.MEASUREMENT, Trait.INFALLIBLE),
)
# Folding may add this much to a model, and as much again as its weights: a shared weight may be needed in two forms.
_SPARE_BYTES = 64 << 20
_MAX_STEPS = 48
# Of floats whose shapes fit, these have an answer for any values.
_ARITHMETIC = (Trait.ELEMENTWISE, Trait.REDUCTION, Trait.NORMALIZATION)
_MAX_MULTIPLY_ADDS = 1 << 32

# An element type and a shape.
_Result = tuple[int, tuple[int, ...]]


class DerivedTensor(DeferredTensor):
    """Computed from other tensors when it is read. `steps` counts the computations that one read may take."""

    def __init__(
        self, compute: Callable[..., Any], sources: Sequence[ir.TensorProtocol | None], code: int, shape: Sequence[int]
    ) -> None:
        super().__init__(lambda: compute(*(each and each.numpy() for each in sources)).view(), code, shape)
        self.steps = steps_from(sources)
        self.holds_memory = any(holds_memory(each) for each in sources if each is not None)


def steps_from(sources: Sequence[ir.TensorProtocol | None]) -> int:
    return 1 + sum(each.steps for each in sources if isinstance(each, DerivedTensor))


class Allowance:
    """Bounds the memory that new constants add."""

    def __init__(self, function: Function) -> None:
        values = (value for graph in all_graphs(function.graph) for value in graph.initializers.values())
        self._left = _SPARE_BYTES + sum(map(_bytes, values))
        # Results of weights whose nodes stay.
        self.described: dict[ir.Value, DerivedTensor] = {}

    def tensor(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        return None if value is None else self.described.get(value, value.const_value)

    def _is_needed_once(self, value: ir.Value) -> bool:
        readers = [node for node in value.consumers() if node.outputs[0] not in self.described]
        return len(readers) == 1 and not value.is_graph_output()

    def allows(self, sources: Sequence[ir.Value | None], new_bytes: int) -> bool:
        """Whether there is room for `new_bytes` made from the constants `sources`. If so, it is taken."""
        freed = sum(_bytes(value) for value in set(sources) if value is not None and self._is_needed_once(value))
        if new_bytes - freed > self._left:
            return False
        self._left -= new_bytes - freed
        return True


def _result_bytes(results: Sequence[_Result]) -> int:
    return sum(math.prod(shape) * numpy_type(code).itemsize for code, shape in results)


def _tensor_bytes(tensor: ir.TensorProtocol | None) -> int:
    return 0 if tensor is None else tensor.size * numpy_type(tensor.dtype).itemsize


def _bytes(value: ir.Value) -> int:
    return _tensor_bytes(value.const_value)


class _When(Enum):
    NOW = auto()
    # When a backend reads it.
    LATER = auto()
    # The node stays. Its result is computed if one that is made from it is read.
    IF_NEEDED = auto()


def _when(node: ir.Node, results: Sequence[_Result], allowance: Allowance) -> _When | None:
    """When the results of a node of constants are to be computed, or None if that is in every run."""
    given = {value: tensor for value in node.inputs if value and (tensor := allowance.tensor(value)) is not None}
    large = [is_large(shape) for _, shape in results]
    described = [is_large(tensor.shape.numpy()) for value, tensor in given.items() if value in allowance.described]
    of_weights = described or any(is_large(tensor.shape.numpy()) for tensor in given.values())
    if not of_weights and not any(large):
        return _When.NOW
    if not _surely_answers(node, results):
        return None
    # Whatever is small may be read by a check, so it must not depend on a weight.
    if not any(large):
        return _When.IF_NEEDED
    if _result_bytes(results) > sum(map(_tensor_bytes, given.values())):
        return _When.IF_NEEDED if of_weights and is_operator(node, "Cast") else None
    # Widened weights stay narrow, for a backend to widen, unless their statistics would be taken in every run.
    is_only_widened = described and all(described) and not operator_of(node).has(Trait.NORMALIZATION)
    if is_only_widened or not all(large):
        return None
    return _When.LATER if of_weights else _When.NOW


def _without_forks(call: Callable[..., Any], *arrays: Any) -> Any:
    with importing():  # A fork must wait for BLAS too.
        return call(*arrays)


def fold_constants(allowance: Allowance) -> Rule:
    @rule()
    def fold(node: ir.Node, rewriter: Rewriter) -> Replacement:
        """An operator of constants -> its result, unless that is large and larger than they are."""
        given = [value for value in node.inputs if value is not None]
        if any(allowance.tensor(value) is None or value.dtype == ir.DataType.STRING for value in given):
            return None
        results = _static_results(node, rewriter.function) if _is_cheap(node) else None
        if results is None:
            return None
        used = [result for value, result in zip(node.outputs, results, strict=True) if is_used(value)] or results
        when, tensors = _when(node, used, allowance), [allowance.tensor(value) for value in node.inputs]
        if when is None or steps_from(tensors) > _MAX_STEPS:
            return None
        if when is not _When.IF_NEEDED and not allowance.allows(node.inputs, _result_bytes(used)):
            return None
        try:
            call = bind(node, rewriter.opset(node))
            if when is _When.NOW:
                return call(*(each and each.numpy() for each in tensors))  # type: ignore[return-value]
        except FoxfireError:
            return None  # The node may never run, and if it does the error is its own.
        call = functools.partial(_without_forks, call) if is_matrix_product(node) else call
        derived = [
            DerivedTensor(lambda *arrays, index=index: call(*arrays)[index], tensors, *result)
            for index, result in enumerate(results)
        ]
        if when is _When.LATER:
            return [constant(each) if is_large(each.shape.numpy()) else None for each in derived]
        for value, tensor in zip(node.outputs, derived, strict=True):
            allowance.described[value], value.dtype, value.shape = tensor, tensor.dtype, ir.Shape(tensor.shape)
        return None

    return fold


def _surely_answers(node: ir.Node, results: Sequence[_Result]) -> bool:
    """Whether it may be computed of weights that have not been read yet, in a time that suits a load."""
    if never_fails(node):
        return True
    if is_random(node) or not all(ir.DataType(code).is_floating_point() for code, _ in results):
        return False
    if not is_matrix_product(node):
        return operator_of(node).has(*_ARITHMETIC)
    # The sizes of two matrices and of their product multiply to the square of its work.
    sizes = (each.const_value.size for each in node.inputs[:2] if each and each.const_value)
    return math.prod(sizes) * math.prod(results[0][1]) <= _MAX_MULTIPLY_ADDS**2


def _is_cheap(node: ir.Node) -> bool:
    """Of bounded sizes, so is a matrix product. DequantizeLinear is left out, for backends to fuse."""
    return not node.domain and (operator_of(node).has(*_CHEAP) or is_matrix_product(node))


def _static_results(node: ir.Node, function: Function) -> list[_Result] | None:
    """The element type and shape of each output of a node that reads only constants, if they are certain."""
    if not operator_of(node).kernel(function.opset(node)):
        return None
    described = dict.fromkeys(value for value in node.inputs if value is not None and value.const_value is None)
    alone = extract(function, [node], list(described), node.outputs)
    shapes, copy = analyze(alone), alone.graph[0]
    if not shapes.has_rule(copy) or not all(isinstance(g.dim, int) and g.holds(g.dim) for g in shapes.guards(copy)):
        return None
    infos = [shapes[value] for value in copy.outputs]
    if any(info.dtype == ir.DataType.STRING or not _all_known(info.shape) for info in infos):
        return None
    return [(int(info.dtype), info.shape) for info in infos]  # type: ignore[arg-type, misc]


def _all_known(dims: Sequence[object] | None) -> bool:
    return dims is not None and all(isinstance(dim, int) for dim in dims)


def fold_known_contents(allowance: Allowance) -> Rule:
    doubtful: set[ir.Value] = set()

    @rule()
    def fold(node: ir.Node, rewriter: Rewriter) -> Replacement:
        """Arithmetic on dimensions that are fixed -> its result."""
        shapes = rewriter.shapes
        if not doubtful.isdisjoint(reads(node)) or _is_doubtful(node, shapes):
            doubtful.update(node.outputs)
            doubtful.update(value for top in subgraphs(node).values() for g in all_graphs(top) for value in g.inputs)
            return None
        arrays = [_known_array(value, shapes) for value in node.outputs]
        if any(array is None and is_used(value) for value, array in zip(node.outputs, arrays, strict=True)):
            return None
        return arrays if allowance.allows([], sum(each.nbytes for each in arrays if each is not None)) else None

    return fold


def _is_doubtful(node: ir.Node, shapes: Shapes) -> bool:
    """Whether what the analysis says of the node's outputs rests on something that may not hold."""
    return any(not g.holds(g.dim) if isinstance(g.dim, int) else g.assumed for g in shapes.guards(node))


def _known_array(value: ir.Value, shapes: Shapes) -> Array | None:
    dtype, shape, contents = shapes[value]
    if dtype is None or not _all_known(shape) or not _all_known(contents):
        return None
    return np.array(contents, numpy_type(dtype)).reshape(shape)
