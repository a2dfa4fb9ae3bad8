"""Finds a model's weights and tables, and the axis along which each gets its scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.tensors import is_large
from foxfire.quantization.edits.editor import Editor
from foxfire.quantization.edits.roles import channel_axis, is_matrix_product, is_product, reads_table

T = TypeVar("T")

# A scale for each of a table's rows would add too much to shorter ones.
_MIN_SCALED_ROW = 16
# With fewer weights to a scale, little is saved.
_MIN_PER_SCALE = 4


@dataclass
class Weight:
    """A float32 constant, as one node reads it. `is_tied` says that it is both a table and a product's weights."""

    node: ir.Node
    index: int
    value: ir.Value
    scale_axis: int | None
    is_tied: bool = False

    @property
    def is_table(self) -> bool:
        return reads_table(self.node)

    @property
    def is_right_matrix(self) -> bool:
        """Whether the node multiplies rows by this one matrix."""
        assert self.value.const_value is not None
        return is_matrix_product(self.node) and self.index == 1 and len(self.value.const_value.shape) == 2


class ByContents(Generic[T]):
    """Maps arrays to items, and takes a matrix and its transpose for the same."""

    def __init__(self) -> None:
        self._buckets: dict[object, list[tuple[Array, T]]] = {}

    def find(self, array: Array) -> tuple[T, bool] | None:
        """The item, and whether it was added for the transpose."""
        for known, item in self._bucket(array):
            if np.array_equal(known, array):
                return item, False
            if array.ndim == 2 and np.array_equal(known.T, array):
                return item, True
        return None

    def add(self, array: Array, item: T) -> T:
        self._bucket(array).append((array, item))
        return item

    def _bucket(self, array: Array) -> list[tuple[Array, T]]:
        checksum = int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64))
        return self._buckets.setdefault((array.dtype, array.size, checksum), [])


def find_weights(editor: Editor) -> dict[ir.Node, Weight]:
    """In the graph's order. The readers of one matrix, transposed or not, get one axis so as to share its codes."""
    weights = {node: weight for node in editor.nodes() if (weight := _weight_of(node, editor))}
    matrices = ByContents[list[tuple[Weight, bool]]]()
    groups = []
    for weight in weights.values():
        assert weight.value.const_value is not None
        if len(weight.value.const_value.shape) == 2:
            matrix = weight.value.const_value.numpy()
            if found := matrices.find(matrix):
                found[0].append((weight, found[1]))
            else:
                groups.append(matrices.add(matrix, [(weight, False)]))
    for readers in groups:
        _agree_on_axis(readers)
    return weights


def worth_coding(editor: Editor) -> Iterator[tuple[Weight, Array]]:
    """The weights that are finite and would shrink, with their contents."""
    for weight in find_weights(editor).values():
        assert weight.value.const_value is not None
        array = weight.value.const_value.numpy()
        scales = 1 if weight.scale_axis is None else array.shape[weight.scale_axis]
        if array.size >= max(scales, 1) * _MIN_PER_SCALE and np.isfinite(array).all():
            yield weight, array


def _weight_of(node: ir.Node, editor: Editor) -> Weight | None:
    if node.domain:
        return None
    constants = {
        index: (value, value.const_value.shape.numpy())
        for index, value in enumerate(node.inputs[:2])
        if value is not None and value.const_value is not None and editor.is_float32(value)
    }
    if is_product(node) and 1 in constants:
        value, shape = constants[1]
        return Weight(node, 1, value, channel_axis(node, 1, len(shape)))
    if 0 not in constants:
        return None
    value, shape = constants[0]
    if len(shape) != 2 or not is_large(shape):
        return None
    if is_matrix_product(node):
        return Weight(node, 0, value, channel_axis(node, 0, 2))
    if reads_table(node) and node.attributes.get_int("axis", 0) in (0, -2):
        return Weight(node, 0, value, 0 if shape[1] >= _MIN_SCALED_ROW else 1)
    return None


def _agree_on_axis(readers: list[tuple[Weight, bool]]) -> None:
    """A table can have its scales along either axis, so the products decide. If they differ, there is one scale."""
    products = [(weight, is_transposed) for weight, is_transposed in readers if not weight.is_table]
    axes = {_turned(weight.scale_axis, is_transposed) for weight, is_transposed in products or readers}
    axis = axes.pop() if len(axes) == 1 else None
    for weight, is_transposed in readers:
        weight.scale_axis = _turned(axis, is_transposed)
        weight.is_tied = 0 < len(products) < len(readers)


def _turned(axis: int | None, is_transposed: bool) -> int | None:
    return 1 - axis if is_transposed and axis is not None else axis


def finite_array(value: ir.Value) -> Array:
    assert value.const_value is not None
    array = value.const_value.numpy()
    if not np.isfinite(array).all():
        raise FoxfireError(Status.INVALID_VALUE, f"{value.name!r} holds NaN or infinity; exclude the node")
    return array
