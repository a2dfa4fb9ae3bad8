"""Rules for operators that work element by element, and their arithmetic on sizes."""

import functools
import operator
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from foxfire.graph.shapes.facts import INTEGER_RANGES, Shape
from foxfire.graph.shapes.site import Site, UnknownError, is_small, rule, static
from foxfire.graph.symbolic import Dim, if_zero, is_nonnegative, lower_bound, maximum, minimum, product, upper_bound

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitCast BitwiseNot Cast Ceil Celu Cos Cosh Elu Erf Exp Expm1 Floor Gelu
    HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Log1p Mish Neg Not Reciprocal RegexFullMatch Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
BROADCASTING = """Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual
    Max Mean Min Mod Mul Or Pow StringConcat Sub Sum Where Xor"""


def _is_less(a: Dim, b: Dim) -> Dim:
    return minimum(1, maximum(0, b - a))


def _truncated(a: Dim, b: Dim) -> Dim:
    if upper_bound(b) < 0:
        a, b = -a, -b
    if b == 0 or not is_nonnegative(b):
        raise UnknownError
    return a // b if is_nonnegative(a) or a % b == 0 else maximum(a, 0) // b - maximum(-a, 0) // b


_ARITHMETIC: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _truncated,
    "Neg": operator.neg,
    "Abs": lambda a: maximum(a, -a),
}
# These cannot overflow.
_SELECTIONS: dict[str, Callable[..., Dim]] = {
    "Min": minimum,
    "Max": maximum,
    "Relu": lambda a: maximum(a, 0),
    "Equal": lambda a, b: if_zero(a - b, 1, 0),
    "Less": _is_less,
    "Greater": lambda a, b: _is_less(b, a),
    "LessOrEqual": lambda a, b: _is_less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _is_less(b, a + 1),
    "Not": lambda a: 1 - a,
    "And": minimum,
    "Or": maximum,
    "Xor": lambda a, b: if_zero(a - b, 0, 1),
    "Where": lambda condition, a, b: if_zero(condition, b, a),
    "Mod": operator.mod,
}


def _evaluate(site: Site, operands: tuple[Shape, ...], shape: Shape) -> Shape | None:
    """The contents of the result, if those of every operand are known."""
    op_type = site.node.op_type
    function = _ARITHMETIC.get(op_type) or _SELECTIONS.get(op_type)
    if function is None or site.is_dynamic(*range(len(operands))) or not is_small(shape):
        return None
    columns = [site.contents(index) for index in range(len(operands))]
    if any(each != shape for each in operands):
        arrays = (
            np.array(column, object).reshape(static(each)) for column, each in zip(columns, operands, strict=True)
        )
        columns = [tuple(np.broadcast_to(array, static(shape)).ravel().tolist()) for array in arrays]
    if op_type == "Mod" and site.attribute("fmod"):
        function = lambda a, b: a - b * _truncated(a, b)  # noqa: E731
    try:
        contents = tuple(map(function, *columns))
    except (UnknownError, ZeroDivisionError):
        return None
    if op_type in ("Div", "Mod"):
        for divisor in columns[1]:
            site.assume_nonnegative(if_zero(divisor, -1, 0), "a size is divided by zero")
    return site.representable(contents, site.info(0).dtype) if op_type in _ARITHMETIC else contents


@rule(UNARY)
def unary(site: Site) -> None:
    shape = site.shape(0)
    site.parameters["operands"] = (shape,)
    site.output(shape, _evaluate(site, (shape,), shape))


@rule("Identity")
def identity(site: Site) -> None:
    dtype, shape, contents = site.info(0)
    site.parameters["operands"] = (shape,)
    site.output(shape, contents, dtype)


@rule("Cast CastLike")
def cast(site: Site) -> None:
    to = site.attribute("to")
    dtype = site.info(1).dtype if to is None else ir.DataType[to] if isinstance(to, str) else ir.DataType(to)
    _, shape, contents = site.info(0)
    if contents is not None and dtype == ir.DataType.BOOL:
        contents = tuple(if_zero(each, 0, 1) for each in contents)
    elif contents is not None and dtype != site.info(0).dtype:
        contents = site.representable(contents, dtype)
    site.parameters["operands"] = (shape,)
    site.output(shape, contents, dtype)


def _padded(shapes: list[Shape]) -> tuple[Shape, ...]:
    rank = max(map(len, shapes))
    return tuple((1,) * (rank - len(shape)) + shape for shape in shapes)


@rule(BROADCASTING)
def broadcasting(site: Site) -> None:
    shapes = [site.shape(index) for index in range(len(site.inputs))]
    if site.opset < 7 and site.attribute("broadcast") and "axis" in site.node.attributes and shapes[1]:
        (axis,) = site.axes([site.attribute("axis")], len(shapes[0]))
        shapes[1] += (1,) * (len(shapes[0]) - axis - len(shapes[1]))
    shape = functools.reduce(site.broadcast, shapes)
    operands = site.parameters["operands"] = _padded(shapes)
    site.output(shape, _evaluate(site, operands, shape))


@rule("PRelu")
def prelu(site: Site) -> None:
    shape, slope = site.shape(0), site.shape(1)
    if site.opset < 7 and len(slope) == 1 and len(shape) > 1:
        site.assume_nonnegative(
            -if_zero(slope[0] - 1, 0, if_zero(slope[0] - shape[1], 0, 1)), "expected a slope a channel"
        )
        slope += (1,) * (len(shape) - 2)
    else:
        site.broadcast_to(slope, shape)
    site.parameters["operands"] = _padded([shape, slope])
    site.output(shape)


def require_scalars(site: Site, *indices: int) -> None:
    for index in filter(site.has, indices):
        size = product(site.shape(index))
        site.require_zero(size - 1, f"input {index} must have one element, got {{}}", size)


@rule("Clip")
def clip(site: Site) -> None:
    require_scalars(site, 1, 2)
    contents = None
    if not site.is_dynamic(0, 1, 2):
        low, high = INTEGER_RANGES[site.info(0).dtype]
        contents = site.contents(0)
        if site.has(1) and lower_bound(site.contents(1)[0]) != low:
            contents = tuple(maximum(each, site.contents(1)[0]) for each in contents)
        if site.has(2) and lower_bound(site.contents(2)[0]) != high:
            contents = tuple(minimum(each, site.contents(2)[0]) for each in contents)
    site.output(site.shape(0), contents)


@rule("Dropout")
def dropout(site: Site) -> None:
    site.output(site.shape(0))
    site.output(site.shape(0))


@rule("Bernoulli RandomNormalLike RandomUniformLike EyeLike")
def like(site: Site) -> None:
    shape = site.shape(0, 2 if site.node.op_type == "EyeLike" else None)
    site.output(shape, dtype=None if site.attribute("dtype") else site.info(0).dtype)


@rule("RandomNormal RandomUniform")
def random(site: Site) -> None:
    site.output([site.size(dim) for dim in site.attribute("shape")], dtype=ir.DataType(site.attribute("dtype", 1)))


@rule("QuantizeLinear DequantizeLinear")
def quantize(site: Site) -> None:
    shape, scale, block = site.shape(0), site.shape(1), site.attribute("block_size", 0)
    site.parameters["axes"] = ()
    if block and product(scale) != 1:
        axis = site.axis(len(shape), 1)
        blocks = (*shape[:axis], (shape[axis] + block - 1) // block, *shape[axis + 1 :])
        site.equal_shapes(scale, blocks, "the scale's and the blocks' shapes")
    elif product(scale) != 1:
        # A scale whose length is not known may yet turn out to be one for all.
        if not isinstance(product(scale), int) and not -len(shape) <= site.attribute("axis", 1) < len(shape):
            raise UnknownError
        require = site.equal if isinstance(product(scale), int) else site.assume_equal
        require(site.shape(1, 1)[0], shape[site.axis(len(shape), 1)], "the scale's and the axis's sizes")
    if site.has(2):
        site.assume_equal(product(site.shape(2)), product(scale), "the zero point's and the scale's sizes")
    if site.attribute("output_dtype"):
        site.output(shape, dtype=ir.DataType(site.attribute("output_dtype")))
    elif site.node.op_type == "DequantizeLinear":
        site.output(shape, dtype=site.info(1).dtype)
    else:
        site.output(shape, dtype=site.info(2).dtype if site.has(2) else ir.DataType.UINT8)


@rule("DynamicQuantizeLinear")
def dynamic_quantize(site: Site) -> None:
    for shape in (site.info(0).shape, (), ()):
        site.output(shape)


@rule("Affine Scale ScaledTanh ParametricSoftplus MemcpyFromHost MemcpyToHost")
def unary_without_schema(site: Site) -> None:
    site.output(site.shape(0), dtype=site.info(0).dtype)


@rule("ImageScaler")
def image_scaler(site: Site) -> None:
    site.expect(0, None, len(site.attribute("bias", ())) or None, None, None)
    unary_without_schema(site)
