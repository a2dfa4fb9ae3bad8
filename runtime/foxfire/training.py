"""Trains the weights of an ONNX model by stochastic gradient descent."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from foxfire.analysis.shapes import analyze
from foxfire.drafts import identity
from foxfire.dtypes import Array, describe
from foxfire.errors import FoxfireError, Status
from foxfire.graph import writer
from foxfire.graph.building import Builder
from foxfire.graph.copying import copy_function
from foxfire.graph.files import model_files
from foxfire.graph.function import Function, make_constant, publish, values_of
from foxfire.graph.loader import load, open_model
from foxfire.graph.names import Names
from foxfire.graph.tensors import constant_tensor
from foxfire.host.manager import shared_host
from foxfire.operators.kit.gradients import op
from foxfire.operators.record import TRAINING, operator_of
from foxfire.operators.traits import Role
from foxfire.passes.driver import producer, unattached
from foxfire.session import Model

__all__ = ["Trainer"]

_LOSSES = ("cross_entropy", "squared_error", None)
# Inputs that may look like weights.
_NOT_TRAINED = (Role.SETTING, Role.STATISTIC)


class Trainer:
    """Lowers a loss on one of a model's outputs. `weights` holds the current values, and may be assigned to.

    With g = (gradient + l1_decay * sign(w) + l2_decay * w) / batch_size, each step does v = momentum * v -
    learning_rate * g and w = w + v. The loss is a sum over the batch. The settings may be changed between steps.
    """

    def __init__(
        self,
        model: Model,
        loss: Literal["cross_entropy", "squared_error"] | None = "cross_entropy",
        *,
        output: str | None = None,
        train: Sequence[str] | None = None,
        learning_rate: float = 0.01,
        momentum: float = 0.0,
        l1_decay: float = 0.0,
        l2_decay: float = 0.0,
        batch_size: int = 1,
        backend: str = "cpu",
        threads: int | None = None,
    ) -> None:
        if loss not in _LOSSES:
            raise FoxfireError(Status.INVALID_PROPERTY, f"loss must be one of {_LOSSES}, got {loss!r}")
        self.learning_rate, self.momentum, self.batch_size = learning_rate, momentum, batch_size
        self.l1_decay, self.l2_decay = l1_decay, l2_decay
        self._check_settings()
        self._function = load(model)
        self._files = model_files(os.path.abspath(model)) if isinstance(model, str | os.PathLike) else []
        self.weights = _weights(self._function, train, {each.name for each in open_model(model)[0].graph.initializer})
        self._velocities = {name: np.zeros_like(array) for name, array in self.weights.items()}
        training, self._target = _with_gradients(self._function, list(self.weights), output, loss)
        self._network = shared_host(backend, threads).add(training, name="training")
        weakref.finalize(self, self._network.release).atexit = False

    def gradients(self, inputs: Mapping[str, Any], target: Any = None) -> tuple[float, dict[str, Array]]:
        """The loss, and its gradient for each weight. Nothing is changed."""
        if (target is None) != (self._target is None):
            raise FoxfireError(
                Status.INVALID_VALUE, "the loss needs a target" if self._target else "no loss reads a target"
            )
        feed = {**inputs, **self._current()} | ({self._target: target} if self._target else {})
        results: dict[str, Any] = self._network.run(feed)
        loss, *gradients = (results[spec.name] for spec in self._network.outputs)
        return float(loss), dict(zip(self._velocities, gradients, strict=True))

    def step(self, inputs: Mapping[str, Any], target: Any = None) -> float:
        """Update the weights from one batch. Returns the loss before the update, divided by `batch_size`."""
        self._check_settings()
        loss, gradients = self.gradients(inputs, target)
        if not math.isfinite(loss) or not all(np.isfinite(each).all() for each in gradients.values()):
            message = f"the loss ({loss}) or its gradient is not finite; check the data, or lower the learning rate"
            raise FoxfireError(Status.INVALID_VALUE, message)
        for name, weight in self._current().items():
            decay = self.l1_decay * np.where(weight < 0, -1, 1) + self.l2_decay * weight
            velocity = self._velocities[name]
            velocity[...] = self.momentum * velocity - self.learning_rate * (gradients[name] + decay) / self.batch_size
            self.weights[name] = weight + velocity
        return loss / self.batch_size

    def to_model(self) -> onnx.ModelProto:
        """The model that was given, with the current weights."""
        return writer.to_proto(self._trained())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model with the current weights. The original's files stay, unless `path` is the original."""
        in_place = self._files and identity(path) == identity(self._files[0])
        writer.save(self._trained(), path, keep=() if in_place else self._files)

    def _check_settings(self) -> None:
        for name in ("learning_rate", "momentum", "l1_decay", "l2_decay", "batch_size"):
            least, value = int(name == "batch_size"), getattr(self, name)
            if not least <= value < math.inf:
                raise FoxfireError(Status.INVALID_PROPERTY, f"{name} must be a number from {least} up, got {value}")

    def _current(self) -> dict[str, Array]:
        if self.weights.keys() != self._velocities.keys():
            raise FoxfireError(
                Status.INVALID_NAME, f"expected the weights {list(self._velocities)}, got {list(self.weights)}"
            )
        current = {name: np.asarray(self.weights[name], like.dtype) for name, like in self._velocities.items()}
        for name, like in self._velocities.items():
            if current[name].shape != like.shape:
                message = f"weight {name!r}: expected {describe(like)}, got {describe(current[name])}"
                raise FoxfireError(Status.MISMATCHING_SHAPE, message)
        return current

    def _trained(self) -> Function:
        copy, weights = copy_function(self._function), self._current()
        for name in weights.keys() - copy.defaults.keys():
            make_constant(copy.graph.initializers[name], constant_tensor(weights[name]), copy.graph)
        return publish(copy.model, {**copy.defaults, **weights})


def _weights(function: Function, names: Sequence[str] | None, initializers: set[str]) -> dict[str, Array]:
    """Copies of the weights to train. `initializers` leaves out the values of Constant nodes."""
    values = {str(value.name): value for value in values_of(function.graph)}
    stored = {name: value.const_value.numpy() for name, value in values.items() if value.const_value}
    arrays = {name: np.asarray(each) for name, each in (stored | dict(function.defaults)).items()}
    arrays = {name: array for name, array in arrays.items() if array.dtype.kind == "f"}
    if names is None:
        names = [
            name
            for name, array in arrays.items()
            if name in initializers
            and array.ndim
            and any(operator_of(node).role(index) not in _NOT_TRAINED for node, index in values[name].uses())
        ]
    if isinstance(names, str) or not names:
        raise FoxfireError(Status.INVALID_NAME, f"expected a list of floating-point weights to train, got {names!r}")
    if unknown := [name for name in names if name not in arrays]:
        raise FoxfireError(Status.INVALID_NAME, f"the model has no floating-point weight {unknown[0]!r}")
    return {name: arrays[name].copy() for name in names}


def _with_gradients(
    function: Function, weights: list[str], output: str | None, loss: str | None
) -> tuple[Function, str | None]:
    """A model from the inputs, weights and target to the loss and its gradients, and the name of the target."""
    copy = copy_function(function)
    graph, values = copy.graph, {value.name: value for value in values_of(copy.graph)}
    names, node_names = Names(values), Names(node.name for node in graph)
    if output not in values and (output is not None or len(graph.outputs) > 1):
        message = f"output must name a value, such as one of {[spec.name for spec in function.outputs]}, got {output!r}"
        raise FoxfireError(Status.INVALID_NAME, message)
    y = graph.outputs[0] if output is None else values[output]
    xs, target = [values[name] for name in weights], ir.Value(name=names.fresh("target"))
    total = op.ReduceSum(_losses(y, target, loss, copy), keepdims=0)
    total.name = names.fresh("loss")
    gradient = Builder(1, TRAINING).node("Gradient", *xs, outputs=len(xs), xs=weights, y=total.name)
    for value in xs:
        if value.const_value is not None:
            graph.initializers.pop(str(value.name)).const_value = None
            graph.inputs.append(value)
    graph.inputs.extend([target] if loss else [])
    nodes, constants = unattached([total, *gradient.outputs])
    for value in (*constants, *(value for node in nodes for value in node.outputs)):
        value.name = value.name or names.fresh("loss")
    for node in nodes:
        node.name = node_names.fresh("gradient" if node is gradient else "loss")
    graph.initializers.update({str(value.name): value for value in constants})
    graph.extend(nodes)
    graph.outputs.clear()
    graph.outputs.extend([total, *gradient.outputs])
    return publish(copy.model, copy.defaults), target.name if loss else None


def _losses(y: ir.Value, target: ir.Value, loss: str | None, function: Function) -> ir.Value:
    """The terms of the loss. This also declares the target."""
    info = analyze(function)[y]
    shape = y.shape if info.shape is None else ir.Shape(dim if isinstance(dim, int) else None for dim in info.shape)
    if loss is None:
        return y
    if loss == "squared_error":
        target.type, target.shape = ir.TensorType(info.dtype or y.dtype or ir.DataType.FLOAT), shape
        # Joining them refuses a target that subtraction would broadcast.
        pair = op.Concat(op.Unsqueeze(y, [0]), op.Unsqueeze(target, [0]), axis=0)
        error = op.Sub(op.Gather(pair, 0), op.Gather(pair, 1))
        return op.Mul(op.Mul(error, error), 0.5)
    target.type, target.shape = ir.TensorType(ir.DataType.INT64), None if shape is None else ir.Shape(shape[:-1])
    softmax = producer(y, "Softmax")
    if softmax is None:
        logarithms = op.LogSoftmax(y)
    else:
        logarithms = Builder(function.opset(softmax)).LogSoftmax(*softmax.inputs, **softmax.attributes)
    # A negative label would count from the end. Out of range, it is refused.
    labels = op.Where(op.Less(target, 0), op.Sub(target, op.Shape(y, start=-1)), target)
    labels = op.Reshape(labels, op.Shape(y, end=-1), allowzero=1)
    return op.Neg(op.GatherElements(logarithms, op.Unsqueeze(labels, [-1]), axis=-1))
