"""Derivatives of elementwise operators, reductions and matrix products."""

import math
from collections.abc import Callable

import onnx_ir as ir

from foxfire.passes.gradients.step import (
    Step,
    attribute,
    definition,
    derivative,
    op,
    shaped_like,
    sum_to_shape,
)

# The gradient of x, given x, y and the gradient of y.
_UNARY: dict[str, Callable[[ir.Value, ir.Value, ir.Value], ir.Value | None]] = {
    "Abs": lambda x, y, dy: op.Mul(dy, op.Sign(x)),
    "Cast": lambda x, y, dy: op.CastLike(dy, x),
    "CastLike": lambda x, y, dy: op.CastLike(dy, x),
    "Cos": lambda x, y, dy: op.Neg(op.Mul(dy, op.Sin(x))),
    "Erf": lambda x, y, dy: op.Mul(op.Mul(dy, 2 / math.sqrt(math.pi)), op.Exp(op.Neg(op.Mul(x, x)))),
    "Exp": lambda x, y, dy: op.Mul(dy, y),
    "Identity": lambda x, y, dy: dy,
    "Log": lambda x, y, dy: op.Div(dy, x),
    "Neg": lambda x, y, dy: op.Neg(dy),
    "Reciprocal": lambda x, y, dy: op.Neg(op.Mul(dy, op.Mul(y, y))),
    "Relu": lambda x, y, dy: op.Where(op.Greater(y, 0.0), dy, 0.0),
    "Sigmoid": lambda x, y, dy: op.Mul(dy, op.Mul(y, op.Sub(1.0, y))),
    "Sin": lambda x, y, dy: op.Mul(dy, op.Cos(x)),
    "Sqrt": lambda x, y, dy: op.Div(dy, op.Add(y, y)),
    "Tanh": lambda x, y, dy: op.Mul(dy, op.Sub(1.0, op.Mul(y, y))),
} | dict.fromkeys(("Ceil", "Floor", "Round", "Sign"), lambda x, y, dy: None)


@derivative(*_UNARY)
def _unary(step: Step) -> list[ir.Value | None]:
    return [_UNARY[step.node.op_type](step.x, step.y, step.dy)]


def _each_input(step: Step, *gradients: ir.Value) -> list[ir.Value]:
    return [step.unbroadcast(gradient, x) for gradient, x in zip(gradients, step.inputs, strict=True)]


@derivative("Add", "Sum")
def _add(step: Step) -> list[ir.Value]:
    return [step.unbroadcast(step.dy, x) for x in step.inputs]


@derivative("Sub")
def _subtract(step: Step) -> list[ir.Value]:
    return _each_input(step, step.dy, op.Neg(step.dy))


@derivative("Mul")
def _multiply(step: Step) -> list[ir.Value]:
    return _each_input(step, op.Mul(step.dy, step.inputs[1]), op.Mul(step.dy, step.x))


@derivative("Div")
def _divide(step: Step) -> list[ir.Value]:
    quotient = op.Div(step.dy, step.inputs[1])
    return _each_input(step, quotient, op.Neg(op.Mul(quotient, step.y)))


@derivative("Pow")
def _power(step: Step) -> list[ir.Value]:
    x, exponent = step.x, op.CastLike(step.inputs[1], step.x)
    # At x = 0, the general formulas give 0 times infinity.
    slope = op.Where(op.Equal(exponent, 0.0), 0.0, op.Mul(exponent, op.Pow(x, op.Sub(exponent, 1.0))))
    growth = op.Where(op.Equal(x, 0.0), 0.0, op.Mul(step.y, op.Log(x)))
    return _each_input(step, op.Mul(step.dy, slope), op.CastLike(op.Mul(step.dy, growth), step.inputs[1]))


@derivative("Max", "Min", "Clip")
def _select(step: Step) -> list[ir.Value | None]:
    """The gradient goes to the first input that equals the result."""
    left = step.dy
    gradients: list[ir.Value | None] = []
    for x in step.inputs:
        chosen = x and op.Equal(x, step.y)
        gradients.append(chosen and step.unbroadcast(op.Where(chosen, left, 0.0), x))
        left = op.Where(chosen, 0.0, left) if chosen else left
    return gradients


@derivative("Where")
def _where(step: Step) -> list[ir.Value | None]:
    condition, a, b = step.inputs
    taken, other = op.Where(condition, step.dy, 0.0), op.Where(condition, 0.0, step.dy)
    return [None, step.unbroadcast(taken, a), step.unbroadcast(other, b)]


@derivative("Expand")
def _expand(step: Step) -> list[ir.Value]:
    return [step.unbroadcast(step.dy, step.x)]


@derivative("ReduceSum", "ReduceMean", "GlobalAveragePool")
def _reduce(step: Step) -> list[ir.Value]:
    dy = step.dy
    if not attribute(step.node, "keepdims", 1):
        dy = shaped_like(dy, step.again(step.x, keepdims=1).outputs[0])
    if step.node.op_type != "ReduceSum":
        dy = op.Div(dy, op.CastLike(op.Div(op.Size(step.x), op.Max(op.Size(step.y), 1)), dy))
    return [op.Expand(dy, op.Shape(step.x))]


@derivative("Softmax", "LogSoftmax")
def _softmax(step: Step) -> list[ir.Value]:
    y, dy, axis = step.y, step.dy, attribute(step.node, "axis", -1 if step.opset >= 13 else 1)
    if step.opset < 13:  # All dimensions from `axis` onwards are normalised together.
        y, dy, axis = op.Flatten(y, axis=axis), op.Flatten(dy, axis=axis), 1
    if step.node.op_type == "Softmax":
        dx = op.Mul(y, op.Sub(dy, op.ReduceSum(op.Mul(dy, y), [axis])))
    else:
        dx = op.Sub(dy, op.Mul(op.Exp(y), op.ReduceSum(dy, [axis])))
    return [shaped_like(dx, step.x)]


@derivative("MatMul")
def _matrix_product(step: Step) -> list[ir.Value]:
    (a, b), dy = step.inputs, step.dy
    a_rank, b_rank = step.rank(a), step.rank(b)
    if min(a_rank, b_rank) >= 2:
        da, db = op.MatMul(dy, _transposed(b, b_rank)), op.MatMul(_transposed(a, a_rank), dy)
        if b_rank == 2 < a_rank:  # One product, rather than one for each matrix of the batch and then a sum.
            return [da, op.Gemm(op.Flatten(a, axis=-1), op.Flatten(dy, axis=-1), transA=1)]
        return [step.unbroadcast(da, a, own_axes=2), step.unbroadcast(db, b, own_axes=2)]
    # A vector counts as a column on the right, and as a row on the left.
    right, dy = (op.Unsqueeze(b, [-1]), op.Unsqueeze(dy, [-1])) if b_rank == 1 else (b, dy)
    left, dy = (op.Unsqueeze(a, [-2]), op.Unsqueeze(dy, [-2])) if a_rank == 1 else (a, dy)
    da, db = op.MatMul(dy, _transposed(right, max(2, b_rank))), op.MatMul(_transposed(left, max(2, a_rank)), dy)
    return [shaped_like(sum_to_shape(da, left), a), shaped_like(sum_to_shape(db, right), b)]


def _transposed(x: ir.Value, rank: int) -> ir.Value:
    return op.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


@derivative("Gemm")
def _general_product(step: Step) -> list[ir.Value | None]:
    (a, b, c), dy, node = (*step.inputs, None)[:3], step.dy, step.node
    flip_a, flip_b = (int(bool(attribute(node, name))) for name in ("transA", "transB"))
    assert a is not None and b is not None
    alpha, beta = (attribute(node, name, 1.0) for name in ("alpha", "beta"))

    def product(left: ir.Value, flip_left: int, right: ir.Value, flip_right: int) -> ir.Value:
        return op.Gemm(left, right, transA=flip_left, transB=flip_right, alpha=alpha)

    return [
        product(b, flip_b, dy, 1) if flip_a else product(dy, 0, b, 1 - flip_b),
        product(dy, 1, a, flip_a) if flip_b else product(a, 1 - flip_a, dy, 0),
        c and step.unbroadcast(op.Mul(dy, beta), c),
    ]


@definition("FullyConnected", domain="ai.foxfire")
def _fully_connected(node: ir.Node, opset: int) -> ir.Value:
    x, *weights = node.inputs
    return op.Gemm(op.Flatten(x, axis=attribute(node, "axis", 1)), *weights)


@definition("BatchMatMul", "BatchedAdd", domain="ai.foxfire")
def _batched(node: ir.Node, opset: int) -> ir.Value:
    return (op.MatMul if node.op_type == "BatchMatMul" else op.Add)(*node.inputs)


@definition("BatchedPairwiseDotProduct", domain="ai.foxfire")
def _pairwise_products(node: ir.Node, opset: int) -> ir.Value:
    stacked, count = op.Concat(*(op.Unsqueeze(x, [1]) for x in node.inputs), axis=1), len(node.inputs)
    products = op.Flatten(op.MatMul(stacked, _transposed(stacked, 3)))
    below_diagonal = op.NonZero(op.Reshape(op.Trilu(op.Expand(1, [count, count]), -1, upper=0), [-1]))
    return op.Gather(products, op.Reshape(below_diagonal, [count * (count - 1) // 2]), axis=1)


@definition("CrossEntropyLoss", domain="ai.foxfire")
def _cross_entropy(node: ir.Node, opset: int) -> ir.Value:
    probabilities, labels = node.inputs
    chosen = op.GatherElements(probabilities, op.Reshape(labels, [-1, 1]), axis=1)
    return op.Neg(op.Reshape(op.ReduceSum(op.Log(chosen)), [1]))
