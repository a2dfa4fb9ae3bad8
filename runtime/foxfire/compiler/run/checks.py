"""Evaluates many symbolic sizes at once, and holds them to the guards and limits of the nodes that they are of."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from foxfire.compiler.ir.steps import Check
from foxfire.compiler.run.machine import UnplannedError
from foxfire.errors import FoxfireError
from foxfire.graph.guards import Guard
from foxfire.graph.symbolic import Dim, Expr, compile_dims, symbols_of
from foxfire.limits import LIMITS, check_tensor_size


class DimList:
    """Gives each distinct dim a position, so that one generated function can evaluate them all."""

    def __init__(self) -> None:
        self._positions: dict[Dim, int] = {}

    def __len__(self) -> int:
        return len(self._positions)

    def add(self, dims: Iterable[Dim]) -> tuple[int, ...]:
        return tuple([self._positions.setdefault(dim, len(self._positions)) for dim in dims])

    def compile(self) -> tuple[list[Expr], Callable[[Sequence[int]], tuple[int, ...]]]:
        """The symbols, and the function from their values to those of all the dims."""
        symbols = list(symbols_of(*self._positions))
        return symbols, compile_dims(self._positions, symbols)


def pick(sizes: Sequence[int], positions: Iterable[int]) -> tuple[int, ...]:
    return tuple([sizes[position] for position in positions])


class _Condition(NamedTuple):
    """A guard, with the positions of the dim that it tests and of those that its message shows."""

    tested: int
    must_be_zero: bool
    guard: Guard
    shown: tuple[int, ...]
    place: str


class Conditions:
    """What some nodes ask of shapes. Where several ask the same, the first is blamed."""

    def __init__(self, checks: Iterable[Check], dims: DimList) -> None:
        conditions: dict[tuple[int, str], _Condition] = {}
        self._results: dict[tuple[tuple[int, ...], int], str] = {}
        for check in checks:
            for guard in check.guards:
                (tested,) = dims.add([guard.dim])
                if (tested, guard.kind) not in conditions:
                    condition = _Condition(tested, guard.kind == "zero", guard, dims.add(guard.dims), check.place)
                    conditions[tested, guard.kind] = condition
            for shape, itemsize in check.results:
                self._results.setdefault((dims.add(shape), itemsize), check.place)
        self._conditions = list(conditions.values())

    def verify(self, sizes: Sequence[int], has_empty_input: bool) -> None:
        """The guards go in the graph's order, since after one that fails the sizes mean nothing."""
        for tested, must_be_zero, guard, shown, place in self._conditions:
            if sizes[tested] < 0 or (must_be_zero and sizes[tested]):
                message = f"{place}: {guard.message.format(*pick(sizes, shown))}"
                # With nothing to compute, a NumPy kernel may accept shapes that disagree.
                if guard.assumed or has_empty_input:
                    raise UnplannedError(message)
                raise FoxfireError(guard.status, message)
        for (positions, itemsize), place in self._results.items():
            size = itemsize
            for position in positions:
                size *= sizes[position]
            if not 0 < size <= LIMITS.max_tensor_bytes:
                try:
                    check_tensor_size(pick(sizes, positions), itemsize)
                except FoxfireError as error:
                    raise error.within(place) from None
