"""One step of an optimiser, for any number of tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.operators.kit.arrays import check_broadcast, check_choice, scalar
from foxfire.operators.record import TRAINING, operator


def _update_all(update: Callable[..., tuple[Array, ...]], inputs: Sequence[Array], roles: int) -> tuple[Array, ...]:
    """Inputs and outputs are grouped by role: all the tensors, then all their gradients, then each kind of state."""
    count, spare = divmod(len(inputs), roles)
    if spare or not count:
        raise FoxfireError(Status.INVALID_MODEL, f"expected {roles} inputs for each tensor, got {len(inputs)} in all")
    results = []
    for index in range(count):
        check_broadcast(*inputs[index::count])
        results.append([np.asarray(each, inputs[index].dtype) for each in update(*inputs[index::count])])
    return tuple(each for role in zip(*results, strict=True) for each in role)


def momentum(
    rate: Array, step: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def update(x: Array, gradient: Array, velocity: Array) -> tuple[Array, Array]:
        gradient = norm_coefficient * x + gradient
        velocity = alpha * velocity + (beta if scalar(step, "T") > 0 else 1) * gradient
        return x - scalar(rate, "R") * (velocity if mode == "standard" else gradient + alpha * velocity), velocity

    return _update_all(update, inputs, 3)


operator("Momentum", TRAINING, kernels={1: momentum})


def adagrad(
    rate: Array,
    step: Array,
    *inputs: Array,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Array, ...]:
    decayed = scalar(rate, "R") / (1 + scalar(step, "T") * decay_factor)

    def update(x: Array, gradient: Array, squares: Array) -> tuple[Array, Array]:
        gradient = norm_coefficient * x + gradient
        squares = squares + gradient * gradient
        return x - decayed * gradient / (np.sqrt(squares) + epsilon), squares

    return _update_all(update, inputs, 3)


operator("Adagrad", TRAINING, kernels={1: adagrad})


def adam(
    rate: Array,
    step: Array,
    *inputs: Array,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Array, ...]:
    t = scalar(step, "T")
    corrected = scalar(rate, "R") * (np.sqrt(1 - beta**t) / (1 - alpha**t) if t > 0 else 1)

    def update(x: Array, gradient: Array, mean: Array, squares: Array) -> tuple[Array, Array, Array]:
        gradient = norm_coefficient * x + gradient
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        return (1 - norm_coefficient_post) * (x - corrected * mean / (np.sqrt(squares) + epsilon)), mean, squares

    return _update_all(update, inputs, 4)


operator("Adam", TRAINING, kernels={1: adam})
