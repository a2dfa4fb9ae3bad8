"""Attention in one kernel, which never holds more than a tile of scores.

A program takes some rows of one sequence and one head of keys. A row is a query in one of the heads that share those
keys. It walks the keys that the rows can see, and keeps for each row its highest score, the sum of its weights
relative to that, and its weighted values. Where there are few programs, as for one token over a long cache, several
share the keys, and the last to arrive folds their parts in order.

`tl.max` and `tl.maximum` pass over a NaN, which reaches the result through its weight instead.
"""

from foxfire.backends.cuda.codegen.blocks import power_of_two
from foxfire.backends.cuda.codegen.formulas import Index, Region
from foxfire.backends.cuda.codegen.operations import literal
from foxfire.backends.cuda.codegen.product import ARRIVAL, LEAST_SIDE, dot_precision
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer, Scratch, Tile, Values, ceil_div
from foxfire.compiler.ir.attention import Attention, Batched, Packed
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.terms import Term
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Dim

# A tile of wider heads does not fit in shared memory.
MAX_HEAD_SIZE = 256
# Further than any key, and far from overflow.
_ANY_REACH = 1 << 48
_LEAST_SHARED_KEYS = 256
_MOST_SPLITS = 32

# For the bytes of a padded head, the (rows, keys, warps, stages) of the tiles for many queries.
_CANDIDATES = {
    128: ((64, 64, 4, 2), (128, 64, 8, 2), (32, 64, 4, 2)),
    256: ((64, 32, 4, 2), (128, 32, 8, 2), (32, 32, 4, 2)),
    512: ((32, 32, 4, 2), (64, 16, 4, 1)),
    1024: ((LEAST_SIDE, 16, 4, 1),),
}
_FILL = 256

_IN_BATCH = """\
blocks = (length * group - 1) // ROWS + 1
sequence = tl.program_id(0) // blocks
block = tl.program_id(0) % blocks
first = 0
count = length
key_count = keys"""

# Sequence s has the programs from offsets[s] * group // ROWS + s on, which leaves it at most one too many.
# Each of the first programs checks one offset, and all hold the offsets to the tokens, so that bad ones do no harm.
_IN_PACKED = """\
program = tl.program_id(0)
checked = tl.minimum(program, sequences)
offset = tl.load({offsets} + checked)
is_bad = ((checked == 0) & (offset != 0)) | ((checked == sequences) & (offset != length))
is_bad = is_bad | (offset > tl.load({offsets} + tl.minimum(checked + 1, sequences)))
refuse({flag}, is_bad, offset, length)
own = program * 0
after = sequences + own
while after - own > 1:
    middle = own + (after - own) // 2
    is_reached = tl.load({offsets} + middle) * group // ROWS + middle <= program
    own = tl.where(is_reached, middle, own)
    after = tl.where(is_reached, after, middle)
first = tl.minimum(tl.maximum(tl.load({offsets} + own), 0), length).to(tl.int32)
count = tl.minimum(tl.maximum(tl.load({offsets} + after), first), length).to(tl.int32) - first
block = program - own - first * group // ROWS
if (block < 0) | (block > (count * group - 1) // ROWS) | (count == 0):
    return
sequence = 0
key_count = count"""

_ROWS = """\
kv_head = tl.program_id(1)
row = block * ROWS + tl.arange(0, ROWS)
is_row = row < count * group
query = row // group
head = kv_head * group + row % group"""

_START = """\
splits = tl.num_programs(2) if FILL else 1
split = tl.program_id(2) if FILL else 0
steps = tl.where(end_key > 0, (end_key - 1) // KEYS + 1, 0)
share = (steps - first_key // KEYS + splits - 1) // splits
first_step = first_key // KEYS + split * share
peak = tl.full([ROWS], float("-inf"), tl.float32)
total = tl.zeros([ROWS], tl.float32)
mixed = tl.zeros([ROWS, {width}], tl.float32)"""


def _padded(size: Dim) -> int:
    assert isinstance(size, int)
    return max(LEAST_SIDE, power_of_two(size))


def _blocks(values: Values) -> int:
    rows = values["length"] * values["group"]
    if "sequences" in values:
        return rows // values["ROWS"] + values["sequences"] + 1
    return values["batch"] * ceil_div(rows, values["ROWS"])


def _splits(values: Values) -> int:
    wanted = values["FILL"] // max(1, _blocks(values) * values["kv_heads"])
    return max(1, min(wanted, _MOST_SPLITS, values["keys"] // _LEAST_SHARED_KEYS))


def _grid(values: Values) -> tuple[int, int, int]:
    return _blocks(values), values["kv_heads"], _splits(values)


def _shared_tiles(values: Values) -> int:
    return _blocks(values) * values["kv_heads"] if _splits(values) > 1 else 0


def _part_rows(values: Values) -> int:
    return _shared_tiles(values) * _splits(values) * values["ROWS"]


def _suits(values: Values) -> bool:
    rows = values["length"] * values["group"] // max(1, values.get("sequences", 1))
    return rows <= 4 * LEAST_SIDE if values["ROWS"] == LEAST_SIDE else 2 * rows > values["ROWS"]


def _tiles(head_bytes: int) -> list[Tile]:
    candidates = _CANDIDATES[max(head_bytes, min(_CANDIDATES))]
    _, few_keys, _, few_stages = candidates[0]
    many = [Tile.of(warps, stages, ROWS=rows, KEYS=keys, FILL=0) for rows, keys, warps, stages in candidates]
    few = Tile.of(4, few_stages, ROWS=LEAST_SIDE, KEYS=few_keys, FILL=_FILL)
    return [*(tile for tile, (rows, *_) in zip(many, candidates, strict=True) if rows > LEAST_SIDE), few]


class _Kernel:
    def __init__(self, attention: Attention, may_round: bool) -> None:
        self.k, self.attention, self.dtype = Writer("attention"), attention, attention.queries.dtype
        self.precision = dot_precision(self.dtype, may_round)
        self.width = _padded(attention.values.shape[3])

    def call(self, term: Term) -> Call:
        k, attention, width = self.k, self.attention, self.width
        (batch, _, length, size), (_, kv_heads, keys, value_size) = attention.queries.shape, attention.values.shape
        sizes = {"batch": batch, "length": length, "kv_heads": kv_heads, "keys": keys, "group": attention.group}
        for name, dim in sizes.items():
            k.argument(name, Integer(dim))
        # No line reads this. As an argument it refuses a shape whose rows could not be counted in int32.
        k.argument("rows", Integer(length * attention.group))
        k.argument("parts", Scratch("float32", lambda values: _part_rows(values) * width))
        k.argument("tails", Scratch("float32", lambda values: _part_rows(values) * 2))
        k.argument("arrivals", Scratch("int32", _shared_tiles, is_zeroed=True))
        self._find_sequence(attention.sequences)
        k.line(_ROWS)
        k.line(f"element = tl.arange(0, {_padded(size)})[None, :]\nis_element = element < {size}")
        k.line(f"column = tl.arange(0, {width})[None, :]\nis_column = column < {value_size}")
        self._find_keys()
        self._walk()
        self._fold_splits()
        with k.block("if is_last:"):
            self._finish(term)
        return k.call(_grid, _tiles(max(_padded(size), width) * attention.queries.itemsize), _suits)

    def _find_sequence(self, sequences: Batched | Packed) -> None:
        """Sets the program's `block` among the `count` queries from the token `first`, and their `key_count`."""
        k = self.k
        if isinstance(sequences, Packed):
            k.argument("sequences", Integer(sequences.offsets.shape[0] - 1))
            k.line(_IN_PACKED.format(offsets=k.pointer(sequences.offsets), flag=k.flag(Fault.OFFSETS)))
            return
        k.line(_IN_BATCH)
        if sequences.ends is not None:
            k.line(f"end = tl.load({k.pointer(sequences.ends)} + sequence)\nis_bad = (end < 0) | (end > keys)")
            k.line(f"refuse({k.flag(Fault.TOKENS)}, is_bad, end, keys)")
            k.line("key_count = tl.where(is_bad, 0, end).to(tl.int32)")

    def _find_keys(self) -> None:
        """Sets `first_key` and `end_key` for the program, and under a window `low` and `high` for each row."""
        k, attention, sequences = self.k, self.attention, self.attention.sequences
        place = "query.to(tl.int64)"
        if isinstance(sequences, Batched) and (starts := sequences.starts) is not None:
            place += f" + tl.load({k.pointer(starts)} + sequence * {k.stride(starts, 0)})"

        def bound(name: str, reach: int) -> str:
            at = f"{place} + {k.argument(name, Integer(reach, 'int64'))}"
            return f"tl.minimum(tl.maximum({at}, 0), key_count).to(tl.int32)"

        k.line("first_key = 0\nend_key = key_count")
        if attention.left is not None:
            k.line(f"low = {bound('before', -min(attention.left, _ANY_REACH))}\nfirst_key = tl.min(low, 0)")
        if attention.right is not None:
            k.line(f"high = {bound('beyond', min(attention.right, _ANY_REACH) + 1)}")
            k.line("end_key = tl.max(tl.where(is_row, high, 0), 0)")

    def _tokens(self, view: View, head: str, token: str, element: str) -> str:
        """Pointers to some tokens of the program's sequence, one in each row."""
        places = "sequence", head, f"(first + {token})"
        offset = " + ".join(f"{place} * {self.k.stride(view, axis)}" for axis, place in enumerate(places))
        return f"{self.k.pointer(view)} + ({offset})[:, None] + {element} * {self.k.stride(view, 3)}"

    def _weight(self, score: str) -> str:
        """Relative to `shift`. With `zeroes_nan` only the total keeps a NaN, so that one among the values shows."""
        weight = self.k.let(f"tl.exp({score})")
        return self.k.let(f"tl.where({weight} == {weight}, {weight}, 0.0)") if self.attention.zeroes_nan else weight

    def _raise_peak(self, highest: str) -> None:
        """Puts the sums on the scale of a new peak. If all is hidden so far, the weights must come out as zeros."""
        k = self.k
        k.line(f'higher = tl.maximum(peak, {highest})\nshift = tl.where(higher == float("-inf"), 0.0, higher)')
        k.line(f"mixed *= {self._weight('peak - shift')}[:, None]\ntotal *= tl.exp(peak - shift)\npeak = higher")

    def _walk(self) -> None:
        k, attention = self.k, self.attention
        scale = literal(attention.scale, "float32")
        # Scaled float16 queries would be rounded again, and unscaled float32 products could overflow.
        early, late = (f" * {scale}", "") if self.dtype == "float32" else ("", f" * {scale}")
        queries = self._tokens(attention.queries, "head", "query", "element")
        k.line(f"queries = tl.load({queries}, mask=is_row[:, None] & is_element, other=0.0){early}")
        k.line(_START.format(width=self.width))
        with k.block("for step in range(first_step, tl.minimum(steps, first_step + share)):"):
            k.line("key = step * KEYS + tl.arange(0, KEYS)\nis_key = (key >= first_key) & (key < end_key)")
            keys = self._tokens(attention.keys, "kv_head", "key", "element")
            values = self._tokens(attention.values, "kv_head", "key", "column")
            k.line(f"seen = tl.load({keys}, mask=is_key[:, None] & is_element, other=0.0)")
            k.line(f"products = tl.dot(queries, tl.trans(seen){self.precision}){late}")
            k.line(f'scores = tl.where({self._visible()}, {self._scores()}, float("-inf"))')
            self._raise_peak("tl.max(scores, 1)")
            k.line("total += tl.sum(tl.exp(scores - shift[:, None]), 1)")
            weights = self._weight("scores - shift[:, None]")
            k.line(f"values = tl.load({values}, mask=is_key[:, None] & is_column, other=0.0)")
            k.line(f"mixed = tl.dot({weights}.to(tl.{self.dtype}), values, mixed{self.precision})")

    def _visible(self) -> str:
        below = "(key[None, :] < end_key)" if self.attention.right is None else "(key[None, :] < high[:, None])"
        return below if self.attention.left is None else f"{below} & (key[None, :] >= low[:, None])"

    def _scores(self) -> str:
        attention = self.attention
        indices = [
            Index("sequence", [0]),
            Index("head[:, None]", [1]),
            Index("query[:, None]", [2], "is_row[:, None]"),
            Index("key[None, :]", [3], "key[None, :] < keys"),
        ]
        shape = (*attention.queries.shape[:3], attention.keys.shape[2])
        return Region(self.k, shape, indices).compute(attention.scores, "products")

    def _fold_splits(self) -> None:
        k = self.k
        k.line("is_last = splits > 0")
        with k.block("if FILL:"), k.block("if splits > 1:"):
            k.line("tile = tl.program_id(0) * kv_heads + kv_head\nplaces = tile * splits * ROWS + tl.arange(0, ROWS)")
            k.line(f"mine = places + split * ROWS\ntl.store(parts + mine[:, None] * {self.width} + column, mixed)")
            k.line("tl.store(tails + 2 * mine, peak)\ntl.store(tails + 2 * mine + 1, total)")
            k.line(ARRIVAL)
            with k.block("if is_last:"):
                k.line('peak = tl.full([ROWS], float("-inf"), tl.float32)\ntotal = tl.zeros([ROWS], tl.float32)')
                k.line(f"mixed = tl.zeros([ROWS, {self.width}], tl.float32)")
                with k.block("for part in range(splits):"):
                    k.line('its = places + part * ROWS\nits_peak = tl.load(tails + 2 * its, cache_modifier=".cg")')
                    self._raise_peak("its_peak")
                    k.line('total += tl.load(tails + 2 * its + 1, cache_modifier=".cg") * tl.exp(its_peak - shift)')
                    values = f'tl.load(parts + its[:, None] * {self.width} + column, cache_modifier=".cg")'
                    k.line(f"mixed += {values} * {self._weight('its_peak - shift')}[:, None]")

    def _finish(self, term: Term) -> None:
        k, attention = self.k, self.attention
        if attention.sinks is not None:
            k.line(f"sink = tl.load({k.pointer(attention.sinks)} + head)")
            self._raise_peak("sink")
            k.line("total += tl.exp(sink - shift)")
        # The highest score has a weight of one, so a total of zero means that no key was seen.
        is_excused = "key_count == 0" if attention.blind_gives_nan and attention.sinks is None else "total == 0"
        k.line(f"factor = 1.0 / tl.where({is_excused}, 1.0, total)")
        if attention.zeroes_nan:
            k.line("factor = tl.where(total > 0, factor, 0.0)")
        indices = [
            Index("sequence", [0]),
            Index("head[:, None]", [1], "is_row[:, None]"),
            Index("(first + query)[:, None]", [2], "is_row[:, None]"),
            Index("column", [3], "is_column"),
        ]
        Region(k, attention.out.shape, indices).store(term, attention.out, "mixed * factor[:, None]")


def attend(attention: Attention, term: Term, *, may_round: bool) -> Call:
    """Of keys that are not in pages. The tensors may have any strides, and `term` is applied to the result."""
    return _Kernel(attention, may_round).call(term)
