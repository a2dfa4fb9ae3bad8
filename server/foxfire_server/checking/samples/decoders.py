"""Recognises a decoder: a model that is given the keys and values of earlier tokens, and returns them extended.

Its lengths are not free of each other. The caches hold `past` tokens, `new` ones are fed, and the mask covers both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from foxfire.graph.function import Function, all_graphs
from foxfire.graph.symbolic import Dim, Expr, symbols_of
from foxfire.operators.kit.facts import Shapes
from foxfire_server.checking.samples.axes import InputAxis, declared_shape, free_axes, input_symbols

# The inputs that are caches, each with the output that extends it. The last axis but one counts tokens.
_CACHE_SLOTS = {
    ("", "Attention"): {4: 1, 5: 2},
    ("com.microsoft", "Attention"): {4: 1},
    ("com.microsoft", "MultiHeadAttention"): {6: 1, 7: 2},
    ("com.microsoft", "GroupQueryAttention"): {3: 1, 4: 2},
}
# The inputs that state the total length, each with what is added to it.
_LENGTH_SLOTS = {("com.microsoft", "GroupQueryAttention"): {5: -1, 6: 0}}


@dataclass
class Decoder:
    """The free axes of the inputs, by what they count. `fixed_new` is for a model that takes only so many tokens."""

    past: list[InputAxis] = field(default_factory=list)
    new: list[InputAxis] = field(default_factory=list)
    total: list[InputAxis] = field(default_factory=list)
    fixed_new: int | None = None
    head_sizes: dict[InputAxis, int] = field(default_factory=dict)
    length_inputs: dict[str, int] = field(default_factory=dict)
    switches: list[str] = field(default_factory=list)  # Inputs that say whether the caches hold anything.

    @property
    def caches(self) -> set[str]:
        return {axis.input for axis in self.past}


def find_decoder(function: Function, shapes: Shapes) -> Decoder | None:
    """The graph decides. Declared names fill in where the analysis has lost sight of a length."""
    decoder, axes, names = Decoder(), input_symbols(shapes, function), free_axes(function)
    declared = {spec.name: declared_shape(spec) or () for spec in function.inputs}
    nodes = [node for graph in all_graphs(function.graph) for node in graph]
    added: list[Dim | None] = []
    for node in nodes:
        for past, new in (*_joined(node, shapes), *_attended(node, shapes)):
            if past in axes and len(declared[axes[past].input]) >= 3:
                decoder.past.append(axes[past])
                added.append(new)
        decoder.head_sizes |= {axes[dim]: size for dim, size in _head_sizes(node, shapes) if dim in axes}
    known = {names[axis] for axis in decoder.past}
    ranks = {len(spec.shape or ()) for spec in function.outputs}
    for axis, name in names.items():
        is_like_a_cache = (rank := len(declared[axis.input])) >= 4 and rank in ranks and not _is_mask(axis)
        if name and is_like_a_cache and (name in known or (name.startswith("past") and name.isidentifier())):
            decoder.past.append(axis)
    if not decoder.past:
        return None

    caches = decoder.caches
    lengths = [axis for axis in names if axis.position > 0 and axis.input not in caches]
    masks = [axis for axis in lengths if _is_mask(axis) and axis.position == len(declared[axis.input]) - 1]
    lengths = [axis for axis in lengths if axis not in masks]
    counted = {axes.get(each) for new in added if new is not None for each in symbols_of(new)}
    decoder.fixed_new = next((new for new in added if isinstance(new, int)), None)
    tokens = [axis for axis in lengths if axis in counted] or lengths[: decoder.fixed_new is None]
    known = {names[axis] for axis in tokens} - {None}
    decoder.new = [axis for axis in names if names[axis] in known and axis not in masks and axis.input not in caches]
    decoder.new += tokens
    returned = {dim for spec in function.outputs for dim in spec.shape or () if isinstance(dim, str)}
    decoder.total = [axis for axis in masks if "encoder" not in axis.input]
    decoder.total += [axis for axis in lengths if names[axis] in returned and axis not in decoder.new]
    _find_settings(decoder, nodes)
    return decoder


def _is_mask(axis: InputAxis) -> bool:
    return "mask" in axis.input.lower()


def _dim(shapes: Shapes, value: ir.Value | None, index: int) -> Dim | None:
    shape = () if value is None else shapes[value].shape or ()
    return shape[index] if -len(shape) <= index < len(shape) else None


def _joined(node: ir.Node, shapes: Shapes) -> Iterator[tuple[Dim | None, Dim | None]]:
    """The past and new lengths of spelled-out attention, whose Concat is both computed with and returned."""
    if (node.domain, node.op_type, len(node.inputs)) != ("", "Concat", 2) or node.graph is None:
        return
    past, new = (_dim(shapes, value, node.attributes.get_int("axis", 1)) for value in node.inputs)
    (result,), outputs = node.outputs, node.graph.outputs
    if isinstance(past, Expr) and result.uses() and len(outputs) > 1:
        sizes = (dim for value in outputs for dim in shapes[value].shape or ())
        if result.is_graph_output() or (new is not None and past + new in sizes):
            yield past, new


def _caches(node: ir.Node) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    for slot, output in _CACHE_SLOTS.get((node.domain, node.op_type), {}).items():
        if slot < len(node.inputs):
            yield node.inputs[slot], node.outputs[output] if output < len(node.outputs) else None


def _attended(node: ir.Node, shapes: Shapes) -> Iterator[tuple[Dim | None, Dim | None]]:
    """The past and new lengths of an attention operator."""
    for cache, _ in _caches(node):
        yield _dim(shapes, cache, -2), _dim(shapes, node.inputs[0], -2)


def _head_sizes(node: ir.Node, shapes: Shapes) -> Iterator[tuple[Dim | None, int]]:
    """An exporter may leave the size of a cache's heads free, though the query settles it."""
    for cache, extended in _caches(node):
        for index in (-3, -1):
            if isinstance(size := _dim(shapes, extended, index), int):
                yield _dim(shapes, cache, index), size


def _find_settings(decoder: Decoder, nodes: list[ir.Node]) -> None:
    for node in nodes:
        given = {slot: str(value.name) for slot, value in enumerate(node.inputs) if value and value.is_graph_input()}
        offsets = _LENGTH_SLOTS.get((node.domain, node.op_type), {})
        decoder.length_inputs |= {given[slot]: offset for slot, offset in offsets.items() if slot in given}
        if (node.domain, node.op_type) == ("", "If") and 0 in given:
            decoder.switches.append(given[0])
