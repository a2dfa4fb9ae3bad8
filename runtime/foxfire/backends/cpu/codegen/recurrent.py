"""RNN, GRU and LSTM. A chunk takes some sequences through all of their steps, in one direction."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from foxfire.backends.cpu.codegen.product import Factor
from foxfire.backends.cpu.codegen.tile import WORD
from foxfire.backends.cpu.codegen.vector_math import exp, tanh
from foxfire.backends.cpu.machine.builder import Builder, Val
from foxfire.compiler.ir.faults import Fault

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


class Layer(NamedTuple):
    """The addresses and sizes of a layer. A row of one gate or state is `width` floats, in whole vectors.

    `projected` is [step][sequence][direction][gate], the input's share of each gate with the biases; `y` is
    [step][sequence][direction]; and `states` is [h, c][direction][sequence], which starts as the initial ones.
    `carried_bias` is [direction], for a GRU that resets after its product.
    """

    projected: Any
    y: Any
    states: Any
    lengths: Any
    carried_bias: Any
    steps: Any
    batch: Any
    directions: Any
    width: Any


def _sigmoid(x: Val) -> Val:
    return 1 / (1 + exp(-x))


def _next_states(cell: str, given: list[Val], sums: list[Val], states: list[Val], bias: Val | None) -> list[Val]:
    """From the input's and the state's shares of the gates, which are in ONNX's order."""
    if cell == "RNN":
        return [tanh(given[0] + sums[0])]
    first, second = (_sigmoid(given[gate] + sums[gate]) for gate in (0, 1))
    if cell == "LSTM":
        c = _sigmoid(given[2] + sums[2]) * states[1] + first * tanh(given[3] + sums[3])
        return [second * tanh(c), c]
    carried = sums[2] if bias is None else second * (sums[2] + bias)
    return [(1 - first) * tanh(given[2] + carried) + first * states[0]]


def recur(
    k: Builder, chunk: Val, scratch: Val, *,
    cell: str, layer: Layer, factors: tuple[Factor, ...], is_reversed: Val, block_rows: Val, offsets: tuple[Val, ...],
) -> None:  # fmt: skip
    """A GRU that resets before its product has a second factor, for its candidate."""
    side, first = chunk % layer.directions, chunk // layer.directions * block_rows
    count, gates, row_bytes = k.min(block_rows, layer.batch - first), GATES[cell], layer.width * WORD
    table, reset_table, reset, sums = (scratch + offset for offset in offsets)
    zero, sums_stride = k.constant(0, "float", k.lanes), row_bytes * gates

    def state(row: Val, which: int) -> Val:
        return layer.states + ((layer.directions * which + side) * layer.batch + first + row) * row_bytes

    def length(row: Val) -> Val:
        return layer.steps if layer.lengths is None else k.load(layer.lengths + (first + row) * 4, "i32").to("i64")

    def vectors() -> Iterator[tuple[Val, Val]]:
        """Use in a `for`: each row, and the offset of each vector in it."""
        with k.loop(0, count) as row, k.loop(0, row_bytes, k.lanes * WORD) as at:
            yield row, at

    def load(address: Val) -> Val:
        return k.load(address, "float", k.lanes)

    kinds = range(2 if cell == "LSTM" else 1)
    with k.loop(0, count) as row:
        k.fail_if(~length(row).within(layer.steps + 1), Fault.SEQUENCE, length(row), layer.steps)
        k.store(table + row * 8, state(row, 0))
        k.store(reset_table + row * 8, reset + row * row_bytes)
    for row, at in vectors():
        with k.when(length(row).eq(0)):
            for which in kinds:
                k.store(state(row, which) + at, zero)

    with k.loop(0, layer.steps) as turn:
        k.leave_if_cancelled()
        step = k.select((side | is_reversed).ne(0), layer.steps - 1 - turn, turn)

        def place(row: Val) -> Val:
            return ((step * layer.batch + first + row) * layer.directions + side) * row_bytes

        def shares(row: Val, at: Val) -> list[list[Val]]:
            starts = layer.projected + place(row) * gates, sums + row * sums_stride
            return [[load(start + row_bytes * gate + at) for gate in range(gates)] for start in starts]

        columns = layer.width * (gates + 1 - len(factors))
        factors[0].multiply(k, scratch, (table, count, 1), [side], (0, columns), (sums, sums_stride))
        if len(factors) > 1:
            for row, at in vectors():
                given, own = shares(row, at)
                k.store(reset + row * row_bytes + at, _sigmoid(given[1] + own[1]) * load(state(row, 0) + at))
            out = sums + row_bytes * 2, sums_stride
            factors[1].multiply(k, scratch, (reset_table, count, 1), [side], (0, layer.width), out)
        for row, at in vectors():
            old, is_active = [load(state(row, which) + at) for which in kinds], step < length(row)
            bias = None if layer.carried_bias is None else load(layer.carried_bias + side * row_bytes + at)
            given, own = shares(row, at)
            new = _next_states(cell, given, own, old, bias)
            for which in kinds:
                k.store(state(row, which) + at, k.select(is_active, new[which], old[which]))
            k.store(layer.y + place(row) + at, k.select(is_active, new[0], zero))
