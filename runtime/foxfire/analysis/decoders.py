"""Recognises a decoder: a model that is given the keys and values of earlier tokens, and returns them extended.

Its lengths are not free of each other. The caches hold `past` tokens, `new` ones are fed, and the mask covers both.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import onnx_ir as ir

from foxfire.analysis.free_axes import InputAxis, declared_shape, free_axes, input_symbols
from foxfire.graph.function import Function, all_graphs, subgraphs
from foxfire.graph.symbolic import Dim, Expr, symbols_of
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.record import inputs_with, operator_of
from foxfire.operators.traits import Role, Trait

# What is added to the total length, for each kind of input that states it.
_LENGTH_OFFSETS = {Role.LAST_POSITION: -1, Role.TOTAL_LENGTH: 0}


@dataclass
class DecoderLengths:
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


def decoder_lengths(function: Function, shapes: Shapes) -> DecoderLengths | None:
    """The graph decides. Declared names fill in where the analysis has lost sight of a length."""
    decoder, axes, names = DecoderLengths(), input_symbols(shapes, function), free_axes(function)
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
    decoder.length_inputs, decoder.switches = decoder_settings(function)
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
    """Those of an attention operator, each with the output that extends it."""
    slots = [slot for slot, role in enumerate(operator_of(node).inputs) if role is Role.PAST]
    for output, slot in enumerate(slots, 1):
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


def decoder_settings(function: Function) -> tuple[dict[str, int], list[str]]:
    """The inputs that state the total length, each with what is added to it, and those that choose a branch."""
    lengths: dict[str, int] = {}
    switches: list[str] = []
    for node in (node for graph in all_graphs(function.graph) for node in graph):
        given = {slot: str(value.name) for slot, value in enumerate(node.inputs) if value and value.is_graph_input()}
        roles = {name: operator_of(node).role(slot) for slot, name in given.items()}
        lengths |= {name: _LENGTH_OFFSETS[role] for name, role in roles.items() if role in _LENGTH_OFFSETS}
        if (node.domain, node.op_type) == ("", "If") and 0 in given:
            switches.append(given[0])
    return lengths, switches


def state_pairs(function: Function) -> dict[str, str]:
    """The inputs that take what an earlier run gave, each with the output that gives it.

    Such an output is its input, moved about and joined with new values. Where a state is computed anew instead, as a
    recurrent layer's is, only the exporters' names can tell.
    """
    pairs: dict[str, str] = {}
    inputs = {value for value in function.graph.inputs if len(value.shape or ()) > 1}
    for output in function.graph.outputs:
        sources = [value for value in _copied_from(output) if value in inputs and value.dtype == output.dtype]
        if len(sources) == 1:
            pairs.setdefault(str(sources[0].name), str(output.name))
    stems = {_stem(spec.name, "present"): spec.name for spec in function.outputs if spec.name not in pairs.values()}
    for spec in function.inputs:
        if (stem := _stem(spec.name, "past")) is not None and stem in stems:
            pairs.setdefault(spec.name, stems[stem])
    return pairs


def _stem(name: str, tense: str) -> str | None:
    """`past_key_values.0.key` and `present.0.key` have the same one."""
    return name.replace("_key_values", "").replace(tense, "", 1) if tense in name else None


def _copied_from(result: ir.Value) -> set[ir.Value]:
    """The values whose elements reach `result` unchanged."""
    found, todo = set[ir.Value](), list[ir.Value | None]([result])
    while todo:
        if (value := todo.pop()) is None or value in found:
            continue
        found.add(value)
        if (node := value.producer()) is None:
            continue
        todo += [cache for cache, extended in _caches(node) if extended is value]
        if (node.domain, node.op_type) == ("", "If"):
            todo += [branch.outputs[node.outputs.index(value)] for branch in subgraphs(node).values()]
        elif operator_of(node).has(Trait.MOVEMENT, Trait.RESHAPE, Trait.CONVERSION):
            todo += [node.inputs[index] for index in inputs_with(node, Role.DATA)]
    return found
