"""Chooses a size for each free axis of a model's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from foxfire.analysis.decoders import DecoderLengths, decoder_lengths
from foxfire.analysis.free_axes import InputAxis, declared_shape, free_axes, input_symbols
from foxfire.analysis.shapes import analyze
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function
from foxfire.graph.symbolic import symbols_of
from foxfire.operators.kit.facts import Shapes

_FREE_LENGTH = 16
_FREE_IMAGE_SIDE = 224


@dataclass
class SizeChoice:
    """`fills` has the one value of each input whose contents must agree with the sizes."""

    sizes: dict[InputAxis, int]
    fills: dict[str, int]

    def shape(self, name: str, declared: Sequence[int | str | None]) -> list[int]:
        return [
            dim if isinstance(dim, int) else self.sizes[InputAxis(name, index)] for index, dim in enumerate(declared)
        ]


def choose_sizes(function: Function, shapes: Mapping[str, Sequence[int]], dims: Mapping[str, int]) -> SizeChoice:
    """In order of rank: what the user gave, what the graph demands, the size of a namesake, and a guess."""
    names = free_axes(function)
    declared = {spec.name: declared_shape(spec) or () for spec in function.inputs}
    given = {
        axis: shapes[axis.input][axis.position] for axis in names if axis.position < len(shapes.get(axis.input, ()))
    }
    sizes = {axis: dims[name] for axis, name in names.items() if name and name in dims} | given
    decoder, caches, length, fills = None, set[str](), _FREE_LENGTH, {}
    # The analysis takes time, and has nothing to add for the rows and lengths of plain token inputs.
    if any(axis.position > 0 and len(declared[axis.input]) > 2 for axis in names):
        analysis = analyze(function)
        decoder = decoder_lengths(function, analysis)
        caches = decoder.caches if decoder else set()
        sizes = _demanded(analysis, function, caches) | sizes
    if decoder:
        past, new = _step(decoder, sizes)
        length = past + new
        by_role = dict.fromkeys(decoder.total, length) | dict.fromkeys(decoder.new, new)
        sizes = by_role | dict.fromkeys(decoder.past, past) | decoder.head_sizes | sizes
        fills = {name: length + offset for name, offset in decoder.length_inputs.items()}
        fills |= dict.fromkeys(decoder.switches, past > 0)

    def is_image(name: str) -> bool:
        shape = [sizes.get(InputAxis(name, index), dim) for index, dim in enumerate(declared[name])]
        if decoder:  # A cache may have one head or three, and a mask has one.
            return len(shape) == 4 and shape[1] == 3 and not any(isinstance(side, int) for side in shape[2:])
        return len(shape) == 4 and (shape[1] in (1, 3) or shape[3] in (1, 3))

    guesses = {axis: _FREE_IMAGE_SIDE if is_image(axis.input) else length for axis in names}
    guesses |= {axis: 1 for axis in names if axis.position == 0 or axis.input in caches}
    by_name = {names[axis]: size for axis, size in sizes.items()}
    # A name keeps its smallest guess: a batch stays one in any place, and a length is no side of an image.
    for axis in sorted((axis for axis in names if axis not in sizes), key=guesses.__getitem__):
        sizes[axis] = by_name.setdefault(names[axis], guesses[axis]) if names[axis] else guesses[axis]
    return SizeChoice(sizes, fills)


def _demanded(analysis: Shapes, function: Function, caches: set[str]) -> dict[InputAxis, int]:
    """The axes that only one size satisfies, such as the channels that a convolution's weights expect.

    What the analysis merely assumes counts for a cache, which could have any shape while it is empty.
    """
    axes, sizes = input_symbols(analysis, function), {}
    for guard in (guard for node in function.graph for guard in analysis.guards(node)):
        symbol, *others = symbols_of(guard.dim) or [None]
        if guard.kind != "zero" or others or symbol is None or symbol not in axes:
            continue
        for size in (symbol - guard.dim, symbol + guard.dim):
            if isinstance(size, int) and size >= 0 and (not guard.assumed or axes[symbol].input in caches):
                sizes[axes[symbol]] = size
    return sizes


def _step(decoder: DecoderLengths, sizes: Mapping[InputAxis, int]) -> tuple[int, int]:
    """The past and new lengths. By default it is the first step, which every exporter's own runner makes this way."""

    def known(axes: Iterable[InputAxis]) -> int | None:
        return next((sizes[axis] for axis in axes if axis in sizes), None)

    past, new, total = known(decoder.past), decoder.fixed_new or known(decoder.new), known(decoder.total)
    if new is None:
        new = total - (past or 0) if total is not None else 1 if past else _FREE_LENGTH
    if past is None:
        past = 0 if total is None else total - new
    if past < 0 or new < 0:
        message = f"a mask covers the past tokens and the new ones, so a length of {total} is too short"
        raise FoxfireError(Status.INVALID_SHAPE, message)
    return past, new
