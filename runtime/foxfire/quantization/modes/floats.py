"""Retypes float32 nodes to float16 or bfloat16, with casts where the precision changes."""

from collections.abc import Collection

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.graph.function import reads
from foxfire.graph.loader import Source, load
from foxfire.graph.schemas import find_schema
from foxfire.operators.glow.tables import KINDS
from foxfire.operators.record import operator_of
from foxfire.operators.traits import Trait
from foxfire.quantization.edits.editor import Editor, check_choices
from foxfire.quantization.edits.roles import is_product, keeps_float32, reads_table
from foxfire.quantization.modes.tables import fuse_tables

# The type, and the first opset in which the common operators take it.
_PRECISIONS = {"float16": (ir.DataType.FLOAT16, 13), "bfloat16": (ir.DataType.BFLOAT16, 22)}


def convert(
    model: Source,
    precision: str = "float16",
    *,
    convert_io: bool = False,
    clip: bool = False,
    tables: str | None = None,
    fp16_accumulation: bool = False,
    exclude: Collection[str] = (),
) -> onnx.ModelProto:
    """The model in 16-bit floats. `exclude` names nodes and operators to leave alone.

    With `convert_io` its inputs and outputs change type too. With `clip`, what overflows becomes the largest finite
    number. Given a kind of `tables`, the tables of lookups are stored fused.
    """
    check_choices(precision=(precision, _PRECISIONS), tables=(tables, (None, *KINDS)))
    dtype, opset = _PRECISIONS[precision]
    editor = Editor(load(model), opset, exclude)
    if tables or fp16_accumulation:
        fuse_tables(editor, tables or "ui8fusedfp16", fp16_accumulation)
    _Converter(editor, dtype, clip).run(convert_io)
    return editor.finish()


class _Converter:
    def __init__(self, editor: Editor, dtype: ir.DataType, clip: bool) -> None:
        self.editor, self.dtype, self.clip = editor, dtype, clip
        self.largest = float(ml_dtypes.finfo(dtype.numpy()).max)
        self.narrowed: set[ir.Value] = set()
        self.twins: dict[ir.Value, ir.Value] = {}  # Each value in the precision that it does not have itself.

    def run(self, convert_io: bool) -> None:
        editor, graph = self.editor, self.editor.graph
        allowed, nodes = set(editor.nodes()) - self._size_arithmetic(), list(graph)
        if convert_io:
            for value in graph.inputs:
                if editor.is_float32(value) and value.name not in editor.function.defaults and not _is_captured(value):
                    self.narrowed.add(value)
                    value.type = ir.TensorType(self.dtype)
        for node in nodes:
            inputs, outputs = self._retyped(node) if node in allowed else ([], [])
            for index, source in enumerate(node.inputs):
                if source is not None and (index in inputs) != (source in self.narrowed):
                    node.replace_input_with(index, self._twin(source, node))
            for value in outputs:
                value.type = ir.TensorType(self.dtype)
                self.narrowed.add(self._clipped(value))
        for value in dict.fromkeys(graph.outputs):
            if value.producer() is not None and editor.is_float32(value) and convert_io != (value in self.narrowed):
                self._retype_output(value, self.dtype if convert_io else ir.DataType.FLOAT)

    def _size_arithmetic(self) -> set[ir.Node]:
        """The nodes that compute from dimensions alone. Sixteen bits cannot count far."""
        nodes: set[ir.Node] = set()
        for node in self.editor.graph:
            sources = [value for value in reads(node) if value.const_value is None]
            has_weights = (reads_table(node) or is_product(node)) and node.inputs[0] not in sources
            if operator_of(node).has(Trait.MEASUREMENT) or (
                sources and not has_weights and all(v.producer() in nodes for v in sources)
            ):
                nodes.add(node)
        return nodes

    def _retyped(self, node: ir.Node) -> tuple[list[int], list[ir.Value]]:
        """The positions of the inputs, and the outputs, that change type with the node."""
        is_float32 = self.editor.is_float32
        inputs = [index for index, value in enumerate(node.inputs) if is_float32(value)]
        if keeps_float32(node) or not inputs or any(map(_is_captured, node.outputs)):
            return [], []
        if operator_of(node).has(Trait.ONE_FLOAT_TYPE):
            return inputs, list(node.outputs)
        schema = None if node.domain else find_schema("", node.op_type, self.editor.function.opset(node))
        if schema is None:
            return [], []
        formals = {index: schema.inputs[min(index, len(schema.inputs) - 1)] for index in inputs}
        spelled = f"tensor({self.dtype.name.lower()})"
        variables = {formal.variable for formal in formals.values() if formal.variable and spelled in formal.types}
        results = (schema.outputs[min(index, len(schema.outputs) - 1)] for index in range(len(node.outputs)))
        outputs = [value for value, formal in zip(node.outputs, results, strict=True) if formal.variable in variables]
        # Without such an output the node only compares or measures, and it would gain nothing.
        return [index for index, formal in formals.items() if outputs and formal.variable in variables], outputs

    def _twin(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        if value not in self.twins:
            to = ir.DataType.FLOAT if value in self.narrowed else self.dtype
            name = f"{value.name}/{to.numpy().name}"
            if value.const_value is not None:
                self.twins[value] = self.editor.constant(name, self._rounded(value.const_value.numpy()))
            else:
                twin = self.editor.add(reader, name, "Cast", value, to=to)
                self.twins[value] = twin if value in self.narrowed else self._clipped(twin)
        return self.twins[value]

    def _rounded(self, array: Array) -> Array:
        """What is finite stays so, as masks need, and a lone number that is not zero stays so, as an epsilon needs."""
        least = float(ml_dtypes.finfo(self.dtype.numpy()).smallest_subnormal) if array.size == 1 else 0
        kept = np.sign(array) * np.clip(np.abs(array), least, self.largest)
        return np.where(np.isfinite(array), kept, array).astype(self.dtype.numpy())

    def _clipped(self, value: ir.Value) -> ir.Value:
        if not self.clip:
            return value
        bounds = (np.array(bound, self.dtype.numpy()) for bound in (-self.largest, self.largest))
        return self.editor.append(value, "Clip", *(self.editor.constant("largest", bound) for bound in bounds))

    def _retype_output(self, value: ir.Value, to: ir.DataType) -> None:
        uses = value.uses()
        self.editor.append(value, "Cast", to=to).type = ir.TensorType(to)
        for reader, index in uses:  # Only the caller wants the other type.
            reader.replace_input_with(index, value)


def _is_captured(value: ir.Value) -> bool:
    """Subgraphs stay as they are, and so must what they read."""
    return any(use.node.graph is not value.graph for use in value.uses())
