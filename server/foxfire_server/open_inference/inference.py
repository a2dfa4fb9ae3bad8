"""One inference, from its request to its outputs."""

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Run
from foxfire_server.door.shared_memory import SharedRegions
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference import tensors
from foxfire_server.open_inference.tensors import Output, Parameters, Request
from foxfire_server.repository.sequencing import SequenceMark
from foxfire_server.repository.served import RequestOptions, ServedModel

_MAX_ID_LENGTH = 1024


class Inference:
    """It starts when it is made. With `wait`, it may be computed by then."""

    __slots__ = ("_batched", "_model", "_options", "_wanted", "run", "version")

    def __init__(self, model: ServedModel, request: Request, regions: SharedRegions, visit: Visit, wait: bool) -> None:
        def follow(run: Run) -> None:
            visit.follow(run, rows=shape[0] if shape else 1)

        options = RequestOptions(visit.timeout, follow, request.id)
        if parameters := request.parameters:
            priority, timeout_us = (tensors.whole_number(parameters, key) for key in ("priority", "timeout"))
            mark = _sequence_mark(parameters)
            options = options._replace(parameters=parameters, priority=priority, timeout_us=timeout_us, sequence=mark)
            model = model.for_sequence(mark)
        signature = model.signature.for_request((each.name, each.shape) for each in request.inputs)
        self.version, self._batched, self._model = model.version, signature.batched, model
        shape = request.inputs[0].shape if signature.batched and request.inputs else ()
        self._wanted = tensors.select_outputs(request.outputs, signature, regions)
        inputs = tensors.read_inputs(request.inputs, signature, regions)
        names = [each.tensor.name for each in self._wanted]
        self.run: Run = model.executor.submit(inputs, names, options, wait=wait)
        self._options = options

    def outputs(self) -> list[Output]:
        """Wait for the run. Only a Python step may leave out an output."""
        values = self._model.result_of(self.run, self._options)
        given = [each for each in self._wanted if each.tensor.name in values]
        return [tensors.write_output(each, values[each.tensor.name], self._batched) for each in given]


def _sequence_mark(parameters: Parameters) -> SequenceMark | None:
    """An id of 0 or "" is none."""
    id = parameters.get("sequence_id", 0)
    if not isinstance(id, str):
        id = tensors.whole_number(parameters, "sequence_id")
    elif len(id) > _MAX_ID_LENGTH:
        raise FoxfireError(
            Status.INVALID_VALUE, f"parameter 'sequence_id' may have {_MAX_ID_LENGTH} characters at most"
        )
    flags = [parameters.get(key, False) for key in ("sequence_start", "sequence_end")]
    if not all(isinstance(flag, bool) for flag in flags):
        raise FoxfireError(Status.INVALID_VALUE, "the parameters 'sequence_start' and 'sequence_end' are true or false")
    return SequenceMark(id, *flags) if id else None
