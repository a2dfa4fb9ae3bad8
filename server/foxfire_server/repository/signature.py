"""A model's inputs and outputs as Open Inference clients see them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foxfire.dtypes import Array, ValueType
from foxfire.errors import FoxfireError, Status

# The protocol's name for each TensorProto element type that it can carry.
DATATYPES = {
    **{1: "FP32", 2: "UINT8", 3: "INT8", 4: "UINT16", 5: "INT16", 6: "INT32", 7: "INT64", 8: "BYTES"},
    **{9: "BOOL", 10: "FP16", 11: "FP64", 12: "UINT32", 13: "UINT64", 16: "BF16"},
}
CODES = {name: code for code, name in DATATYPES.items()}

Shape = tuple[int, ...]  # -1 stands for any size.


@dataclass(frozen=True)
class Tensor:
    """`shape` is the client's and `model_shape` the graph's, if the two differ; both have the batch axis.

    `datatype` is None for a value with no wire form. `classes` are the keys of a ZipMap output. The strings of a
    tensor that `is_binary` may be any bytes, such as a JPEG file, where ONNX has only UTF-8.
    """

    name: str
    onnx_type: str
    datatype: str | None
    shape: Shape | None
    required: bool = True
    model_shape: Shape | None = None
    labels: tuple[str, ...] = ()
    classes: tuple[int | str, ...] | None = None
    is_binary: bool = False

    @property
    def travels(self) -> bool:
        """An output that declares no type is given the benefit of the doubt."""
        return self.datatype is not None or self.onnx_type == str(ValueType())

    @property
    def inner_shape(self) -> Shape | None:
        """The shape in which the model itself takes or gives it."""
        return self.shape if self.model_shape is None else self.model_shape

    def as_table(self, maps: list[Any]) -> Array:
        """The [rows, classes] tensor that a ZipMap output was made from."""
        classes = self.classes or ()
        return np.array([[row[key] for key in classes] for row in maps], np.float32).reshape(len(maps), len(classes))


@dataclass(frozen=True)
class Signature:
    """`batched` says that the first axis counts rows. `max_rows` is config.pbtxt's max_batch_size, or 0.

    Triton has no tensors without dims, so it gives a scalar the shape [1], and one value for each row [N, 1].
    `padded` is the signature in that form, if the model has such an input. `supplied` are the model's inputs that the
    server gives and no client does: a sequence's controls and state.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    batched: bool
    max_rows: int
    padded: "Signature | None" = None
    supplied: frozenset[str] = frozenset()

    def rows_of(self, inputs: Mapping[str, Any]) -> int:
        shape = next((value.shape for value in inputs.values()), ()) if self.batched else ()
        return shape[0] if shape else 1

    def for_request(self, shapes: Iterable[tuple[str, Sequence[int]]]) -> "Signature":
        """The form in which a request with these inputs is written, and so is answered."""
        if self.padded is not None:
            for name, shape in shapes:
                tensor = self.inputs.get(name)
                if tensor and not fits(shape, tensor.shape) and fits(shape, self.padded.inputs[name].shape):
                    return self.padded
        return self


def fits(shape: Sequence[int], pattern: Shape | None) -> bool:
    if pattern is None:
        return True
    return len(shape) == len(pattern) and all(want in (-1, got) for got, want in zip(shape, pattern, strict=True))


def agree(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether some shape fits both patterns."""
    return len(first) == len(second) and all(-1 in (a, b) or a == b for a, b in zip(first, second, strict=True))


def check_input(tensor: Tensor, shape: Shape, max_rows: int) -> None:
    if shape != tensor.shape and not fits(shape, tensor.shape):
        message = f"expected shape {list(tensor.shape or ())}, where -1 is any size; got {list(shape)}"
        raise FoxfireError(Status.MISMATCHING_SHAPE, message)
    if max_rows and shape and shape[0] > max_rows:
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"it has {shape[0]} rows, but max_batch_size is {max_rows}")


def reshape(array: Array, source: Shape, target: Shape) -> Array:
    """Apply a config.pbtxt `reshape`: the variable sizes of `source` fill those of `target`, in order."""
    if not fits(array.shape, source):
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"expected shape {list(source)}, got {list(array.shape)}")
    sizes = (size for size, dim in zip(array.shape, source, strict=True) if dim == -1)
    return array.reshape([next(sizes) if dim == -1 else dim for dim in target])
