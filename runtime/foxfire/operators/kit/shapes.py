"""What the shape rule of an operator is written with."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import Status
from foxfire.graph import symbolic
from foxfire.graph.function import small_constant
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, Expr, product
from foxfire.operators.kit.facts import INTEGER_RANGES, Info, Shape, Shapes
from foxfire.operators.kit.site import Site
from foxfire.operators.traits import Role

# Shape arithmetic works on a few numbers at a time; the contents of a longer result are not followed.
MAX_CONTENTS = 128
MAX_RANK = 64  # NumPy's.
# For each pair of dimensions that a guard has made equal, the simpler.
Equalities = dict[frozenset[Dim], Dim]


class UnknownError(Exception):
    """A rule needs something that is not known before the run."""


def static(dims: Iterable[Dim]) -> tuple[int, ...]:
    dims = tuple(dims)
    integers = tuple(dim for dim in dims if isinstance(dim, int))
    if len(integers) < len(dims):
        raise UnknownError
    return integers


def replaced(shape: Sequence[Dim | None], axis: int, *dims: Dim | None) -> tuple[Dim | None, ...]:
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def _template(shape: Shape) -> str:
    return f"[{','.join(['{}'] * len(shape))}]"


class ShapeSite(Site):
    """A rule reads inputs and attributes here, states its conditions, and calls `output` for each output in turn."""

    def __init__(
        self, node: ir.Node, roles: Sequence[Role], opset: int, shapes: Shapes, equalities: Equalities
    ) -> None:
        super().__init__(node, roles)
        self.opset, self.shapes, self.equalities = opset, shapes, equalities
        self.inputs = [None if value is None else shapes[value] for value in node.inputs]
        self.outputs: list[tuple[ir.DataType | None, Sequence[Dim | None] | None, Shape | None]] = []
        self.guards: list[Guard] = []
        self.parameters: dict[str, Any] = {}
        self.complete = True

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def info(self, index: int) -> Info:
        return (self.inputs[index] if index < len(self.inputs) else None) or Info()

    def shape(self, index: int, rank: int | None = None, *, min_rank: int = 0) -> Shape:
        shape = self.info(index).shape
        if shape is None:
            raise UnknownError
        if len(shape) < min_rank or rank not in (None, len(shape)):
            expected = f"at least {min_rank}" if rank is None else rank
            self.refuse(f"input {index} must have rank {expected}, got {_template(shape)}", *shape)
        return shape

    def length(self, index: int) -> int:
        """Of an input that is a vector."""
        (length,) = static(self.shape(index))
        return length

    def expect(self, index: int, *dims: Dim | None) -> None:
        """Require an input, if it is given, to have this shape. None allows any size."""
        if self.has(index):
            for axis, (dim, wanted) in enumerate(zip(self.shape(index, len(dims)), dims, strict=True)):
                if wanted is not None:
                    self.equal(dim, wanted, f"axis {axis} of input {index} and the size that it needs")

    def contents(self, index: int) -> Shape:
        contents = self.info(index).contents
        if contents is None:
            raise UnknownError
        return contents

    def scalar(self, index: int) -> Dim | None:
        """The only element of an input, if it is known."""
        contents = self.info(index).contents
        return contents[0] if contents is not None and len(contents) == 1 else None

    def array(self, index: int) -> Array | None:
        """An input's contents in its shape, for NumPy to rearrange."""
        _, shape, contents = self.info(index)
        if contents is None or shape is None:
            return None
        return np.array(contents, dtype=object).reshape(static(shape))

    def constant(self, index: int) -> Array | None:
        return small_constant(self.node.inputs[index]) if self.has(index) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        attribute = self.node.attributes.get(name)
        return default if attribute is None else attribute.value

    def listed(self, name: str, index: int) -> Shape | None:
        """Integers that are an attribute in old opsets and an input in new ones; None if they are left out."""
        if name in self.node.attributes:
            return tuple(self.node.attributes[name].as_ints())
        return self.contents(index) if self.has(index) else None

    def is_dynamic(self, *indices: int) -> bool:
        """Whether any of these inputs is given but has contents that are known only at run time."""
        return any(self.has(index) and self.info(index).contents is None for index in indices)

    def axes(self, axes: Iterable[Dim], rank: int) -> tuple[int, ...]:
        given = static(axes)
        for axis in given:
            if not -rank <= axis < rank:
                self.refuse(f"axis {axis} is out of range for rank {rank}")
        positive = tuple(axis % rank for axis in given)
        if len(set(positive)) < len(positive):
            raise UnknownError
        return positive

    def axis(self, rank: int, default: int) -> int:
        """The attribute `axis`, which is also recorded as the node's parameter."""
        (axis,) = self.parameters["axes"] = self.axes([self.attribute("axis", default)], rank)
        return axis

    def output(
        self,
        shape: Sequence[Dim | None] | None,
        contents: Iterable[Dim] | Array | None = None,
        dtype: ir.DataType | None = None,
    ) -> None:
        """A dimension of None is known only after the run. The type comes from the schema unless it is given."""
        if shape is not None and len(shape) > MAX_RANK:
            raise UnknownError
        flat: Shape | None = None
        if contents is not None and shape is not None and is_small(shape):
            flat = tuple(contents.ravel().tolist() if isinstance(contents, np.ndarray) else contents)
        self.outputs.append((dtype, shape, flat))

    def output_like(self, index: int, shape: Shape) -> None:
        """For operators without a schema: the output has the type of this input."""
        self.output(shape, dtype=self.info(index).dtype)

    def output_of_rank(self, rank: int) -> None:
        self.output([None] * min(rank, MAX_RANK + 1))

    def mark_incomplete(self) -> None:
        """The outputs' shapes are known, but not the node's parameters."""
        self.complete = False

    def refuse(self, message: str, *dims: Dim) -> NoReturn:
        self.guards.append(Guard(1, "zero", Status.INVALID_SHAPE, message, dims))
        raise UnknownError

    def require_zero(self, dim: Dim, message: str, *dims: Dim, status: Status = Status.MISMATCHING_SHAPE) -> None:
        if dim != 0:
            self.guards.append(Guard(dim, "zero", status, message, dims))

    def require_nonnegative(self, dim: Dim, message: str, *dims: Dim, status: Status = Status.INVALID_SHAPE) -> None:
        if not symbolic.is_nonnegative(dim):
            self.guards.append(Guard(dim, "nonnegative", status, message, dims))

    def assume_nonnegative(self, dim: Dim, message: str, *dims: Dim, mild: bool = False) -> None:
        if not symbolic.is_nonnegative(dim):
            self.guards.append(Guard(dim, "nonnegative", Status.UNSUPPORTED_SHAPE, message, dims, mild))

    def assume_zero(self, dim: Dim, message: str, *dims: Dim, mild: bool = False, filler: int | None = None) -> None:
        if dim != 0:
            self.guards.append(Guard(dim, "zero", Status.UNSUPPORTED_SHAPE, message, dims, mild, filler))

    def assume_equal(self, a: Dim, b: Dim, what: str) -> None:
        self.assume_zero(a - b, what + " differ: {} and {}", a, b)

    def size(self, dim: Dim) -> Dim:
        """A number that is about to be used as a dimension."""
        self.require_nonnegative(dim, "a dimension cannot be {}", dim)
        if isinstance(dim, int) and dim < 0:
            raise UnknownError
        return dim

    def equal(self, a: Dim, b: Dim, what: str) -> Dim:
        """Require two dimensions to be equal, and give the simpler."""
        if a == b:
            return a
        self.require_zero(a - b, what + " differ: {} and {}", a, b)
        return self.note_equal(a, b)

    def note_equal(self, a: Dim, b: Dim) -> Dim:
        """Remember what a guard of this node states, so that later broadcasts need not allow for a difference."""
        return self.equalities.setdefault(frozenset((a, b)), min(a, b, key=_complexity))

    def equal_shapes(self, a: Shape, b: Shape, what: str) -> Shape:
        if len(a) != len(b):
            self.refuse(f"{what} differ in rank: {_template(a)} and {_template(b)}", *a, *b)
        return tuple(self.equal(x, y, what) for x, y in zip(a, b, strict=True))

    def divide(self, dim: Dim, divisor: int, what: str) -> Dim:
        if divisor <= 0:
            raise UnknownError
        self.require_zero(dim % divisor, f"{what} must be a multiple of {divisor}, got {{}}", dim)
        return dim // divisor

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes))
        message = "cannot broadcast " + " with ".join(map(_template, shapes))
        shown = [dim for shape in shapes for dim in shape]
        result = []
        for column in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
            dims = [dim for dim in dict.fromkeys(column) if dim != 1]
            if len(dims) == 2:
                dims = [self._unclamped(dim, other, message, shown) for dim, other in (dims, dims[::-1])]
            if len(dims) == 2 and (known := self.equalities.get(frozenset(dims))) is not None:
                self.assume_zero(dims[0] - dims[1], message, *shown)
                dims = [known]
            common = dims[0] if len(dims) == 1 else symbolic.broadcast(*dims)
            for dim in dims:
                if dim != common:
                    self.require_zero(symbolic.if_zero(dim - 1, 0, dim - common), message, *shown)
            result.append(common)
        return tuple(result)

    def _unclamped(self, dim: Dim, other: Dim, message: str, shown: list[Dim]) -> Dim:
        """min(n, 512), from a table of positions sliced to a length, broadcasts with n only where it is n."""
        operands = sorted(symbolic.operands_of(dim, "min"), key=_complexity)
        if len(operands) == 2 and isinstance(operands[0], int) and operands[0] > 1 and is_part_of(operands[1], other):
            self.require_zero(dim - operands[1], message, *shown)
            return operands[1]
        return dim

    def broadcast_to(self, shape: Shape, target: Shape) -> None:
        """Require `shape` to broadcast to `target` without changing it."""
        message = f"cannot broadcast {_template(shape)} to {_template(target)}"
        if len(shape) > len(target):
            self.refuse(message, *shape, *target)
        for dim, full in zip(reversed(shape), reversed(target), strict=False):
            if dim != 1 and dim != full:
                self.require_zero(symbolic.if_zero(dim - 1, 0, dim - full), message, *shape, *target)

    def unwrapped(self, result: Dim) -> Dim:
        """A result of arithmetic in the first input's type, guarded against wrapping around."""
        if self.representable([result], self.info(0).dtype) is None:
            raise UnknownError
        return result

    def representable(self, contents: Iterable[Dim], dtype: ir.DataType | None) -> Shape | None:
        """The results of arithmetic, guarded against wrapping around; None if they are known to wrap."""
        if dtype not in INTEGER_RANGES:
            return None
        (low, high), contents = INTEGER_RANGES[dtype], tuple(contents)
        if any(symbolic.lower_bound(each) > high or symbolic.upper_bound(each) < low for each in contents):
            return None
        for each in contents:
            if isinstance(each, Expr):
                for margin in (each - low, high - each):
                    self.assume_nonnegative(margin, OVERFLOW, each, mild=low < 0 and high >= 2**31 - 1)
        return contents


OVERFLOW = "the size {} overflows its integer type"


def is_small(shape: Sequence[Dim | None]) -> bool:
    sizes = [max(dim, 1) for dim in shape if isinstance(dim, int)]
    return len(sizes) == len(shape) and math.prod(sizes) <= MAX_CONTENTS


def is_part_of(dim: Dim, whole: Dim) -> bool:
    """Whether `whole` is `dim`, perhaps broadcast with more."""
    return set(symbolic.operands_of(dim, "broadcast")) <= set(symbolic.operands_of(whole, "broadcast"))


def _complexity(dim: Dim) -> tuple[int, int, str]:
    """Constants come first, then symbols in the order that they were made."""
    if not isinstance(dim, Expr):
        return 0, 0, ""
    atom = symbolic.as_atom(dim)
    if atom is not None and atom.kind == "symbol":
        return 1, int(atom.name.rpartition("#")[2]), atom.name
    return 1 + sum(1 + len(each.operands) for monomial in dim.terms for each in monomial), 0, ""


def require_scalars(site: ShapeSite, *indices: int) -> None:
    for index in filter(site.has, indices):
        size = product(site.shape(index))
        site.require_zero(size - 1, f"input {index} must have one element, got {{}}", size)


def same_shape(site: ShapeSite) -> None:
    site.output_like(0, site.shape(0))


def assume_if_possible(site: ShapeSite, dim: Dim, message: str, *dims: Dim, mild: bool = False) -> None:
    """An assumption that can never hold would only give the later nodes wrong shapes."""
    if isinstance(dim, int) and dim:
        raise UnknownError
    site.assume_zero(dim, message, *dims, mild=mild)


def rows_and_features(site: ShapeSite, index: int = 0) -> tuple[Dim, Dim]:
    """The numbers of rows and features. An input of one axis is one row."""
    shape = site.shape(index, 1 if len(site.shape(index)) == 1 else 2)
    return product(shape[:-1]), shape[-1]


def along_axis_shape(site: ShapeSite) -> None:
    site.axis(len(site.shape(0)), -1)
    site.output(site.shape(0))
