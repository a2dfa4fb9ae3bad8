"""Prints a formula for a block of elements: the addresses of its views, its loads, checks and arithmetic."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from foxfire.backends.cuda.codegen.operations import converted, filled, in_primitives, operation
from foxfire.backends.cuda.codegen.writer import Writer, in_elements
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import Shape, View, collapse
from foxfire.graph.symbolic import Dim, product


class Index(NamedTuple):
    """An int32 `expression` that counts through some `axes`, the last fastest, and is in range where `mask` holds.

    It is a scalar or a block that broadcasts against the others, such as `rows[:, None]`.
    """

    expression: str
    axes: Sequence[int]
    mask: str | None = None


class Value(NamedTuple):
    """A variable, and the masks of the indices that it varies with. Outside them it is anything."""

    name: str
    masks: tuple[str, ...] = ()


def _masks(values: Iterable[Value]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(mask for value in values for mask in value.masks))


def _all(masks: Iterable[str]) -> str:
    return " & ".join(f"({mask})" for mask in masks)


def _masking(masks: Sequence[str]) -> str:
    return f", mask={_all(masks)}" if masks else ""


class Region:
    """Some elements of `shape`, to which every view is broadcast. An axis that no index has stays at 0.

    A view is read only along the indices that move through it, so a bias costs one row of loads. An index is divided
    only for a view whose axes do not follow one another in memory.
    """

    def __init__(self, k: Writer, shape: Shape, indices: Sequence[Index]) -> None:
        self.k, self.shape, self.indices = k, shape, indices
        self.masks = tuple(dict.fromkeys(index.mask for index in indices if index.mask))

    @property
    def mask(self) -> str:
        return _all(self.masks)

    def coordinate(self, axis: int) -> str:
        index = next(each for each in self.indices if axis in each.axes)
        return self._digit(index, [self.shape[each] for each in index.axes], list(index.axes).index(axis))

    def _digit(self, index: Index, dims: Sequence[Dim], place: int) -> str:
        k, inner = self.k, product(dims[place + 1 :])
        digit = k.once(index.expression)
        digit = digit if inner == 1 else k.once(f"{digit} // {k.number(inner)}")
        return digit if place == 0 else k.once(f"{digit} % {k.number(dims[place])}")

    def _offset(self, start: str, view: View, unit: int, dtype: str = "int32") -> Value:
        """`start` plus each coordinate times the view's stride, which is counted in `unit`s."""
        k, strides = self.k, view.broadcast_to(self.shape).strides
        parts, masks = [], []
        for index in self.indices:
            dims, (steps,) = collapse([self.shape[a] for a in index.axes], [[strides[a] for a in index.axes]])
            moving = [(place, in_elements(step, unit)) for place, step in enumerate(steps) if step != 0]
            for place, step in moving:
                digit = self._digit(index, dims, place)
                digit = f"tl.cast({digit}, tl.int64)" if dtype == "int64" else digit
                parts.append(digit if step == 1 else f"{digit} * {k.size(step, dtype)}")
            if moving and index.mask:
                masks.append(index.mask)
        return Value(f"{start} + {k.once(' + '.join(parts))}" if parts else start, tuple(masks))

    def address(self, view: View) -> str:
        """Pointers to the view's elements. They have only the dimensions along which it moves."""
        return self._offset(self.k.pointer(view), view, view.itemsize).name

    def compute(self, term: Term, source: str | None = None) -> str:
        """`source` names the block that the kernel computed. The result may be smaller, and broadcast to it."""
        return self.evaluate(in_primitives(term), {}, source).name

    def store(self, term: Term, out: View, source: str | None = None) -> None:
        self.write(self.compute(term, source), out)

    def write(self, value: str, out: View) -> None:
        k = self.k
        address, moving = self._offset(k.pointer(out), out, out.itemsize)
        # Along an axis of size 1 the address does not move, but it needs the shape of the value and the mask.
        address += "".join(f" + 0 * ({index.expression})" for index in self.indices if index.mask not in moving)
        k.line(f"tl.store({address}, {value}{'.to(tl.uint8)' * (out.dtype == 'bool')}{_masking(self.masks)})")

    def evaluate(self, term: Term, known: dict[Term, Value], source: str | None = None) -> Value:
        """Of a term that is `in_primitives`. Parts that are `known` are not computed again, and the rest are added."""
        needed, parts = {term}, term.parts()
        for part in reversed(parts):
            if part in needed and part not in known:
                needed.update(part.inputs)
        # Terms that are equal but not the same object, such as two loads of one view, are computed once.
        printed: dict[tuple[object, ...], Value] = {}
        for part in parts:
            if part in needed and part not in known:
                detail = part.detail if isinstance(part.detail, View) else repr(part.detail)
                key = part.op, part.dtype, detail, *(known[each] for each in part.inputs)
                if key not in printed:
                    printed[key] = self._print(part, known, source)
                known[part] = printed[key]
        return known[term]

    def _print(self, part: Term, known: Mapping[Term, Value], source: str | None) -> Value:
        k, inputs = self.k, [known[each] for each in part.inputs]
        names = [each.name for each in inputs]
        if part.op == "source":
            assert source is not None
            return Value(k.let(source), self.masks)
        if part.op == "load":
            return self._load(part.detail, inputs)
        if part.op == "position":
            place = self._offset(f"{k.size(part.detail.offset, 'int64')}.to(tl.int64)", part.detail, 1, "int64")
            return place._replace(name=k.let(place.name))
        if part.op == "constant":
            expression = filled(part.detail, part.dtype)
        elif part.op == "cast":
            expression = converted(names[0], part.inputs[0].dtype, part.dtype)
        elif part.op == "div" and not part.dtype.startswith("float"):
            expression = self._quotient(part, *inputs)
        else:
            expression = operation(part.op, part.dtype, *names)
        return Value(k.let(expression), _masks(inputs))

    def _refuse(self, fault: Fault, is_bad: str, masks: Sequence[str], first: str, second: str) -> None:
        self.k.line(f"refuse({self.k.flag(fault)}, {_all([is_bad, *masks])}, {first}, {second})")

    def _load(self, view: View, indices: Sequence[Value]) -> Value:
        k = self.k
        place = self._offset(k.pointer(view), view, view.itemsize)
        address, checks = place.name, []
        for index, (stride, length) in zip(indices, view.lookups, strict=True):
            size, step = k.size(length), in_elements(stride, view.itemsize)
            is_inside = k.let(f"({index.name} >= -{size}) & ({index.name} < {size})")
            self._refuse(Fault.INDEX, f"~{is_inside}", index.masks, index.name, size)
            narrow = k.let(f"{index.name}.to(tl.int32)")
            wrapped = k.let(f"tl.where({narrow} < 0, {narrow} + {size}, {narrow})")
            address += f" + {wrapped}" if step == 1 else f" + {wrapped} * {k.size(step)}"
            checks.append(is_inside)
        masks = _masks([place, *indices])
        loaded = f"tl.load({address}{_masking([*masks, *checks])})"
        return Value(k.let(f"{loaded} != 0" if view.dtype == "bool" else loaded), masks)

    def _quotient(self, part: Term, a: Value, b: Value) -> str:
        """Triton's `//` truncates. Dividing by zero, or the lowest integer by -1, is undefined, so neither is done."""
        divisor = part.inputs[1]
        if divisor.op == "constant" and divisor.detail > 0:
            return f"{a.name} // {b.name}"
        is_zero = self.k.let(f"{b.name} == 0")
        self._refuse(Fault.DIVISOR, is_zero, b.masks, b.name, "0")
        if part.dtype.startswith("uint"):
            return f"{a.name} // tl.where({is_zero}, 1, {b.name})"
        negates = self.k.let(f"{b.name} == -1")
        return f"tl.where({negates}, -{a.name}, {a.name} // tl.where({is_zero} | {negates}, 1, {b.name}))"
