"""Rewrites a decoder so that one run takes the tokens of several sequences, end to end, each with its own past.

Each attention becomes a PackedAttention over one paged cache, and whatever counts positions becomes an input. That
gives the same answers if each mask is causal, and if nothing else in the graph lets one token know of another.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from foxfire.analysis.rows import why_not_batchable
from foxfire.analysis.shapes import analyze
from foxfire.analysis.stepping import DecoderInterface, Meaning, PackedInputs, PagedLayout
from foxfire.dtypes import Array, numpy_type
from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.extract import extract
from foxfire.graph.function import Function, make_constant, needed_nodes, publish, reads
from foxfire.graph.tensors import constant_tensor
from foxfire.operators.attention.packed import layer_floats
from foxfire.operators.kit.facts import Shapes
from foxfire.passes import optimize
from foxfire.passes.attention import FoundAttention, find_attentions
from foxfire.passes.decoders.head import keep_all_positions, pick_before_head
from foxfire.passes.decoders.probing import LONGEST_CONTEXT, BiasedError, Probe, UnpackableError
from foxfire.passes.decoders.sight import causal_reach, is_biased, named_lengths
from foxfire.passes.decoders.splicing import Splicer
from foxfire.passes.driver import is_operator

_INT64 = ir.DataType.INT64
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT)
# A probe's masks take memory by the square of its new tokens.
_LONGEST_PROMPT = 512
op = Builder(23)


@dataclass(frozen=True)
class PackedDecoder:
    """Its one output, [1, sequence, vocabulary], has the logits after each sequence's last token."""

    function: Function
    layout: PagedLayout


def pack_decoder(function: Function, interface: DecoderInterface, context_limit: int | None) -> PackedDecoder:
    """It raises UnpackableError with the reason why not."""
    function = optimize(_for_one_sequence(function, interface))
    shapes = analyze(function)
    if _settle_scales(function, shapes):
        function = optimize(function)
        shapes = analyze(function)
    graph = function.graph
    attentions = find_attentions(function, shapes)
    _check_caches(function, interface, attentions)
    tables = [_table_rows(found.cos) for found in attentions if found.cos is not None]
    limit = min(filter(None, (context_limit, interface.position_limit, *tables, LONGEST_CONTEXT)))
    probes = [Probe(function, shapes, interface, *lengths) for lengths in _probed_lengths(limit)]
    reaches, has_bias = _reaches(function, shapes, interface, attentions, probes)
    counters = dict(_position_counters(function, shapes, probes))
    whole_tables = dict(_sliced_tables(counters, probes))

    splicer = Splicer(graph)
    page_floats = sum(layer_floats(found.kv_heads, found.size, found.value_size) for found in attentions)
    tokens, positions, offsets, past, pages, cache = inputs = (
        splicer.add_input("tokens", _INT64, "token"),
        splicer.add_input("positions", _INT64, "token"),
        splicer.add_input("offsets", _INT64, "bound"),
        splicer.add_input("past", _INT64, "sequence"),
        splicer.add_input("pages", _INT64, "sequence", "own_page"),
        splicer.add_input("cache", ir.DataType.FLOAT, "page", page_floats),
    )
    layers, start = {}, 0
    for found, reach in zip(attentions, reaches, strict=True):
        splicer.substitute(found.result, found.packed(offsets, cache, pages, past, start, left=reach, right=0))
        layers[start], start = found, start + layer_floats(found.kv_heads, found.size, found.value_size)
    for gather, table in whole_tables.items():
        gather.replace_input_with(0, splicer.insert(op.Identity(table), graph, gather))
    for counter, shape in counters.items():
        splicer.substitute(counter, op.Reshape(op.Cast(positions, to=shapes[counter].dtype), shape))
    ids = next(value for value in graph.inputs if value.name == interface.named(Meaning.TOKENS)[0])
    splicer.substitute(ids, op.Unsqueeze(op.Cast(tokens, to=ids.dtype), [0]))

    packed = _only(function, inputs, next(value for value in graph.outputs if value.name == interface.logits))
    _check_tokens_apart(packed, layers)
    if has_bias:
        raise BiasedError("a bias is added to its attention's scores")
    _keep_last_tokens(packed)
    names = PackedInputs(*(str(value.name) for value in inputs))
    return PackedDecoder(publish(packed.model, {}), PagedLayout(names, page_floats, limit))


def _for_one_sequence(function: Function, interface: DecoderInterface) -> Function:
    """A copy that takes any number of tokens of one sequence, after a past, and gives logits for all of them."""
    function = copy_function(function)
    graph = function.graph
    shapes = {each.name: each.shape for each in interface.inputs}
    shapes |= {state.input: tuple(dim or -1 for dim in state.shape) for state in interface.states}
    settled = {name: np.asarray(value) for name, value in function.defaults.items() if name not in shapes}
    for name, meaning, dtype, shape in interface.inputs:
        if meaning in (Meaning.HAS_PAST, Meaning.LOGITS_TO_KEEP):
            settled[name] = np.full(shape, meaning is Meaning.HAS_PAST, dtype)
    for value in list(graph.inputs):
        if value.name in settled:
            graph.inputs.remove(value)
            make_constant(value, constant_tensor(settled[value.name]), graph)
        elif value.name in shapes:
            value.shape = ir.Shape([None if dim < 0 else dim for dim in shapes[value.name]])
    wanted = {interface.logits, *(state.output for state in interface.states)}
    graph.outputs[:] = [value for value in graph.outputs if value.name in wanted]
    for value in graph.outputs:
        value.shape = None
    keep_all_positions(next(value for value in graph.outputs if value.name == interface.logits))
    return publish(function.model, {})


def _settle_scales(function: Function, shapes: Shapes) -> bool:
    """Make a constant of each fixed size that becomes a float, as a head's does for its scale. Say if there was one."""
    splicer, settled = Splicer(function.graph), False
    for node in [node for node in function.graph if is_operator(node, "Cast")]:
        (size,), (result,) = node.inputs, node.outputs
        dtype, (_, shape, contents) = shapes[result].dtype, shapes[size or result]
        if dtype and dtype.is_floating_point() and shape in ((), (1,)) and contents and isinstance(contents[0], int):
            splicer.substitute(result, op.Identity(np.full(shape, contents[0], numpy_type(dtype))))
            settled = True
    return settled


def _check_caches(function: Function, interface: DecoderInterface, attentions: Sequence[FoundAttention]) -> None:
    """Each state must be the past of an attention, and come back whole with the new tokens behind it."""
    extended: dict[str | None, ir.Value] = {}
    for found in attentions:
        pasts = [_uncast(each) for each in found.past or ()]
        if found.present is None or not pasts or not all(each.is_graph_input() for each in pasts):
            raise UnpackableError(f"the attention before {found.result.name!r} has no plain cache")
        extended |= {past.name: _uncast(present) for past, present in zip(pasts, found.present, strict=True)}
    outputs = {value.name: value for value in function.graph.outputs}
    for state in interface.states:
        if extended.get(state.input) is not _uncast(outputs[state.output]):
            raise UnpackableError(f"input {state.input!r} is not the cache of an attention that is recognised")


def _uncast(value: ir.Value) -> ir.Value:
    """A float16 model may take and give its caches in float32."""
    while (node := value.producer()) is not None and node.inputs and (source := node.inputs[0]) is not None:
        is_float_cast = is_operator(node, "Cast") and node.attributes.get_int("to") in _FLOATS
        if not (is_float_cast or is_operator(node, "Identity")):
            break
        value = source
    return value


def _table_rows(table: ir.Value) -> int:
    if table.const_value is None:
        raise UnpackableError(f"the rotary angles {table.name!r} are not constant")
    return table.const_value.shape.numpy()[0]


def _probed_lengths(limit: int) -> list[tuple[int, int]]:
    """Pasts and new tokens: at the start, on the way, and at the end of the context."""
    lengths = [(2, 3), (0, 1), (0, 4), (1, 1), (limit // 7, 1), (limit // 2, 2), (limit - 3, 3), (limit - 1, 1)]
    if limit < sum(lengths[0]):
        raise UnpackableError(f"the context has only {limit} tokens")
    return lengths


def _reaches(
    function: Function,
    shapes: Shapes,
    interface: DecoderInterface,
    attentions: Sequence[FoundAttention],
    probes: Sequence[Probe],
) -> tuple[list[int], bool]:
    """Each attention's `causal_reach`, and whether any is biased, also around each length that a mask comes from."""
    # The branch for a past, or a whole model, may have been traced for one token, and so have no causal mask.
    is_for_one = interface.takes_one_token or interface.named(Meaning.HAS_PAST)
    limit = max(probe.total for probe in probes)
    named = {each for each in named_lengths(attentions) if each < limit}
    steps = {(past, 1) for each in (*named, limit - 1) for past in range(each - 1, min(each + 2, limit))}
    # A window may be counted from the step's first token, and so show only in a prompt that is longer.
    steps |= {(0, min(each + 2, limit)) for each in named if each <= _LONGEST_PROMPT and not is_for_one}
    tried = [probe for probe in probes if probe.new == 1 or not is_for_one]
    tried += [Probe(function, shapes, interface, *lengths) for lengths in sorted(steps)]
    reaches = [causal_reach(found, tried) for found in attentions]
    for length in named - {reach + offset for reach in reaches for offset in range(3)}:
        if length > _LONGEST_PROMPT and not is_for_one:
            raise UnpackableError(f"a mask may change in a prompt of over {length} tokens")
    return reaches, any(is_biased(found, tried) for found in attentions)


def _position_counters(
    function: Function, shapes: Shapes, probes: Sequence[Probe]
) -> Iterator[tuple[ir.Value, list[int]]]:
    """The values that hold the new tokens' positions, each with its shape: ones, and -1 for the tokens."""
    for value in (*function.graph.inputs, *(value for node in function.graph for value in node.outputs)):
        dims = shapes[value].shape
        if dims is not None and (not dims or any(dim != 1 for dim in dims if isinstance(dim, int))):
            continue
        try:
            shape = [1 if size == 1 else -1 for size in probes[0][value].shape]
            wanted = (probe.positions.reshape(shape) for probe in probes)
            if shape.count(-1) == 1 and all(map(np.array_equal, (probe[value] for probe in probes), wanted)):
                yield value, shape
        except UnpackableError:
            continue


def _sliced_tables(counters: Mapping[ir.Value, object], probes: Sequence[Probe]) -> Iterator[tuple[ir.Node, Array]]:
    """Each `table[:total][positions]`, as older exports look up rotary angles, with the whole table."""
    longest = max(probes, key=lambda probe: probe.total)
    for node, index in (use for counter in counters for use in counter.uses()):
        table = node.inputs[0]
        is_lookup = is_operator(node, "Gather") and index == 1 and not node.attributes.get_int("axis", 0)
        if is_lookup and table is not None and (source := table.producer()) is not None:
            is_fixed = all(each is None or each.const_value is not None for each in source.inputs)
            if not is_fixed and all(np.array_equal(p[table][: p.total], longest[table][: p.total]) for p in probes):
                yield node, longest[table]


def _only(function: Function, inputs: Sequence[ir.Value], output: ir.Value) -> Function:
    """What the output depends on, which must be none of the other inputs."""
    nodes = needed_nodes(function.graph, [output])
    for value in (value for node in nodes for value in reads(node)):
        if value.is_graph_input() and value not in inputs:
            raise UnpackableError(f"input {value.name!r} is read outside attention")
    return extract(function, nodes, inputs, [output])


def _check_tokens_apart(packed: Function, layers: Mapping[int, FoundAttention]) -> None:
    """Prove that tokens are independent rows, with a stand-in for each attention that keeps them so."""
    function = copy_function(packed)
    graph, splicer = function.graph, Splicer(function.graph)
    for node in [node for node in graph if node.op_type == "PackedAttention"]:
        found = layers[node.attributes.get_int("cache_offset", 0)]
        other_axes = {3: [0, 2], 4: [0, 1, 3]}
        sums = [
            op.ReduceSum(x, other_axes[rank], keepdims=0) for x, rank in zip(node.inputs, found.ranks, strict=False)
        ]
        row = (found.heads * found.value_size,) if found.ranks[0] == 3 else (found.heads, 1, found.value_size)
        spread = op.Unsqueeze(op.Sum(*sums), other_axes[found.ranks[0]])
        splicer.substitute(node.outputs[0], op.Expand(spread, list(row)))
    rows = splicer.insert(op.Squeeze(graph.outputs[0], [0]), graph)
    if reason := why_not_batchable(_only(function, graph.inputs[:2], rows)):
        raise UnpackableError(reason)


def _keep_last_tokens(packed: Function) -> None:
    offsets = packed.graph.inputs[PackedInputs._fields.index("offsets")]
    lasts = op.Sub(op.Slice(offsets, [1], [np.iinfo(np.int64).max]), 1)
    pick_before_head(packed.graph.outputs[0], lambda x: op.Gather(x, lasts, axis=1), Splicer(packed.graph))
