"""One model's call to another: an ensemble's step, or an InferenceRequest from a Python step."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from foxfire.dtypes import Array, describe, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.host.binder import list_names
from foxfire.host.manager import Run
from foxfire.host.running.job import as_foxfire_error
from foxfire.values import DeviceTensor, to_host
from foxfire_server.door.statistics import failure_reason
from foxfire_server.repository.served import RequestOptions, ServedModel
from foxfire_server.repository.signature import DATATYPES, Shape, Tensor, agree, check_input, reshape


class Passed(NamedTuple):
    """A tensor between two models, on any device. It `has_rows` if its maker counts rows along its first axis."""

    value: Any
    has_rows: bool


StepOutcome: TypeAlias = dict[str, Passed] | FoxfireError


def fitted_shape(shape: Shape, has_rows: bool, target: Shape | None, wants_rows: bool) -> Shape | None:
    """The shape in which a tensor passes from one model to another, or None if there is none.

    As in Triton, one row gains or loses its batch axis between a model that has one and a model that has none. And
    since Triton writes a scalar as [1], and one value for each row as [N, 1], that last axis may come or go.
    """
    forms = [shape]
    if wants_rows and not has_rows:
        forms.append((1, *shape))
    if has_rows and not wants_rows and shape[:1] in ((1,), (-1,)):
        forms.append(shape[1:])
    if len(shape) <= 1:
        forms.append((*shape, 1))
    if len(shape) <= 2 and shape[-1:] == (1,):
        forms.append(shape[:-1])
    return next((form for form in forms if target is None or agree(form, target)), None)


def fit(passed: Passed, target: Shape | None, wants_rows: bool) -> Any:
    """The value in its fitted shape, or as it is if it has none. Only a change of shape takes it off its device."""
    value: Any = passed.value
    shape = fitted_shape(value.shape, passed.has_rows, target, wants_rows)
    return value if shape in (None, value.shape) else np.reshape(_on_host(value), shape)


def call(
    model: ServedModel,
    inputs: Mapping[str, Passed],
    outputs: Sequence[str],
    options: RequestOptions,
    done: Callable[[StepOutcome], None],
) -> Run | None:
    """Give `model` a request, which counts in its statistics. `done` is called once, on any thread, this one too."""
    model, started_ns = model.for_sequence(options.sequence), time.monotonic_ns()
    signature = model.signature

    def fail(cause: Exception, run: Run | None) -> None:
        error = as_foxfire_error(cause, f"model {model.name!r}")
        model.statistics.add_failure(failure_reason(error.status, run), time.monotonic_ns() - started_ns)
        done(error)

    def collect(run: Run) -> None:
        try:
            values = model.result_of(run, options)
            given = {
                name: Passed(_as_given(signature.outputs[name], values[name]), signature.batched)
                for name in outputs
                if name in values
            }
        except Exception as error:
            fail(error, run)
        else:
            model.statistics.add_success(run, signature.rows_of(feed), started_ns, time.monotonic_ns())
            done(given)

    try:
        for name in outputs:
            _find("output", name, signature.outputs)
        feed = {name: _as_taken(model, name, passed) for name, passed in inputs.items()}
        run = model.executor.submit(feed, outputs, options._replace(is_step=True), wait=False)
    except Exception as error:
        fail(error, None)
        return None
    run.add_done_callback(collect)
    return run


def _find(kind: str, name: str, tensors: Mapping[str, Tensor]) -> Tensor:
    if name not in tensors:
        raise FoxfireError(Status.UNIDENTIFIED_NAME, f"the model has no {kind} {name!r}; it has {list_names(tensors)}")
    return tensors[name]


def _on_host(value: Any) -> Array:
    return np.asarray(to_host(value))


def _as_taken(model: ServedModel, name: str, passed: Passed) -> Any:
    signature = model.signature
    tensor = _find("input", name, signature.inputs)
    try:
        if (datatype := DATATYPES.get(type_code(passed.value.dtype))) != tensor.datatype:
            message = f"expected datatype {tensor.datatype}, got {datatype or passed.value.dtype}"
            raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
        value = fit(passed, tensor.shape, signature.batched)
        check_input(tensor, value.shape, signature.max_rows)
        if tensor.model_shape is None:
            return value
        return reshape(_on_host(value), tensor.shape or (), tensor.model_shape)
    except FoxfireError as error:
        raise error.within(f"input {name!r}") from None


def _as_given(tensor: Tensor, value: Any) -> Any:
    try:
        if tensor.classes is not None and isinstance(value, list):
            value = tensor.as_table(value)
        if not isinstance(value, np.ndarray | DeviceTensor):
            raise FoxfireError(Status.UNSUPPORTED_DATATYPE, f"it is a {describe(value)}, and only tensors pass")
        return value if tensor.model_shape is None else reshape(_on_host(value), tensor.model_shape, tensor.shape or ())
    except FoxfireError as error:
        raise error.within(f"output {tensor.name!r}") from None
