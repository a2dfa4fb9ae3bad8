import itertools
import threading

import numpy as np
import pytest

from foxfire import FoxfireError, Status
from foxfire.context import RunContext
from tests.support.cpu import Compiled, normal, spoiled
from tests.support.graphs import node_model, refused

CELLS = {
    "RNN": ("RNN", 1, {}),
    "GRU": ("GRU", 3, {}),
    "GRU that resets late": ("GRU", 3, {"linear_before_reset": 1}),
    "LSTM": ("LSTM", 4, {}),
}


def layer(rng, cell, size, direction="forward", layout=0, optional=True):
    """A model with free steps and batch, and the function that makes its inputs."""
    op_type, gates, attributes = CELLS[cell]
    sides, states = 1 + (direction == "bidirectional"), 1 + (op_type == "LSTM")
    weights = [normal(rng, sides, gates * size, depth) / depth**0.5 for depth in (7, size)]
    weights += [normal(rng, sides, 2 * gates * size)] * optional

    def inputs(steps, batch):
        given = [normal(rng, steps, batch, 7), *(normal(rng, sides, batch, size) for _ in range(states))]
        x, *initial = (each.swapaxes(0, layout) for each in given)
        return [x, *weights, *[rng.integers(0, steps + 1, batch, np.int32), *initial] * optional]

    attributes = attributes | {"hidden_size": size, "direction": direction, "layout": layout}
    model, _ = node_model(op_type, inputs(1, 1), attributes, outputs=1 + states, constants=(1, 2, 3), dynamic=True)
    return model, lambda *sizes: {f"in{i}": each for i, each in enumerate(inputs(*sizes)) if i not in (1, 2, 3)}


@pytest.mark.parametrize("cell", CELLS)
def test_a_layer(target, rng, cell):
    forms = [("forward", 0, False), ("reverse", 1, True), ("bidirectional", 0, True), ("bidirectional", 1, False)]
    for size, form in zip((1, 21, 130, 32), forms, strict=True):
        model, feed = layer(rng, cell, size, *form)
        compiled = Compiled(model, target)
        for sizes in itertools.product((0, 1, 6), (0, 1, 7, 101)):
            compiled.check(feed(*sizes))
        inputs = feed(5, 9)
        compiled.check(inputs | {"in0": spoiled(rng, inputs["in0"])})


@pytest.mark.parametrize("length", [-1, 4])
def test_a_length_out_of_range(rng, length):
    model, feed = layer(rng, "LSTM", 4)
    with refused(Status.INVALID_VALUE, "'node'", f"length {length}"):
        Compiled(model).run(feed(3, 2) | {"in4": np.int32([3, length])})


@pytest.mark.slow
@pytest.mark.timeout(60)  # Run to its end, it would read 3 TB of weights.
def test_a_long_sequence_is_cancelled_between_its_steps(rng):
    model, feed = layer(rng, "RNN", 4096, optional=False)
    compiled, inputs, context = Compiled(model), feed(50_000, 1), RunContext()
    threading.Timer(1, context.cancel, [FoxfireError(Status.CANCELLED, "stop")]).start()
    with refused(Status.CANCELLED):
        compiled.run(inputs, context)
