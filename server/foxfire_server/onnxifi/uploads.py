"""Receives a stream of ModelParts: options, the model's bytes, and weights one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from foxfire.descriptors import Descriptor
from foxfire.dtypes import describe_tensor, numpy_type
from foxfire.errors import FoxfireError, Status
from foxfire.graph.protobuf.formats import check_model_size
from foxfire.limits import LIMITS
from foxfire_proto import codec
from foxfire_proto.messages import parse, pb, read_quantization
from foxfire_server.door.budgets import Budget
from foxfire_server.door.grpc_port import Exchange
from foxfire_server.onnxifi.settings import OnnxifiSettings


class Upload:
    """Read `options`, `model` and `weights` in that order."""

    def __init__(self, exchange: Exchange, budget: Budget, stall_seconds: float) -> None:
        self.received_bytes = 0
        self._exchange = exchange
        self._stall_seconds = stall_seconds
        self._budget = budget
        self._part: Any = None
        self._kind: str | None = None

    def options(self) -> Any:
        self._advance()
        options = self._part.options if self._kind == "options" else pb.GraphOptions()
        if self._kind == "options":
            self._advance()
        return options

    def model(self) -> bytes:
        if self._kind not in ("model", None):
            raise self._out_of_order("model")
        return bytes(self._gather("model"))

    def weights(self) -> Iterator[Descriptor]:
        while self._kind is not None:
            if self._kind != "weight":
                raise self._out_of_order("weight")
            header = self._part.weight
            self._advance()
            try:
                weight = self._weight(header)
            except FoxfireError as error:
                raise error.within(f"weight {header.name!r}") from None
            yield weight

    def refuse_weights(self) -> None:
        if self._kind is not None:
            message = f"a compatibility check takes options and a model, and no more; got a {self._kind} part"
            raise FoxfireError(Status.INVALID_PROTOBUF, message)

    def _weight(self, header: Any) -> Descriptor:
        code, shape = header.data_type, tuple(header.shape)
        dtype, count = numpy_type(code), codec.element_count(code, shape)
        value = None
        if not header.offline:
            needed = None if dtype.kind == "O" else count * dtype.itemsize
            check_model_size(self.received_bytes + (needed or 0))
            data = self._gather("weight_data", needed)
            if needed is not None and len(data) > needed:
                raise FoxfireError(
                    Status.INVALID_SIZE, f"{describe_tensor(code, shape)} needs {needed} bytes, got more"
                )
            value = codec.decode(code, shape, data)
        quantization = read_quantization(header)
        return Descriptor(
            header.name, value, dtype=dtype, shape=shape, quantization=quantization, offline=header.offline
        )

    def _gather(self, kind: str, needed: int | None = None) -> bytearray:
        """Memory grows with what has arrived, never with what is announced."""
        data = bytearray()
        while self._kind == kind and (needed is None or len(data) <= needed):
            piece = getattr(self._part, kind)
            check_model_size(self.received_bytes + len(piece))
            self._budget.take(len(piece))
            self.received_bytes += len(piece)
            data += piece
            self._advance()
        return data

    def _advance(self) -> None:
        data = self._exchange.receive(self._stall_seconds)
        self._part = None if data is None else parse(pb.ModelPart, data)
        self._kind = None if data is None else self._part.WhichOneof("part")
        if data is not None and self._kind is None:
            raise FoxfireError(Status.INVALID_PROTOBUF, "a ModelPart is empty, which abandons the upload")

    def _out_of_order(self, expected: str) -> FoxfireError:
        order = "the order is options, model, then each weight and its weight_data"
        return FoxfireError(Status.INVALID_PROTOBUF, f"expected a {expected} part, got {self._kind}; {order}")


class Uploads:
    """Together, the uploads in progress hold no more than the largest model may."""

    def __init__(self, settings: OnnxifiSettings) -> None:
        self._slots = Budget("max_uploads", settings.max_uploads)
        self._bytes = Budget("max_model_bytes", LIMITS.max_model_bytes)
        self._stall_seconds = settings.max_wait_seconds

    @contextmanager
    def receive(self, exchange: Exchange) -> Iterator[Upload]:
        self._slots.take()
        upload = Upload(exchange, self._bytes, self._stall_seconds)
        try:
            yield upload
        finally:
            self._bytes.give_back(upload.received_bytes)
            self._slots.give_back()
