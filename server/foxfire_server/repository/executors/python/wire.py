"""Requests and errors as a worker process knows them, and the requests that its model makes of others."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Run
from foxfire.tracing import Trace
from foxfire.values import to_host
from foxfire_server.repository.executors import steps
from foxfire_server.repository.executors.python import backend_utils
from foxfire_server.repository.sequencing import SequenceMark
from foxfire_server.repository.served import RequestOptions, ServedModel

_START = backend_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START
_END = backend_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END
_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "priority", "timeout", "binary_data_output")
_STATUSES = {
    "INTERNAL": Status.INTERNAL_ERROR,
    "NOT_FOUND": Status.INVALID_GRAPH,
    "INVALID_ARG": Status.INVALID_VALUE,
    "UNAVAILABLE": Status.BACKEND_UNAVAILABLE,
    "UNSUPPORTED": Status.UNSUPPORTED_PROPERTY,
    "ALREADY_EXISTS": Status.INVALID_STATE,
    "CANCELLED": Status.CANCELLED,
}
_CODES = {status: code for code, status in _STATUSES.items()} | {Status.NO_DEVICE_RESOURCES: "UNAVAILABLE"}


class OtherModels(Protocol):
    def acquire(self, name: str, version: str) -> ServedModel: ...

    def release(self, model: ServedModel) -> None: ...


def request_fields(run: Run, options: RequestOptions) -> dict[str, Any]:
    """The arguments of an InferenceRequest."""
    mark = options.sequence or SequenceMark(0, starts=False, ends=False)
    return {
        "key": run.id,
        "inputs": {name: to_host(value) for name, value in run.inputs.items()},
        "requested_output_names": run.requested,
        "request_id": options.id,
        "correlation_id": mark.id,
        "flags": _START * mark.starts | _END * mark.ends,
        "timeout": options.timeout_us,
        "parameters": {
            key: value
            for key, value in options.parameters.items()
            if key not in _RESERVED and not key.startswith("triton_") and isinstance(value, str | int | float)
        },
    }


def outcome_of(run: Run, outputs: Mapping[str, Any], error: tuple[str, str] | None) -> dict[str, Any] | FoxfireError:
    """As in Triton, an output that the model leaves out is left out of the answer."""
    if error is not None:
        message, code = error
        return FoxfireError(_STATUSES.get(code, Status.INTERNAL_ERROR), " ".join(message.split()))
    return {name: outputs[name] for name in run.requested if name in outputs}


def answer(
    models: OtherModels, trace: Trace | None, question: str, asked: dict[str, Any], reply: Callable[[Any], None]
) -> None:
    """To "ready" with a bool, and to "infer" with the outputs and the error."""

    def done(outcome: steps.StepOutcome) -> None:
        if isinstance(outcome, FoxfireError):
            reply(({}, (f"model {asked['model']!r}: {outcome.message}", _CODES.get(outcome.status, "INVALID_ARG"))))
        else:
            reply(({name: to_host(passed.value) for name, passed in outcome.items()}, None))

    try:
        model = models.acquire(asked["model"], asked["version"])
    except FoxfireError as error:
        return reply(False) if question == "ready" else done(error)
    try:
        if question == "ready":
            return reply(True)
        id, flags = asked["correlation_id"], asked["flags"]
        options = RequestOptions(
            id=asked["request_id"],
            parameters=asked["parameters"],
            timeout_us=asked["timeout"],
            sequence=SequenceMark(id, bool(flags & _START), bool(flags & _END)) if id else None,
            trace=trace,
        )
        inputs = {name: steps.Passed(value, model.signature.batched) for name, value in asked["inputs"].items()}
        steps.call(model, inputs, asked["outputs"] or list(model.signature.outputs), options, done)
    finally:
        models.release(model)
