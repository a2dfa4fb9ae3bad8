"""What a Step's `call` is on this backend: a kernel as Triton source, its arguments, and its grid."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from foxfire.compiler.ir.buffers import Buffer
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Atom, Dim, terms_of

# Every buffer starts at a multiple of this many bytes, and Triton is told of values that are multiples of it.
HINTED_MULTIPLE = 16

# A call's Integers and its tile's constants, by name.
Values: TypeAlias = Mapping[str, int]

# Put before every kernel's source. `is_bad` and `first` are blocks of one shape; `second` may be a scalar.
PRELUDE = """
@triton.jit
def refuse(flag, is_bad, first, second):
    each = flag + tl.zeros(is_bad.shape, tl.int32)
    tl.store(each, 1, mask=is_bad)
    tl.store(each + 1, first, mask=is_bad)
    tl.store(each + 2, second, mask=is_bad)
"""
FLAG_WORDS = 3


class Tile(NamedTuple):
    """One way to compile a kernel: the values of its `tl.constexpr` parameters, its warps and its pipeline's stages."""

    constants: tuple[tuple[str, int], ...] = ()
    warps: int = 4
    stages: int = 1

    @staticmethod
    def of(warps: int = 4, stages: int = 1, **constants: int) -> "Tile":
        return Tile(tuple(constants.items()), warps, stages)


class Kernel(NamedTuple):
    """`source` defines the function `name` and its helpers, each under `@triton.jit`. It may use `tl` and `refuse`.

    Every tile is compiled when the model loads, and timing chooses among them. A tile that needs more shared memory
    than the card has is left out, so one must fit in 99 KiB. Untimed, the first that suits is used.
    """

    name: str
    source: str
    tiles: tuple[Tile, ...] = (Tile(),)


class Pointer(NamedTuple):
    """To elements of `dtype`, from `offset` bytes into a buffer. Those of "bool" are uint8, and must be 0 or 1."""

    buffer: Buffer
    dtype: str
    offset: Dim = 0

    @staticmethod
    def to(view: View) -> "Pointer":
        return Pointer(view.buffer, view.dtype, view.offset)


class Integer(NamedTuple):
    """An "int32" or "int64". A shape for which it does not fit is refused."""

    value: Dim
    dtype: str = "int32"


class Flag(NamedTuple):
    """What the kernel hands to `refuse`, with the two numbers of the fault's message.

    The kernel must mask the bad access itself. Later steps still run, on whatever it wrote.
    """

    fault: Fault


class Scratch(NamedTuple):
    """A pointer to `count(values)` elements that last for one launch. They are not set unless it `is_zeroed`."""

    dtype: str
    count: Callable[[Values], int]
    is_zeroed: bool = False


Argument: TypeAlias = Pointer | Integer | Flag | Scratch


@dataclass(frozen=True, eq=False)
class Call:
    """`arguments` are the kernel's parameters that are not constants, by name.

    `grid` gives one to three counts of programs. With a 0 nothing is launched, and the second and third may not
    exceed 65535. `suits` says whether a tile is worth timing for a shape; if none is, all are. Every tile must be right
    for every shape. Unless the kernel `is_wide`, with offsets in int64, a buffer of 2**31 elements is refused.

    While tiles are timed, the buffers that the Step `writes` are saved and put back, so those must be all that it does.
    """

    kernel: Kernel
    arguments: Mapping[str, Argument]
    grid: Callable[[Values], tuple[int, ...]]
    suits: Callable[[Values], bool] | None = None
    is_wide: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(each.buffer for each in self.arguments.values() if isinstance(each, Pointer)))


def known_divisor(dim: Dim) -> int:
    """The greatest divisor of HINTED_MULTIPLE that is proved to divide `dim`."""
    terms = (factor * math.prod(map(_divisor_of_choice, atoms)) for atoms, factor in terms_of(dim).items())
    return math.gcd(HINTED_MULTIPLE, *terms)


def _divisor_of_choice(atom: Atom) -> int:
    """The stride of an axis that may be broadcast is a choice between it and 0."""
    return math.gcd(*map(known_divisor, atom.operands[1:])) if atom.kind == "if_zero" else 1


def ceil_div(count: int, each: int) -> int:
    return -(-count // each)
