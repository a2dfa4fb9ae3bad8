"""Sends a model and its weights as a stream of ModelParts."""

import json
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from foxfire.descriptors import Descriptor, Inputs, SharedMemory, as_inputs, code_of
from foxfire.dtypes import type_code
from foxfire.errors import FoxfireError, Status
from foxfire.state import CarriedPairs, as_carried
from foxfire_client._channel import Call, Steps
from foxfire_proto import codec
from foxfire_proto.messages import pb, write_carried, write_quantization

if TYPE_CHECKING:
    from foxfire.graph.loader import Source

CHUNK_BYTES = 1 << 20


class Upload:
    """Reads the model, so it blocks. Without `weights`, the large ones are left out."""

    def __init__(
        self, model: "Source", weights: Inputs | None, plan: str | Mapping[str, Any] | None, carried: CarriedPairs = ()
    ) -> None:
        self._options = pb.GraphOptions(
            plan=plan if plan is None or isinstance(plan, str) else json.dumps(plan, default=str)
        )
        for pair in as_carried(carried):
            write_carried(self._options.carried.add(), pair)
        self._weights = as_inputs(() if weights is None else weights)
        self._fault: Exception | None = None
        self._stored: Mapping[str, Any] = {}
        if weights is not None and isinstance(model, bytes):
            self._model = model
            return
        from foxfire.graph.tensors import AbsentTensor  # Importing onnx takes over a second.
        from foxfire.graph.weights import split_weights, without_weights

        self._model, stored = (without_weights(model), {}) if weights is None else split_weights(model)
        self._stored = {key: tensor for key, tensor in stored.items() if not isinstance(tensor, AbsentTensor)}

    def send(self, method: str, timeout: float | None) -> Steps[Any]:
        try:
            return (yield Call(method, self._parts_or_abort(), timeout))
        except FoxfireError as error:
            raise self._fault or error from None

    def _parts_or_abort(self) -> Iterator[Any]:
        """gRPC would hide an error that its iterator raises. An empty part makes the server drop the upload."""
        try:
            yield from self._parts()
        except Exception as fault:
            self._fault = fault
            yield pb.ModelPart()

    def _parts(self) -> Iterator[Any]:
        yield pb.ModelPart(options=self._options)
        yield from _chunks("model", self._model)
        for key, tensor in self._stored.items():
            yield from _weight_parts(Descriptor(key, tensor.numpy()))
        for weight in self._weights:
            yield from _weight_parts(weight)


def _weight_parts(weight: Descriptor) -> Iterator[Any]:
    if weight.partial or isinstance(weight.value, SharedMemory):
        message = f"weight {weight.name!r}: a weight that is sent must be a whole array"
        raise FoxfireError(Status.UNSUPPORTED_MEMORY_TYPE, message)
    if weight.offline != (weight.value is None):
        cause = "it is offline, but has data" if weight.offline else "got no data"
        raise FoxfireError(Status.INVALID_MEMORY_LOCATION, f"weight {weight.name!r}: {cause}")
    array = None if weight.offline else np.asarray(weight.value)
    code, shape = (code_of(weight), weight.shape) if array is None else (type_code(array.dtype), array.shape)
    header = pb.Weight(name=weight.name, data_type=code, shape=shape, offline=weight.offline)
    write_quantization(header, weight.quantization)
    yield pb.ModelPart(weight=header)
    if array is not None:
        flat, step = array.reshape(-1), CHUNK_BYTES // max(array.itemsize, 1) or 1
        for start in range(0, flat.size, step):
            yield from _chunks("weight_data", codec.encode(flat[start : start + step]))


def _chunks(field: str, data: bytes) -> Iterator[Any]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.ModelPart(**{field: data[start : start + CHUNK_BYTES]})
