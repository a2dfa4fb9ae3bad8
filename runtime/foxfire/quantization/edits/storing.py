"""Replaces constants by their codes, and by the nodes that decode them."""

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.quantization.edits.codings import Coding
from foxfire.quantization.edits.editor import Editor
from foxfire.quantization.edits.weights import ByContents, Weight, finite_array

DEQUANTIZED = "/dequantized"


class CodeStore:
    """Nodes share what they code alike, so they must come in the graph's order."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._constants = ByContents[ir.Value]()
        self._decoded: dict[object, ir.Value] = {}

    def shared(self, reader: ir.Node, name: str, array: Array) -> ir.Value:
        """A constant that is stored once, even if it is needed transposed too. Runtimes transpose it as they load."""
        found = self._constants.find(array)
        if found is None:
            return self._constants.add(array, self._editor.constant(name, array))
        value, is_transposed = found
        return self._editor.add(reader, name, "Transpose", value, perm=[1, 0]) if is_transposed else value

    def decode_when_read(self, weight: Weight, coding: Coding) -> None:
        if weight.is_table:
            self._look_up(weight, coding)
        else:
            self.dequantize(weight.node, weight.index, coding)

    def dequantize(self, node: ir.Node, index: int, coding: Coding) -> None:
        """Replace a constant input by its codes and a DequantizeLinear."""
        value = node.inputs[index]
        assert value is not None
        key = value, coding.axis, coding.scale.tobytes(), coding.zero_point.tobytes()
        if key not in self._decoded:
            codes = self.shared(node, f"{value.name}/quantized", coding.encode(finite_array(value)))
            parameters = self._editor.parameters(str(value.name), coding)
            self._decoded[key] = self._editor.add(
                node, f"{value.name}{DEQUANTIZED}", "DequantizeLinear", codes, *parameters, axis=coding.axis
            )
        node.replace_input_with(index, self._decoded[key])

    def _look_up(self, table: Weight, coding: Coding) -> None:
        """Gather from a table's codes, so that only the rows that are read are decoded."""
        editor, node, name = self._editor, table.node, str(table.value.name)
        node.replace_input_with(0, self.shared(node, f"{name}/quantized", coding.encode(finite_array(table.value))))
        if coding.axis != 0:
            editor.append(
                node.outputs[0], "DequantizeLinear", *editor.parameters(name, coding), axis=coding.axis and -1
            )
            return

        def of_rows_read(role: str, by_row: Array) -> ir.Value:
            if (by_row == by_row[0]).all():
                return editor.constant(f"{name}/{role}", by_row[0].astype(np.float32))
            column = self.shared(node, f"{name}/{role}", by_row[:, None].astype(np.float32))
            return editor.add(node, f"{name}/{role}/rows", "Gather", column, node.inputs[1])

        result = editor.append(node.outputs[0], "Cast", to=ir.DataType.FLOAT)
        if coding.zero_point.any():
            result = editor.append(result, "Sub", of_rows_read("zero_point", coding.zero_point))
        editor.append(result, "Mul", of_rows_read("scale", coding.scale))
