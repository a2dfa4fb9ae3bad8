"""Builds the source of one kernel, line by line, and collects the arguments that the lines use."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from foxfire.backends.cuda.machine.calls import Argument, Call, Flag, Integer, Kernel, Pointer, Tile, Values
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Dim, as_atom, if_zero


def in_elements(stride: Dim, itemsize: int) -> Dim:
    """A stride that may be broadcast is divided inside its choice, so that its factors stay in sight."""
    atom = as_atom(stride)
    if atom is not None and atom.kind == "if_zero":
        test, then, otherwise = atom.operands
        return if_zero(test, in_elements(then, itemsize), in_elements(otherwise, itemsize))
    return stride // itemsize


class Writer:
    """Methods that return a string give an expression for use in later lines."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._lines: list[str] = []
        self._arguments: dict[str, Argument] = {}
        self._unnamed: dict[Argument, str] = {}
        # One map for each open block.
        self._known: ChainMap[str, str] = ChainMap()
        self._serials = itertools.count()

    def line(self, text: str) -> None:
        self._lines += ["    " * len(self._known.maps) + each for each in text.splitlines()]

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header)
        self._known = self._known.new_child()
        yield
        self._known = self._known.parents

    def fresh(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._serials)}"

    def let(self, expression: str) -> str:
        name = self.fresh()
        self.line(f"{name} = {expression}")
        return name

    def once(self, expression: str) -> str:
        """As `let`, but an equal expression in scope is used again. Its variables must not have changed since."""
        if expression.isidentifier():
            return expression
        if expression not in self._known:
            self._known[expression] = self.let(expression)
        return self._known[expression]

    def argument(self, name: str, argument: Argument) -> str:
        """A parameter under a name of the caller's, by which a grid can ask for it."""
        assert self._arguments.setdefault(name, argument) == argument
        return name

    def _shared(self, prefix: str, argument: Argument) -> str:
        if argument not in self._unnamed:
            self._unnamed[argument] = self.argument(f"{prefix}{len(self._unnamed)}", argument)
        return self._unnamed[argument]

    def pointer(self, view: View) -> str:
        """To the view's first element."""
        return self._shared("p", Pointer.to(view))

    def flag(self, fault: Fault) -> str:
        return self._shared("flag", Flag(fault))

    def size(self, dim: Dim, dtype: str = "int32") -> str:
        """An argument even if the number is known, so that layers of other sizes share the kernel."""
        return self._shared("n", Integer(dim, dtype))

    def number(self, dim: Dim) -> str:
        """In the text if it is known, which makes a division by it a multiplication."""
        return str(dim) if isinstance(dim, int) and 0 < dim < 1 << 31 else self.size(dim)

    def stride(self, view: View, axis: int) -> str:
        """In elements. 0 and 1 are in the text, where Triton sees that accesses are side by side."""
        step = in_elements(view.strides[axis], view.itemsize)
        return str(step) if step in (0, 1) else self.size(step)

    def call(
        self,
        grid: Callable[[Values], tuple[int, ...]],
        tiles: Sequence[Tile] = (Tile(),),
        suits: Callable[[Values], bool] | None = None,
    ) -> Call:
        """The finished kernel. The constants of the tiles become its last parameters."""
        parameters = [*self._arguments, *(f"{name}: tl.constexpr" for name, _ in tiles[0].constants)]
        source = "\n".join(["@triton.jit", f"def {self.name}({', '.join(parameters)}):", *self._lines, ""])
        return Call(Kernel(self.name, source, tuple(tiles)), self._arguments, grid, suits)
