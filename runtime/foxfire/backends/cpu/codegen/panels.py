"""The right-hand side of a product, in each form that it is stored in.

Every form can `fetch` a slice of one panel in the layout that the tile reads. Narrow weights stay narrow in memory
and are widened a slice at a time, into `work`. `origin` is what the batch coordinates and `strides` come to.
"""

from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.machine.builder import Builder, Index, Val
from foxfire.backends.cpu.machine.calls import Routine


class Slice(NamedTuple):
    origin: Val
    panel: Val
    position: Index
    steps: Index


class PackedPanels(NamedTuple):
    """[panel][depth][panel width] codes; `strides` count panels. The forms, and the bytes of a code:

    float32 4, float16 2. int8 or uint8 1, and uint4 1/2, stand for (code - zero) * scale, with a row of `zeros`
    (of the codes' signedness) and one of `scales`. A uint4 row holds the panel's first half in its low nibbles.
    int8x2 or uint8x2, 2, are pairs along depth for integer products, with one row of `zeros`; int8x4, 4, are fours
    from which the zero point has been taken. int16x2, 4, are pairs of rounded floats.
    """

    form: str
    address: Any
    depth: Any
    strides: tuple[Any, ...]
    zeros: Any = None
    scales: Any = None

    def step_bytes(self, k: Builder) -> int:
        bits = {"float32": 32, "int8x4": 32, "int16x2": 32, "int8": 8, "uint8": 8, "uint4": 4}.get(self.form, 16)
        return k.target.panel_width * bits // 8

    def locate(self, k: Builder, part: Slice) -> Val:
        return self.address + ((part.origin + part.panel) * self.depth + part.position) * self.step_bytes(k)

    def fetch(self, k: Builder, part: Slice, work: Val) -> Val:
        codes, width, signed = self.locate(k, part), k.target.panel_width, self.form.startswith("int")
        if self.form in ("float32", "int8x4", "int16x2"):
            return codes
        if self.scales is not None:
            self._dequantize(k, part, codes, work)
            return work
        if self.form != "float16":
            zeros = k.load(self.zeros + (part.origin + part.panel) * width * 2, "i8", width * 2).to("i16", signed)
        with k.loop(0, part.steps) as step:
            row = codes + step * self.step_bytes(k)
            if self.form == "float16":
                words = k.load(row, "half", width).to("float")
            else:
                words = k.load(row, "i8", width * 2).to("i16", signed) - zeros
            k.store(work + step * (width * WORD), words)
        return work

    def _dequantize(self, k: Builder, part: Slice, codes: Val, work: Val) -> None:
        width, signed = k.target.panel_width, self.form == "int8"
        entry = (part.origin + part.panel) * width
        zeros = k.load(self.zeros + entry, "i8", width).to("i32", signed)
        scales = k.load(self.scales + entry * WORD, "float", width)
        with k.loop(0, part.steps) as step:
            row = k.load(codes + step * self.step_bytes(k), "i8", self.step_bytes(k)).to("i32", signed)
            if self.form == "uint4":
                row = (row & 15).shuffle(range(width), row >> 4)
            k.store(work + step * (width * WORD), (row - zeros).to("float") * scales)


class StridedPanels(NamedTuple):
    """A float32 matrix that a step computed, with strides in bytes."""

    address: Any
    strides: tuple[Any, ...]
    depth_stride: Any
    column_stride: Any
    columns: Any
    pack: Any

    def step_bytes(self, k: Builder) -> int:
        return 0

    def locate(self, k: Builder, part: Slice) -> Val:
        column = part.panel * k.target.panel_width
        return self.address + (part.origin + column * self.column_stride + self.depth_stride * part.position)

    def fetch(self, k: Builder, part: Slice, work: Val) -> Val:
        columns = k.min(self.columns - part.panel * k.target.panel_width, k.target.panel_width)
        k.call(self.pack, self.locate(k, part), self.depth_stride, self.column_stride, columns, part.steps, work)
        return work


def _transpose_fours(k: Builder, columns: list[Val]) -> list[Val]:
    """From the addresses of one vector's worth of columns, four steps of depth as four vectors."""
    vectors = []
    for first in range(4):
        parts = [k.load(address, "float", 4) for address in columns[first::4]]
        while len(parts) > 1:
            parts = [low.shuffle(range(2 * low.lanes), high) for low, high in zip(parts[::2], parts[1::2], strict=True)]
        vectors += parts

    def mix(left: Val, right: Val, picks: tuple[int, ...]) -> Val:
        """One shuffle inside each group of four lanes; picks from 4 on are of `right`."""
        return left.shuffle(
            [group + pick % 4 + pick // 4 * k.lanes for group in range(0, k.lanes, 4) for pick in picks], right
        )

    a, b, c, d = vectors
    halves = [(mix(a, b, picks), mix(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [mix(left, right, picks) for left, right in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))]


def _pack(k: Builder, source: Val, depth_stride: Val, column_stride: Val, columns: Val, count: Val, work: Val) -> None:
    """In the last vector, columns past the last repeat it; their results are never read."""
    width = k.target.panel_width
    with k.when(column_stride.eq(WORD) & columns.eq(width)):
        with k.loop(0, count) as step:
            k.store(work + step * (width * WORD), k.load(source + step * depth_stride, "float", width))
        k.leave()
    copied = k.select(column_stride.eq(WORD), columns - columns % k.lanes, 0)
    with k.loop(0, copied, k.lanes) as first, k.loop(0, count) as step:
        vector = k.load(source + step * depth_stride + first * WORD, "float", k.lanes)
        k.store(work + (step * width + first) * WORD, vector)
    whole = k.select(depth_stride.eq(WORD), count - count % 4, 0)
    with k.loop(copied, columns, k.lanes) as first:
        starts = [source + k.min(first + lane, columns - 1) * column_stride for lane in range(k.lanes)]
        with k.loop(0, whole, 4) as step:
            for extra, vector in enumerate(_transpose_fours(k, [start + step * WORD for start in starts])):
                k.store(work + ((step + extra) * width + first) * WORD, vector)
        with k.loop(whole, count) as step:
            vector = k.vector([k.load(start + step * depth_stride, "float") for start in starts])
            k.store(work + (step * width + first) * WORD, vector)


PACK = Routine(_pack, ("ptr", "i64", "i64", "i64", "i64", "ptr"))
