"""What each input and output of a decoder-only model is for, so that it can be given tokens."""

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from foxfire.analysis.decoders import decoder_lengths, decoder_settings, state_pairs
from foxfire.analysis.free_axes import InputAxis
from foxfire.analysis.shapes import analyze
from foxfire.analysis.stepping import DecoderInterface, Meaning, State, StepInput
from foxfire.dtypes import ValueSpec, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, all_graphs
from foxfire.operators.record import inputs_with, operator_of
from foxfire.operators.traits import Role, Trait


def find_interface(function: Function, config: Mapping[str, Any]) -> DecoderInterface:
    """It refuses any other kind of model. `config` is the model's config.json, for sizes that the graph leaves open."""
    pairs = state_pairs(function)
    if not pairs:
        raise _refusal("it takes no cache of earlier tokens; export it with its past keys and values")
    lengths, switches = decoder_settings(function)
    known = dict.fromkeys(switches, Meaning.HAS_PAST)
    known |= {name: Meaning.LAST_POSITION if offset else Meaning.TOTAL_LENGTH for name, offset in lengths.items()}
    given = [spec for spec in function.inputs if spec.name not in pairs and (spec.required or spec.name in known)]
    inputs = tuple(_step_input(spec, known.get(spec.name) or _meaning(spec)) for spec in given)
    tokens = [spec for spec, each in zip(given, inputs, strict=True) if each.meaning is Meaning.TOKENS]
    if len(tokens) != 1:
        names = ", ".join(repr(spec.name) for spec in tokens) or "none"
        raise _refusal(f"exactly one input must take token ids, and those that could are: {names}")
    batch, new = tokens[0].shape or (None, None)
    states = _states(function, pairs, batch, config)
    logits = _logits(function, pairs)
    size = logits.shape[-1] if logits.shape else None
    positions = {each.name for each in inputs if each.meaning is Meaning.POSITIONS}
    return DecoderInterface(
        inputs,
        states,
        logits.name,
        size if isinstance(size, int) else _table_length(function, {tokens[0].name}),
        _table_length(function, positions),
        takes_one_token=new == 1,
        takes_chunks=all(state.token_axis is not None for state in states) and not _may_see_ahead(function, positions),
    )


def _refusal(cause: str) -> FoxfireError:
    return FoxfireError(Status.UNSUPPORTED_PROPERTY, f"only a decoder-only model can generate text, and {cause}")


def _meaning(spec: ValueSpec) -> Meaning:
    """Tokens, masks and positions are all tables of integers, which only their names tell apart."""
    name, rank = spec.name.lower(), len(spec.shape or ())
    is_integer = spec.declared.kind == "tensor" and ir.DataType(spec.declared.code).is_integer()
    if "encoder" in name:
        raise _refusal(f"input {spec.name!r} belongs to an encoder")
    if "mask" in name and rank == 2:
        return Meaning.MASK
    if "pos" in name and is_integer and rank:
        return Meaning.POSITIONS
    if "logits_to_keep" in name and is_integer:
        return Meaning.LOGITS_TO_KEEP
    if is_integer and rank == 2:
        return Meaning.TOKENS
    raise _refusal(f"input {spec.name!r} is neither tokens, positions, a mask nor the state of earlier tokens")


def _step_input(spec: ValueSpec, meaning: Meaning) -> StepInput:
    shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape or ()]
    if meaning in (Meaning.TOKENS, Meaning.POSITIONS, Meaning.MASK):
        length = spec.shape[-1] if spec.shape else None
        if isinstance(length, int) and (length != 1 or meaning is Meaning.MASK):
            raise _refusal(f"input {spec.name!r} fixes the length at {length}; export it with dynamic lengths")
        shape[-1] = -1
    return StepInput(spec.name, meaning, numpy_type(spec.declared.code), tuple(shape))


def _logits(function: Function, pairs: Mapping[str, str]) -> ValueSpec:
    others = [spec for spec in function.outputs if spec.name not in pairs.values()]
    named = [spec for spec in others if spec.name == "logits"] or [spec for spec in others if "logit" in spec.name]
    found = named or [spec for spec in others if "hidden" not in spec.name]
    if len(found) != 1:
        raise _refusal(f"none of its outputs {[spec.name for spec in others]} is known to be the logits")
    return found[0]


def _states(
    function: Function, pairs: Mapping[str, str], batch: int | str | None, config: Mapping[str, Any]
) -> tuple[State, ...]:
    """Beside the batch's, a state may have one free axis, which counts tokens. The sizes of others must be found."""
    specs = [spec for spec in function.inputs if spec.name in pairs]
    free: dict[str, list[int]] = {}
    for spec in specs:
        if spec.shape is None:
            raise _refusal(f"the shape of input {spec.name!r} is not declared")
        axes = [axis for axis, dim in enumerate(spec.shape) if axis and not isinstance(dim, int)]
        free[spec.name] = [axis for axis in axes if batch is None or spec.shape[axis] != batch]
    sizes: Mapping[InputAxis, int] = {}
    if any(len(axes) > 1 for axes in free.values()) and (lengths := decoder_lengths(function, analyze(function))):
        sizes = lengths.head_sizes
    states = []
    for spec in specs:
        shape = [dim if isinstance(dim, int) else 1 for dim in spec.shape or ()]
        axes = free[spec.name]
        token_axis = len(shape) - 2 if len(axes) > 1 else next(iter(axes), None)
        for axis in axes:
            size = sizes.get(InputAxis(spec.name, axis)) or _configured_size(config, axis - len(shape))
            if axis != token_axis and size is None:
                raise _refusal(f"nothing gives the size of axis {axis} of input {spec.name!r}")
            shape[axis] = 0 if axis == token_axis or size is None else size
        states.append(State(spec.name, pairs[spec.name], numpy_type(spec.declared.code), tuple(shape), token_axis))
    return tuple(states)


def _configured_size(config: Mapping[str, Any], axis: int) -> int | None:
    """Of a cache's axis, counted from the end."""
    heads, width = config.get("num_attention_heads"), config.get("hidden_size")
    if axis == -3:
        return config.get("num_key_value_heads") or heads
    return (config.get("head_dim") or (heads and width and width // heads)) if axis == -1 else None


def _readers(function: Function, names: set[str]) -> list[tuple[ir.Node, int]]:
    """The nodes that take these inputs, perhaps reshaped or converted, each with the index of its own input."""
    todo, readers = [value for value in function.graph.inputs if value.name in names], []
    while todo:
        for node, index in todo.pop().uses():
            readers.append((node, index))
            if index == 0 and operator_of(node).has(Trait.RESHAPE, Trait.CONVERSION):
                todo.append(node.outputs[0])
    return readers


def _table_length(function: Function, names: set[str]) -> int | None:
    """The rows of the shortest table in which these inputs are looked up."""
    lengths = []
    for node, index in _readers(function, names):
        table = node.inputs[0] and node.inputs[0].const_value
        is_lookup = operator_of(node).has(Trait.LOOKUP) and index in inputs_with(node, Role.INDICES)
        if is_lookup and table is not None and table.shape and not node.attributes.get_int("axis", 0):
            lengths.append(table.shape.numpy()[0])
    return min(lengths, default=None)


def _may_see_ahead(function: Function, positions: set[str]) -> bool:
    """Whether a token's result may depend on later ones: by a branch, a shared scale or the greatest position."""
    for node in (node for graph in all_graphs(function.graph) for node in graph):
        record = operator_of(node)
        if (node.domain, node.op_type) == ("", "If") or (record.has(Trait.ROUNDING) and record.batch_axes is None):
            return True
    return any(operator_of(node).has(Trait.REDUCTION) for node, _ in _readers(function, positions))
