"""Attention as exporters spell it out: Softmax(masked(capped(scaled(Q K')))) V, perhaps after a cache's Concat.

The graph is read backwards from the second product. Each function here takes a value, and gives what it was made from.
"""

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from foxfire.graph.function import small_constant
from foxfire.operators.attention.heads import likely_heads
from foxfire.operators.kit.facts import Shapes
from foxfire.operators.kit.parameters import axes_of
from foxfire.passes.attention.caches import without_past
from foxfire.passes.attention.found import FoundAttention, by_head, known_size, op, operands, recognise, shape_of
from foxfire.passes.driver import is_operator, producer

# The highest score that exporters give to a key in order to hide it.
_HIDING_SCORE = -1e4
_LAST_TWO_SWAPPED = (0, 1, 3, 2)
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT)


@dataclass
class _Scores:
    """What lies between the first product and Softmax."""

    masks: list[ir.Value] = field(default_factory=list)
    filler: float = -math.inf


def _number(value: ir.Value) -> float | None:
    """Of a constant whose elements are all equal, and few, even if it is spread to some shape."""
    if spread := producer(value, "Expand"):
        return _number(operands(spread)[0])
    if filled := producer(value, "ConstantOfShape"):
        given = filled.attributes.get("value")
        return 0.0 if given is None else float(given.value.numpy().item())
    known = small_constant(value)
    return float(known.item()) if known is not None and known.size == 1 and known.ndim <= 4 else None


def _uncast(value: ir.Value, shapes: Shapes) -> ir.Value:
    while (cast := producer(value, "Cast")) and shapes[value].dtype in _FLOATS:
        if shapes[operands(cast)[0]].dtype not in _FLOATS:
            break
        value = operands(cast)[0]
    return value


def _unscaled(value: ir.Value, shapes: Shapes) -> tuple[ir.Value, float]:
    """And the factor."""
    value = _uncast(value, shapes)
    node = producer(value, "Mul") or producer(value, "Div")
    for index in () if node is None else (1, 0) if node.op_type == "Mul" else (1,):
        assert node is not None
        constant, other = operands(node)[index], operands(node)[1 - index]
        number = _number(constant) if constant.const_value is not None else None
        if number and math.isfinite(number) and len(shapes[other].shape or ()) == len(shapes[value].shape or ()):
            source, factor = _unscaled(other, shapes)
            return source, factor * number if node.op_type == "Mul" else factor / number
    return value, 1.0


def _leads_to_product(value: ir.Value, depth: int = 8) -> bool:
    node = value.producer()
    if node is None or is_operator(node, "MatMul"):
        return node is not None
    passes_on = depth and is_operator(node, "Add", "Mul", "Div", "Tanh", "Where", "Cast")
    return bool(passes_on) and any(_leads_to_product(each, depth - 1) for each in operands(node))


def _unmasked(value: ir.Value, shapes: Shapes, scores: _Scores) -> ir.Value:
    value = _uncast(value, shapes)
    if node := producer(value, "Add"):
        source, mask = sorted(operands(node), key=_leads_to_product, reverse=True)
    elif node := producer(value, "Where"):
        mask, source, filler = operands(node)
        if _number(filler) is None:
            mask, source, filler = op.Not(mask), filler, source
        number = _number(filler)
        recognise(number is not None and number <= _HIDING_SCORE)
        assert number is not None
        scores.filler = max(scores.filler, number)
    else:
        return value
    scores.masks.insert(0, mask)
    return _unmasked(source, shapes, scores)


def _before_softmax(weights: ir.Value, shapes: Shapes) -> tuple[ir.Value, bool]:
    """And whether PyTorch's guard follows it, which turns the NaN of a query that sees nothing into zeros."""
    weights, is_guarded = _uncast(weights, shapes), False
    if guard := producer(weights, "Where"):
        condition, zero, weights = operands(guard)
        test = producer(condition, "IsNaN")
        recognise(test and test.inputs[0] is weights and _number(zero) == 0)
        weights, is_guarded = _uncast(weights, shapes), True
    softmax = producer(weights, "Softmax")
    recognise(softmax and shapes.has_rule(softmax) and axes_of(softmax, shapes) == (3,))
    assert softmax is not None
    return operands(softmax)[0], is_guarded


def _permutation(node: ir.Node, shapes: Shapes) -> tuple[int, ...]:
    recognise(shapes.has_rule(node))
    return axes_of(node, shapes)


def _untransposed(keys: ir.Value, shapes: Shapes) -> tuple[ir.Value, tuple[int, ...]]:
    """And the order in which its axes are [batch, head, position, size]."""
    if node := producer(keys, "Transpose"):
        order = _permutation(node, shapes)
        return operands(node)[0], tuple(order[axis] for axis in _LAST_TWO_SWAPPED)
    # PyTorch's newer exporter joins the batch and the heads around the Transpose.
    parted = producer(keys, "Reshape")
    swap = parted and producer(parted.inputs[0], "Transpose")
    joined = swap and producer(swap.inputs[0], "Reshape")
    if swap and joined and _permutation(swap, shapes) == (0, 2, 1):
        source, middle = operands(joined)[0], shape_of(joined.outputs[0], shapes, 3)
        _, heads, length, size = by_head(source, shapes)
        if middle[1:] == (length, size) and by_head(keys, shapes)[1:] == (heads, size, length):
            return source, (0, 1, 2, 3)
    return keys, _LAST_TWO_SWAPPED


def ending_in(second: ir.Node, shapes: Shapes) -> FoundAttention:
    weights, values = operands(second)
    recognise(shapes[weights].dtype in _FLOATS)
    masked, is_guarded = _before_softmax(weights, shapes)
    scores = _Scores()
    products, scale = _unscaled(_unmasked(masked, shapes, scores), shapes)
    softcap = 0.0
    if cap := producer(products, "Tanh"):
        softcap, (products, inner) = scale, _unscaled(operands(cap)[0], shapes)
        recognise(softcap > 0)
        scale = inner * softcap
    first = producer(products, "MatMul")
    recognise(first)
    assert first is not None
    (query, query_scale), (keys, key_scale) = (_unscaled(each, shapes) for each in operands(first))
    (_, heads, _, size), values = by_head(query, shapes), _uncast(values, shapes)
    shape_of(keys, shapes, 4)
    keys, order = _untransposed(keys, shapes)
    keys, inner = _unscaled(keys, shapes)
    key_shape, (_, value_heads, _, value_size) = shape_of(keys, shapes, 4), by_head(values, shapes)
    recognise((likely_heads(key_shape[order[1]]), key_shape[order[3]]) == (value_heads, size))
    recognise(value_heads in (1, heads) and by_head(second.outputs[0], shapes)[1] == heads)
    is_by_head = order == (0, 1, 2, 3)
    result_type = shapes[second.outputs[0]].dtype
    found = FoundAttention(
        result=second.outputs[0],
        query=query if shapes[query].dtype == result_type else op.Cast(query, to=result_type),
        key=keys if is_by_head else op.Transpose(keys, perm=order),
        value=values,
        ranks=(4, 4, 4),
        heads=known_size(heads),
        kv_heads=known_size(value_heads),
        size=known_size(size),
        value_size=known_size(value_size),
        scale=scale * query_scale * key_scale * inner,
        softcap=softcap,
        masks=tuple(scores.masks),
        filler=scores.filler,
        blind_gives_nan=not is_guarded,
        zeroes_nan=is_guarded,
    )
    return without_past(found, shapes) if is_by_head else found
