"""One inference, from its request to its outputs."""

from foxfire.errors import FoxfireError, Status
from foxfire.host.manager import Run
from foxfire_server.door.shared_memory import SharedRegions
from foxfire_server.door.visit import Visit
from foxfire_server.open_inference import tensors
from foxfire_server.open_inference.tensors import Output, Request
from foxfire_server.repository.model import ServedModel


class Inference:
    """Its `run` is bound, and the caller starts it."""

    __slots__ = ("_batched", "_queue_timeout", "_wanted", "run", "version")

    def __init__(self, model: ServedModel, request: Request, regions: SharedRegions, visit: Visit) -> None:
        signature = model.signature.for_request((each.name, each.shape) for each in request.inputs)
        self.version, self._batched, queue_options = model.version, signature.batched, model.queueing.default_options
        if parameters := request.parameters:
            if parameters.get("sequence_id"):
                raise FoxfireError(Status.UNSUPPORTED_PROPERTY, "parameter 'sequence_id': models here keep no state")
            priority, timeout_us = (tensors.whole_number(parameters, key) for key in ("priority", "timeout"))
            queue_options = model.queueing.options(priority, timeout_us)
        self._queue_timeout = queue_options.get("queue_timeout")
        self._wanted = tensors.select_outputs(request.outputs, signature, regions)
        inputs = tensors.read_inputs(request.inputs, signature, regions)
        self.run: Run = model.network.prepare(
            inputs, [each.tensor.name for each in self._wanted], timeout=visit.timeout, **queue_options
        )
        shape = request.inputs[0].shape if signature.batched and request.inputs else ()
        visit.follow(self.run, rows=shape[0] if shape else 1)

    def outputs(self) -> list[Output]:
        """Wait for the run."""
        try:
            values = self.run.result()
        except FoxfireError as error:
            raise self._as_triton_reports(error) from None
        return [tensors.write_output(each, values[each.tensor.name], self._batched) for each in self._wanted]

    def _as_triton_reports(self, error: FoxfireError) -> FoxfireError:
        """Clients retry, and some match the text, when a request never left the queue."""
        if self.run.started_ns:
            return error
        if error.status is Status.NO_DEVICE_RESOURCES:
            return error.within("Exceeds maximum queue size")
        waited_out = self._queue_timeout is not None and self.run.queue_ns >= int(self._queue_timeout * 1e9)
        if error.status is Status.DEADLINE_EXCEEDED and waited_out:
            return FoxfireError(Status.NO_DEVICE_RESOURCES, f"Request timeout expired: {error.message}")
        return error
