"""RNN, GRU and LSTM: one driver over time and direction, and a cell for each."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.operators.elementwise import activations as unary
from foxfire.operators.kit.arrays import check_choice, full, in_float32
from foxfire.operators.kit.axes import AxesSite, Flow, Labels
from foxfire.operators.kit.checks import check_range, check_rank, check_shape
from foxfire.operators.kit.costs import CostSite
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.record import operator
from foxfire.operators.traits import Role

Activation: TypeAlias = Callable[[Array], Array]
# From the input's share of the gates and the states of one step to the states of the next.
Cell: TypeAlias = Callable[..., tuple[Array, ...]]
# Rows times one direction's W or, if the flag is set, its R.
Product: TypeAlias = Callable[[Array, int, bool], Array]

# Each function, and the parameters that it takes from the lists of alphas and betas.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "relu": (unary.relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (unary.sigmoid, ()),
    "softsign": (unary.softsign, ()),
    "softplus": (unary.softplus, ()),
    "leakyrelu": (unary.leaky_relu, ("alpha",)),
    "thresholdedrelu": (unary.thresholded_relu, ("alpha",)),
    "elu": (unary.elu, ("alpha",)),
    "hardsigmoid": (unary.hard_sigmoid, ("alpha", "beta")),
    "affine": (lambda x, alpha=1.0, beta=0.0: alpha * x + beta, ("alpha", "beta")),
    "scaledtanh": (lambda x, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x), ("alpha", "beta")),
}


def activation_functions(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    unused = {"alpha": list(alphas), "beta": list(betas)}
    functions: list[Activation] = []
    for name in names:
        check_choice("an activation", name.lower(), _ACTIVATIONS)
        function, parameters = _ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, **{key: unused[key].pop(0) for key in parameters if unused[key]}))
    return functions


def _float_product(w: Array, r: Array) -> Product:
    return lambda rows, side, recurrent: rows @ r[side].T if recurrent else matmul(rows, w[side].T)


def _recur(
    product: Product,
    make_cell: Callable[..., Cell],
    gates: int,
    default_activations: list[str],
    inputs: tuple[Array, Array, Array, Array | None, Array | None],
    initial: Sequence[Array | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    output_sequence: int = 0,
) -> tuple[Array, ...]:
    """`make_cell` takes a direction's number, its R transposed, its recurrent bias, the clip and the activations."""
    x, w, r, bias, lengths = inputs
    check_choice("direction", direction, ("forward", "reverse", "bidirectional"))
    check_rank("X", x, 3)
    check_rank("R", r, 3)
    if layout:
        x, initial = x.swapaxes(0, 1), [None if each is None else each.swapaxes(0, 1) for each in initial]
    (steps, batch, width), size = x.shape, hidden_size or r.shape[2]
    directions, count = 1 + (direction == "bidirectional"), len(default_activations)
    check_shape("W", w, directions, gates * size, width)
    check_shape("R", r, directions, gates * size, size)
    check_shape("B", bias, directions, 2 * gates * size)
    check_shape("sequence_lens", lengths, batch)
    for state in initial:
        check_shape("an initial state", state, directions, batch, size)
    lengths = np.full(batch, steps) if lengths is None else check_range("sequence length", lengths, steps + 1)
    functions = activation_functions(activations or default_activations * 2, activation_alpha, activation_beta)
    if len(functions) < directions * count:
        raise FoxfireError(Status.INVALID_MODEL, f"expected {directions * count} activations, got {len(functions)}")
    bias = np.zeros((directions, 2 * gates * size), x.dtype) if bias is None else bias
    bound = (lambda values: values) if clip is None else (lambda values: np.clip(values, -clip, clip))

    y = full((steps, directions, batch, size), 0, x.dtype)
    finals = [full((directions, batch, size), 0, x.dtype) if each is None else each.copy() for each in initial]
    for side in range(directions):
        input_bias, recurrent_bias = np.split(bias[side], 2)
        cell = make_cell(side, r[side].T, recurrent_bias, bound, *functions[side * count : (side + 1) * count])
        order = range(int(lengths.max(initial=0)))[:: -1 if side or direction == "reverse" else 1]
        _scan(cell, product(x, side, False) + input_bias, order, lengths, y[:, side], [each[side] for each in finals])
    if layout:
        return y.transpose(2, 0, 1, 3), *(each.swapaxes(0, 1) for each in finals)
    return y, *finals


def _scan(cell: Cell, projected: Array, order: range, lengths: Array, y: Array, states: list[Array]) -> None:
    """Fill `y` and update `states`. A sequence takes part only in the steps within its length."""
    shortest = lengths.min(initial=len(y))
    for step in order:
        rows = slice(None) if step < shortest else np.flatnonzero(step < lengths)
        for state, new in zip(states, cell(projected[step, rows], *(each[rows] for each in states)), strict=True):
            state[rows] = new
        y[step, rows] = states[0][rows]
    for state in states:
        state[lengths == 0] = 0


@in_float32
def rnn(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    **attributes: Any,
) -> tuple[Array, ...]:
    def make_cell(side: int, r: Array, bias: Array, clip: Activation, f: Activation) -> Cell:
        return lambda projected, h: (f(clip(projected + h @ r + bias)),)

    return _recur(_float_product(w, r), make_cell, 1, ["Tanh"], (x, w, r, bias, lengths), [initial_h], **attributes)


@in_float32
def gru(
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def make_cell(side: int, r: Array, bias: Array, clip: Activation, f: Activation, g: Activation) -> Cell:
        size = len(r)
        gating, candidate = slice(2 * size), slice(2 * size, None)

        def cell(projected: Array, h: Array) -> tuple[Array]:
            gates = f(clip(projected[:, gating] + h @ r[:, gating] + bias[gating]))
            update, reset = gates[:, :size], gates[:, size:]
            if linear_before_reset:
                carried = reset * (h @ r[:, candidate] + bias[candidate])
            else:
                carried = (reset * h) @ r[:, candidate] + bias[candidate]
            return ((1 - update) * g(clip(projected[:, candidate] + carried)) + update * h,)

        return cell

    return _recur(
        _float_product(w, r), make_cell, 3, ["Sigmoid", "Tanh"], (x, w, r, bias, lengths), [initial_h], **attributes
    )


@in_float32
def lstm(x: Array, w: Array, r: Array, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
    return lstm_over(_float_product(w, r), x, w, r, *inputs, **attributes)


def _recurrent_axes(site: AxesSite) -> Flow:
    state: Labels = [0] if site.flag("layout") else [None, 0]
    return Flow([state, (), (), (), [0], state, state], [[0] if site.flag("layout") else [None, None, 0], state, state])


def recurrent_cost(site: CostSite) -> int:
    """Each step of each sequence meets all of both weights."""
    return math.prod(site.shape(0)[:2]) * (math.prod(site.shape(1)) + math.prod(site.shape(2)))


def recurrent_shape(gate_count: int, is_transposed: bool = False) -> Callable[[ShapeSite], None]:
    return functools.partial(_recurrent_shape, gate_count, is_transposed)


def _recurrent_shape(gate_count: int, is_transposed: bool, site: ShapeSite) -> None:
    turn = -1 if is_transposed else 1
    order = -1 if site.attribute("layout", 0) else 1
    (steps, batch), features = site.shape(0, 3)[:2][::order], site.shape(0)[2]
    directions, hidden = 1 + (site.attribute("direction") == "bidirectional"), site.shape(2, 3)[1:][::turn][1]
    hidden = site.equal(site.attribute("hidden_size", hidden), hidden, "hidden_size and the weights' size")
    gates, state = gate_count * hidden, (*(directions, batch)[::order], hidden)
    site.expect(1, directions, *(gates, features)[::turn])
    site.expect(2, directions, *(gates, hidden)[::turn])
    site.expect(3, directions, 2 * gates)
    site.expect(4, batch)
    site.expect(5, *state)
    site.expect(6, *state)
    site.expect(7, directions, 3 * hidden)
    y = (steps, directions, batch, hidden) if order > 0 else (batch, steps, directions, hidden)
    for shape in y, state, state:
        site.output(shape, dtype=site.info(0).dtype)


operator(
    "RNN",
    kernels={1: rnn},
    inputs=(Role.DATA, Role.WEIGHTS, Role.WEIGHTS, Role.BIAS),
    shape=recurrent_shape(gate_count=1),
    batch_axes=_recurrent_axes,
    cost=recurrent_cost,
)
operator(
    "GRU",
    kernels={1: gru},
    inputs=(Role.DATA, Role.WEIGHTS, Role.WEIGHTS, Role.BIAS),
    shape=recurrent_shape(gate_count=3),
    batch_axes=_recurrent_axes,
    cost=recurrent_cost,
)
operator(
    "LSTM",
    kernels={1: lstm},
    inputs=(Role.DATA, Role.WEIGHTS, Role.WEIGHTS, Role.BIAS),
    shape=recurrent_shape(gate_count=4),
    batch_axes=_recurrent_axes,
    cost=recurrent_cost,
)


def lstm_over(
    product: Product,
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Array, ...]:
    def make_cell(
        side: int, r: Array, bias: Array, clip: Activation, f: Activation, g: Activation, squash: Activation
    ) -> Cell:
        size = len(r)
        check_shape("P", peepholes, len(w), 3 * size)

        def gate(sums: Array, index: int, c: Array) -> Array:
            columns = slice(index * size, (index + 1) * size)
            return f(clip(sums[:, columns] if peepholes is None else sums[:, columns] + peepholes[side, columns] * c))

        def cell(projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
            sums = projected + product(h, side, True) + bias  # In the order input, output, forget, cell.
            admitted = gate(sums, 0, c)
            c = (1 - admitted if input_forget else gate(sums, 2, c)) * c + admitted * g(clip(sums[:, 3 * size :]))
            return gate(sums, 1, c) * squash(c), c

        return cell

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return _recur(product, make_cell, 4, defaults, (x, w, r, bias, lengths), [initial_h, initial_c], **attributes)
