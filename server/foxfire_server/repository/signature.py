"""A model's inputs and outputs as Open Inference clients see them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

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

    `datatype` is None for a value with no wire form. `classes` are the keys of a ZipMap output.
    """

    name: str
    onnx_type: str
    datatype: str | None
    shape: Shape | None
    required: bool = True
    model_shape: Shape | None = None
    labels: tuple[str, ...] = ()
    classes: tuple[int | str, ...] | None = None

    @property
    def travels(self) -> bool:
        """An output that declares no type is given the benefit of the doubt."""
        return self.datatype is not None or self.onnx_type == str(ValueType())


@dataclass(frozen=True)
class Signature:
    """`batched` says that the first axis counts rows. `max_rows` is config.pbtxt's max_batch_size, or 0.

    Triton has no tensors without dims, so it gives a scalar the shape [1], and one value for each row [N, 1].
    `padded` is the signature in that form, if the model has such an input.
    """

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    batched: bool
    max_rows: int
    padded: "Signature | None" = None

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


def reshape(array: Array, source: Shape, target: Shape) -> Array:
    """Apply a config.pbtxt `reshape`: the variable sizes of `source` fill those of `target`, in order."""
    if not fits(array.shape, source):
        raise FoxfireError(Status.MISMATCHING_SHAPE, f"expected shape {list(source)}, got {list(array.shape)}")
    sizes = (size for size, dim in zip(array.shape, source, strict=True) if dim == -1)
    return array.reshape([next(sizes) if dim == -1 else dim for dim in target])
