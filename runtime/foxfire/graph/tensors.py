"""Decodes TensorProtos into tensors that own their bytes. Large ones are read when they are first needed."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from foxfire.dtypes import Array, describe_tensor, numpy_type, type_code
from foxfire.errors import FoxfireError, Status
from foxfire.graph.protobuf.formats import check_model_size
from foxfire.graph.protobuf.storage import Folder, Storage, check_location
from foxfire.graph.protobuf.wire import SPAN_KEY
from foxfire.limits import SMALL_TENSOR_ELEMENTS, check_tensor_size

# The external data location of a tensor that was left out. What follows is the name to supply it under.
ABSENT_PREFIX = "#"
MAX_RANK = 32


class DeferredTensor(ir.LazyTensor):
    """Made on demand. Readers share one read-only array, which is freed when the last of them drops it.

    It `holds_memory` unless what it is made from is in a file, or small.
    """

    holds_memory = True

    def __init__(self, make: Callable[[], Array], code: int, shape: Sequence[int]) -> None:
        held: Callable[[], Array | None] = type(None)

        def evaluate() -> ir.Tensor:
            nonlocal held
            if (array := held()) is None:
                array = make()
                array.flags.writeable = False
                held = weakref.ref(array)
            return ir.Tensor(array)

        super().__init__(evaluate, ir.DataType(code), ir.Shape(shape, frozen=True))
        self.make = make


class AbsentTensor(DeferredTensor):
    """A weight whose type and shape are known, but not its values. It is supplied under `key`."""

    def __init__(self, code: int, shape: Sequence[int], key: str = "", cause: str = "was not supplied") -> None:
        def refuse() -> Array:
            raise FoxfireError(Status.INVALID_MODEL, f"weight {key!r} {cause}")

        super().__init__(refuse, code, shape)
        self.key = key


def holds_memory(tensor: ir.TensorProtocol) -> bool:
    """Whether keeping the tensor keeps a weight in memory, or more: the whole of a model that came as bytes."""
    return tensor.holds_memory if isinstance(tensor, DeferredTensor) else is_large(tensor.shape.numpy())


def constant_tensor(array: Array) -> ir.Tensor:
    """A tensor over a read-only view of `array`. Strings are objects of type str."""
    view = array.astype(object) if array.dtype.kind in "UT" else array.view()
    view.flags.writeable = False
    return ir.Tensor(view, ir.DataType(type_code(view.dtype)))


def is_large(shape: Sequence[int]) -> bool:
    """Whether a weight of this shape is one that a check goes without."""
    return math.prod(shape) > SMALL_TENSOR_ELEMENTS


def are_copies(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    """Whether two tensors are the same, as far as can be told: an absent weight has only a type and a shape."""
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    if isinstance(a, AbsentTensor) or isinstance(b, AbsentTensor):
        return True
    if a.dtype == ir.DataType.STRING:
        return np.array_equal(a.numpy(), b.numpy())
    return np.array_equal(a.numpy().ravel().view(np.uint8), b.numpy().ravel().view(np.uint8))


def text(field: str | bytes) -> str:
    """A protobuf string, which arrives as bytes if it is not valid."""
    try:
        return field if isinstance(field, str) else field.decode()
    except UnicodeDecodeError:
        raise FoxfireError(Status.INVALID_MODEL, f"the string {field[:40]!r} is not UTF-8") from None


class TensorReader:
    """Reads the tensors of one model. Without a `folder`, no file is ever opened."""

    def __init__(self, storage: Storage | None = None, folder: Folder | None = None, *, weights: bool = True) -> None:
        self._storage = storage
        self._folder = folder
        self._weights = weights
        self._total_bytes = 0

    def read(self, proto: onnx.TensorProto, name: str, *, weight: bool = True) -> ir.TensorProtocol:
        """A tensor that is no `weight` is an operator's attribute, which a check needs too."""
        try:
            code, shape = proto.data_type, tuple(proto.dims)
            self._count(code, shape)
            large = is_large(shape)
            entries = {entry.key: text(entry.value) for entry in proto.external_data}
            external = proto.data_location == onnx.TensorProto.EXTERNAL
            location = entries.get("location", "")
            if external and location.startswith(ABSENT_PREFIX):
                return AbsentTensor(code, shape, location.removeprefix(ABSENT_PREFIX) or name)
            if external:
                check_location(location)
            skipped = weight and large and not self._weights
            # A check needs no data file, but refuses one that is there and wrong.
            if external and self._folder is not None and (not skipped or self._folder.has(location)):
                make = _span(self._folder.open(location), entries.get("offset"), entries.get("length"), code, shape)
            elif not external and SPAN_KEY in entries and self._storage is not None:
                offset, _, length = entries[SPAN_KEY].partition(":")
                make = _span(self._storage, offset, length, code, shape)
            elif external and not skipped:
                cause = f"is in the file {location!r}, and a model given as bytes has no access to files; give its path"
                return AbsentTensor(code, shape, name, cause)
            elif not skipped:
                return constant_tensor(_from_fields(proto, code, shape))
            if not large:
                return constant_tensor(make())
            tensor = AbsentTensor(code, shape, name) if skipped else DeferredTensor(make, code, shape)
            tensor.holds_memory = self._folder is None or not (external or SPAN_KEY in entries)
            return tensor
        except FoxfireError as error:
            raise error.within(f"tensor {name!r}") from None

    def read_sparse(self, proto: onnx.SparseTensorProto, name: str) -> ir.TensorProtocol:
        """The dense form of a sparse tensor."""
        values = self.read(proto.values, name, weight=False).numpy()
        indices = self.read(proto.indices, name, weight=False).numpy()
        code, shape = proto.values.data_type, tuple(proto.dims)
        try:
            self._count(code, shape)
            bounds = shape if indices.ndim == 2 else (math.prod(shape),)
            if values.ndim != 1 or indices.dtype.kind != "i" or indices.size != values.size * len(bounds):
                raise ValueError
            flat = np.ravel_multi_index(tuple(indices.reshape(values.size, len(bounds)).T), bounds)
        except FoxfireError as error:
            raise error.within(f"sparse tensor {name!r}") from None
        except ValueError:
            message = f"sparse tensor {name!r}: expected an index inside {list(shape)} for each of {values.size} values"
            raise FoxfireError(Status.INVALID_MODEL, message) from None

        def densify() -> Array:
            dense = np.full(shape, "", object) if values.dtype == object else np.zeros(shape, values.dtype)
            dense.reshape(-1)[flat] = values
            return dense

        return DeferredTensor(densify, code, shape)

    def _count(self, code: int, shape: tuple[int, ...]) -> None:
        itemsize = numpy_type(code).itemsize
        if len(shape) > MAX_RANK:
            raise FoxfireError(Status.UNSUPPORTED_SHAPE, f"it has {len(shape)} dimensions; the limit is {MAX_RANK}")
        check_tensor_size([dim or 1 for dim in shape], itemsize)  # NumPy refuses huge dimensions even beside a zero.
        self._total_bytes += math.prod(shape) * itemsize
        check_model_size(self._total_bytes)


def _check_length(length: int | None, code: int, shape: tuple[int, ...]) -> int:
    if code == onnx.TensorProto.STRING:
        raise FoxfireError(Status.INVALID_MODEL, "strings cannot be stored as raw bytes")
    needed = (math.prod(shape) * ir.DataType(code).bitwidth + 7) // 8
    if length not in (None, needed):
        raise FoxfireError(Status.INVALID_MODEL, f"{describe_tensor(code, shape)} needs {needed} bytes, got {length}")
    return needed


def _span(
    storage: Storage, offset: str | None, length: str | None, code: int, shape: tuple[int, ...]
) -> Callable[[], Array]:
    for number in (offset, length):
        if number and not (number.isdecimal() and len(number) <= 20):
            raise FoxfireError(Status.INVALID_MODEL, f"an offset or length must be a whole number, got {number[:40]!r}")
    start = int(offset or 0)
    size = _check_length(int(length or 0) or None, code, shape)
    if start + size > storage.size:
        message = f"its data file is cut off: the tensor ends at byte {start + size}, the file at {storage.size}"
        raise FoxfireError(Status.INVALID_MODEL, message)
    return lambda: _from_raw(storage.read(start, size), code, shape)


def _from_raw(data: Array, code: int, shape: tuple[int, ...]) -> Array:
    if code == onnx.TensorProto.BOOL:
        return (data != 0).reshape(shape)  # Generated code relies on true being exactly 1.
    if ir.DataType(code).bitwidth < 8:
        return numpy_helper.to_array(onnx.TensorProto(data_type=code, dims=shape, raw_data=data.tobytes()))
    return data.view(numpy_type(code)).reshape(shape)


def _from_fields(proto: onnx.TensorProto, code: int, shape: tuple[int, ...]) -> Array:
    if proto.HasField("raw_data") and (raw := proto.raw_data):
        _check_length(len(raw), code, shape)
        return _from_raw(np.frombuffer(raw, np.uint8), code, shape)
    field: Any = getattr(proto, onnx.helper.tensor_dtype_to_field(code))
    try:
        if code == onnx.TensorProto.STRING:
            return np.array([text(each) for each in field], object).reshape(shape)
        if code == onnx.TensorProto.BOOL:
            return (np.array(field, np.int32) != 0).reshape(shape)
        if not field:
            return np.empty(0, numpy_type(code)).reshape(shape)
        return numpy_helper.to_array(proto)
    except (ValueError, TypeError):
        message = f"its {len(field)} stored values do not make a {describe_tensor(code, shape)}"
        raise FoxfireError(Status.INVALID_MODEL, message) from None
