"""How convolutions read their image: as the rows of a product, or channel by channel."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from foxfire.backends.cuda.codegen.blocks import Blocks, in_rows
from foxfire.backends.cuda.codegen.product import WHOLE_SLICE, WHOLE_STEPS
from foxfire.backends.cuda.codegen.writer import Writer, in_elements
from foxfire.backends.cuda.machine.calls import Call, Integer
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import Shape, View
from foxfire.graph.symbolic import Dim, maximum
from foxfire.operators.kit.parameters import Window

_MOST_UNROLLED_TAPS = 27


def _taps(found: Window) -> list[int]:
    return [each for each in found.kernel if isinstance(each, int)]


def _digits(number: str, dims: Sequence[int]) -> list[str]:
    """The coordinates of `number` among `dims`, the last fastest."""
    return [f"({number} // {math.prod(dims[place + 1 :])} % {dim})" for place, dim in enumerate(dims)]


def _named(k: Writer, name: str, value: Dim) -> str:
    """Under a name of its own, an argument is not merged with others that happen to be equal, so layers share code."""
    return k.argument(name, Integer(value))


def _stride(k: Writer, name: str, view: View, axis: int) -> str:
    step = in_elements(view.strides[axis], view.itemsize)
    return "1" if step == 1 else _named(k, f"{name}_stride", step)


class _Axis(NamedTuple):
    """One spatial axis of `image`, the `number`th of the window."""

    image: View
    axis: int
    found: Window
    number: int

    def origin(self, k: Writer, output: str, is_transposed: bool = False) -> str:
        """Where the first tap of an output's window lies."""
        found, number, size = self.found, self.number, self.image.shape[self.axis]
        pad, taps = _named(k, f"pad{number}", found.begins[number]), found.kernel[number]
        # No line reads this. As an argument it refuses a shape whose coordinates would leave int32.
        spread = size * found.strides[number] + taps * found.dilations[number] if is_transposed else size
        _named(k, f"extent{number}", spread + maximum(found.begins[number], 0) + maximum(found.ends[number], 0))
        if is_transposed:
            return f"{output} + {pad}"
        return f"{output} * {_named(k, f'pace{number}', found.strides[number])} - {pad}"

    def reach(self, k: Writer, origin: str, tap: str, is_transposed: bool = False) -> tuple[str, list[str]]:
        """The offset of a tap, and the conditions under which it is inside the image."""
        found, number = self.found, self.number
        at, inside = k.let(f"{origin} {'-' if is_transposed else '+'} {tap} * {found.dilations[number]}"), []
        if is_transposed or found.begins[number] != 0 or found.ends[number] != 0:
            inside.append(f"({at} >= 0)")
            if is_transposed:
                inside.append(f"({at} % {found.strides[number]} == 0)")
                at = k.let(f"{at} // {found.strides[number]}")
            inside.append(f"({at} < {_named(k, f'size{number}', self.image.shape[self.axis])})")
        return f"{at} * {_stride(k, f'axis{number}', self.image, self.axis)}", inside


def _axes(image: View, first: int, found: Window) -> list[_Axis]:
    return [_Axis(image, first + number, found, number) for number in range(len(found.kernel))]


class WindowRows(NamedTuple):
    """A row for each output pixel of an `image` that is [group, batch, *spatial, channel].

    With `by_tap` a slice of the depth lies within one tap, so its loads are wide. Otherwise slices run across taps,
    and waste nothing on few channels. The depth counts channels fastest if they lie side by side, and else slowest.
    """

    image: View
    found: Window
    outputs: Shape
    by_tap: bool

    @property
    def has_channels_last(self) -> bool:
        return self.by_tap or self.image.is_contiguous(-1)

    def begin(self, k: Writer) -> None:
        image, rest = self.image, "row[:, None]"
        for axis in reversed(_axes(image, 2, self.found)):
            count = _named(k, f"outputs{axis.number}", self.outputs[axis.number])
            k.line(f"origin{axis.number} = {axis.origin(k, f'{rest} % {count}')}")
            rest = k.let(f"{rest} // {count}")
        group = f" + matrix * {_stride(k, 'group', image, 0)}" if image.shape[0] != 1 else ""
        k.line(f"images = {k.pointer(image)}{group} + {rest} * {_stride(k, 'image', image, 1)}")
        if self.by_tap:
            k.line(f"tap_steps = ({_named(k, 'channels', image.shape[-1])} - 1) // DEPTH + 1")
            k.line(f"steps = tap_steps * {math.prod(_taps(self.found))}")
        else:
            k.line(WHOLE_STEPS)

    def load(self, k: Writer) -> None:
        taps, channels = _taps(self.found), self.image.shape[-1]
        assert isinstance(channels, int)
        if self.by_tap:
            k.line("tap = step // tap_steps\nchannel = (step - tap * tap_steps) * DEPTH + tl.arange(0, DEPTH)")
            k.line("deep = tap * channels + channel\nis_deep = channel < channels")
            places, channel = _digits("tap", taps), "channel[None, :]"
        else:
            k.line(WHOLE_SLICE)
            if self.has_channels_last:
                *places, channel = _digits("deep[None, :]", [*taps, channels])
            else:
                channel, *places = _digits("deep[None, :]", [channels, *taps])
        offsets, masks = [], ["is_row[:, None]"]
        for axis, tap in zip(_axes(self.image, 2, self.found), places, strict=True):
            offset, inside = axis.reach(k, f"origin{axis.number}", tap)
            offsets.append(offset)
            masks += inside
        address = f"images + ({' + '.join(offsets)} + {channel} * {_stride(k, 'channel', self.image, -1)})"
        k.line(f"left = tl.load({address}, mask={' & '.join(masks)} & is_deep[None, :], other=0.0)")


def _sum_of_taps(image: View, found: Window, weights: View | None, term: Term, out: View) -> Call:
    """`out` is [batch, *spatial, group, filter]. Without weights, the convolution is a transposed one."""
    k, taps, is_transposed = Writer("transposed" if weights is None else "depthwise"), _taps(found), weights is None
    blocks = Blocks(k, out.shape, in_rows(out.shape, range(out.rank - 2), [out.rank - 2, out.rank - 1]))
    axes, corner = _axes(image, 1, found), image.permute(range(out.rank))
    origins = [k.let(axis.origin(k, blocks.coordinate(axis.axis), is_transposed)) for axis in axes]
    for axis in axes:
        corner = corner.slice(axis.axis, 0, 1)
    pixels = k.let(blocks.address(corner))
    filters = weights and k.let(blocks.address(weights.permute((1, 2))))
    k.line(f"sums = tl.zeros([{blocks.dims}], tl.float32)")
    count = math.prod(taps)
    with k.block(f"for tap in {'tl.static_range' if count <= _MOST_UNROLLED_TAPS else 'range'}({count}):"):
        places = zip(axes, origins, _digits("tap", taps), strict=True)
        reached = [axis.reach(k, origin, tap, is_transposed) for axis, origin, tap in places]
        offsets = [offset for offset, _ in reached] + ([f"tap * {k.stride(image, -1)}"] if is_transposed else [])
        mask = " & ".join([blocks.mask, *(each for _, inside in reached for each in inside)])
        value = f"tl.load({pixels} + ({' + '.join(offsets)}), mask={mask}, other=0.0).to(tl.float32)"
        if weights is not None:
            address = f"{filters} + tap * {k.stride(weights, 0)}"
            value += f" * tl.load({address}, mask={blocks.indices[-1].mask}, other=0.0).to(tl.float32)"
        k.line(f"sums += {value}")
    blocks.store(term, out, "sums")
    return blocks.call()


def depthwise(image: View, found: Window, weights: View, term: Term, out: View) -> Call:
    """`image` is [batch, *spatial, group, 1], and `weights` are [tap, group, filter]."""
    return _sum_of_taps(image, found, weights, term, out)


def overlap_and_add(parts: View, found: Window, term: Term, out: View) -> Call:
    """Ends a transposed convolution. `parts` are what each pixel gives: [batch, *spatial, group, filter, tap]."""
    return _sum_of_taps(parts, found, None, term, out)
