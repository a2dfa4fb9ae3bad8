"""How a kernel gets its parameters.

A kernel is a function `kernel(k, chunk, scratch, **parameters)` that emits code with the Builder `k`. Among the
parameters, also inside tuples, each size (an int or Expr), Address and Routine is read from the step table at run
time, and reaches the function as a Val. All else, and whatever `Fixed` wraps, is built into the code. So steps that
differ only in sizes and addresses share one kernel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple

from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.backends.cpu.machine.target import Target
from foxfire.compiler.ir.buffers import Address
from foxfire.compiler.ir.steps import Step
from foxfire.graph.symbolic import Dim, Expr

# The step's words, the run's buffer addresses, the chunk number, and this thread's scratch memory.
_KERNEL_ABI = ("ptr", "ptr", "i64", "ptr")


@dataclass(frozen=True)
class Fixed:
    value: Any


@dataclass(eq=False)
class Jump:
    """Reaches a kernel as the distance from its own step to `target`, after which a walk that jumps goes on."""

    target: Step | None = None


class _Slot(Enum):
    SIZE = "size"
    ADDRESS = "address"
    ROUTINE = "routine"


@dataclass(frozen=True)
class Routine:
    """A function that is compiled once and called by kernels: `function(k, *arguments, *fixed)`."""

    function: Callable[..., None]
    abi: tuple[str, ...]
    fixed: tuple[Any, ...] = ()

    def identity(self) -> str:
        return f"{self.function.__module__}.{self.function.__qualname__}{self.fixed!r}"

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled with its code, so it need only differ from the others."""
        return Routine, (None, self.abi, (self.identity(),))

    def source(self, target: Target, name: str) -> str:
        k = Builder(target, name, self.abi)
        self.function(k, *k.parameters, *self.fixed)
        return k.text()


def _map_leaves(structure: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(structure, tuple):
        return change(structure)
    items = [_map_leaves(each, change) for each in structure]
    return type(structure)(*items) if hasattr(structure, "_fields") else tuple(items)


class KernelCall:
    """A kernel with its parameters, split into `arguments` for the step table and the rest."""

    def __init__(self, function: Callable[..., None], parameters: dict[str, Any]) -> None:
        self._function = function
        self.arguments: list[Dim | Address | Routine | Jump] = []
        self._skeleton = {name: _map_leaves(value, self._extract) for name, value in parameters.items()}

    def __getstate__(self) -> dict[str, Any]:
        """It is pickled with its code, and without the generator, which takes long to import."""
        return {"arguments": self.arguments}

    def _extract(self, leaf: Any) -> Any:
        slot = {int: _Slot.SIZE, Jump: _Slot.SIZE, Address: _Slot.ADDRESS, Routine: _Slot.ROUTINE}.get(type(leaf))
        slot = _Slot.SIZE if isinstance(leaf, Expr) else slot
        if slot is None:
            return leaf
        self.arguments.append(leaf)
        return slot

    def identity(self) -> str:
        return f"{self._function.__module__}.{self._function.__qualname__}{self._skeleton!r}"

    def source(self, target: Target, name: str) -> str:
        k = Builder(target, name, _KERNEL_ABI)
        words, buffers, chunk, scratch = k.parameters
        position = 0

        def word(element: str = "i64") -> Val:
            nonlocal position
            position += 8
            return k.load(words + (position - 8), element)

        def read(leaf: Any) -> Any:
            if leaf is _Slot.ADDRESS:
                return k.load(buffers + word() * 8, "ptr") + word()
            if isinstance(leaf, _Slot):
                return word("i64" if leaf is _Slot.SIZE else "ptr")
            return leaf.value if isinstance(leaf, Fixed) else leaf

        self._function(k, chunk, scratch, **{name: _map_leaves(each, read) for name, each in self._skeleton.items()})
        return k.text()


class ChunkedCall(NamedTuple):
    """What a step does: the kernel is called once for each chunk, with `scratch` bytes that are its thread's own."""

    kernel: KernelCall
    chunks: Dim
    scratch: Dim
