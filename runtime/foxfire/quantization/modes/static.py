"""Puts QuantizeLinear and DequantizeLinear around a model's products, and around what lies between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import place
from foxfire.operators.record import keeps_coding, operator_of
from foxfire.operators.traits import Trait
from foxfire.passes.driver import has_one_reader
from foxfire.quantization.edits.codings import SCHEMAS, Coding, coding_for, extremes
from foxfire.quantization.edits.editor import Editor, check_choices
from foxfire.quantization.edits.roles import is_matrix_product, is_product
from foxfire.quantization.edits.storing import DEQUANTIZED, CodeStore
from foxfire.quantization.edits.weights import Weight, find_weights, finite_array
from foxfire.quantization.sampling.histograms import KL_LEVELS, Histogram, least_divergent_range

_WEIGHT_BINS = 2048
_COLOURS = 4


@dataclass(frozen=True)
class StaticSettings:
    precision: str = "int8"
    schema: str = "asymmetric"
    calibration: str = "min-max"
    calibrate_weights: bool = False
    granularity: str = "channel"
    bias: str = "int32"

    def __post_init__(self) -> None:
        check_choices(
            precision=(self.precision, ("int8", "int16")),
            schema=(self.schema, SCHEMAS),
            calibration=(self.calibration, ("min-max", "kl")),
            granularity=(self.granularity, ("channel", "row", "tensor")),
            bias=(self.bias, ("int32", "int16", "int8", "float")),
        )
        if self.calibration == "kl" and self.precision != "int8":
            raise FoxfireError(Status.INVALID_PROPERTY, "KL calibration fits 255 levels, so it is for int8 only")
        if self.calibrate_weights and (self.calibration, self.granularity) != ("kl", "tensor"):
            message = "calibrating weights needs calibration kl and granularity tensor"
            raise FoxfireError(Status.INVALID_PROPERTY, message)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.precision)

    @property
    def opset(self) -> int:
        return 21 if "int16" in (self.precision, self.bias) else 13


class StaticQuantizer:
    def __init__(self, editor: Editor, histograms: Mapping[str, Histogram | None], settings: StaticSettings) -> None:
        self.editor, self.histograms, self.settings = editor, histograms, settings
        self.nodes = dict.fromkeys(node for node in editor.nodes() if not node.domain)
        self.codings: dict[ir.Value, Coding] = {}  # Of the results of DequantizeLinear that stand for activations.
        self.stand_ins: dict[ir.Value, ir.Value] = {}
        self.already_quantized = {node.outputs[0] for node in editor.graph if node.op_type == "DequantizeLinear"}
        self.weights, self.store = find_weights(editor), CodeStore(editor)
        self.rounding_errors: list[float] = []
        self.absorbed: set[ir.Node] = set()

    def run(self) -> None:
        for node in self.nodes:
            if node in self.absorbed or not node.outputs or not self.editor.is_float32(node.outputs[0]):
                continue
            try:
                self._visit(node)
            except FoxfireError as error:
                raise error.within(place(node)) from None

    def expected_error(self) -> float:
        """What rounding the activations would cost, by the profile alone, if each layer passed its error on."""
        return math.hypot(*self.rounding_errors)

    def _visit(self, node: ir.Node) -> None:
        if (weight := self.weights.get(node)) and weight.is_table:
            return self._lookup(weight)
        if is_product(node):
            if self.already_quantized.isdisjoint(node.inputs[:2]):
                self._product(node)
                self._result(node)
        elif operator_of(node).has(Trait.QUANTIZABLE):
            floats = {index: v for index, v in enumerate(node.inputs) if v is not None and self.editor.is_float32(v)}
            coded = {index: self.stand_ins.get(value, value) for index, value in floats.items()}
            if all(value in self.codings for value in coded.values()):
                for index, value in coded.items():
                    node.replace_input_with(index, value)
                self._result(node, self.codings[coded[0]] if keeps_coding(node) else None)

    def _result(self, node: ir.Node, coding: Coding | None = None) -> None:
        """Quantize a node's result, after the bias and the clamp that a backend would apply in the same step."""
        value = node.outputs[0]
        while coding is None and has_one_reader(value):
            reader = value.consumers()[0]
            is_bias = (node.op_type, reader.op_type) == ("MatMul", "Add") and any(
                v and v.const_value is not None for v in reader.inputs
            )
            if reader not in self.nodes or not (
                is_bias or (operator_of(reader).has(Trait.CLAMP) and reader.inputs[0] is value)
            ):
                break
            self.absorbed.add(reader)
            node, value = reader, reader.outputs[0]
        uses = value.uses()
        # Rounding an output would lose accuracy and save nothing.
        if not value.is_graph_output() and all(use.node.graph is node.graph for use in uses) and uses:
            stand_in = self._activation(value, node, coding, after=True)
            for reader, index in uses:
                reader.replace_input_with(index, stand_in)

    def _activation(
        self, value: ir.Value, beside: ir.Node, coding: Coding | None = None, after: bool = False
    ) -> ir.Value:
        """`value` through QuantizeLinear and DequantizeLinear."""
        if value in self.codings or value in self.stand_ins:
            return self.stand_ins.get(value, value)
        if coding is None:
            histogram = self._histogram(value)
            coding = self._calibrated(histogram, self.settings.calibration == "kl")
            self.rounding_errors.append(histogram.rounding_error(float(coding.scale)))
        parameters = self.editor.parameters(str(value.name), coding)
        codes = self.editor.add(beside, f"{value.name}/quantized", "QuantizeLinear", value, *parameters, after=after)
        result = self.editor.add(
            codes.producer() or beside, f"{value.name}{DEQUANTIZED}", "DequantizeLinear", codes, *parameters, after=True
        )
        self.editor.shapes.infos[result] = self.editor.shapes[value]
        self.codings[result], self.stand_ins[value] = coding, result
        return result

    def _histogram(self, value: ir.Value) -> Histogram:
        if value.name not in self.histograms:
            message = f"the profile has no range for {value.name!r}; profile samples in which it is not empty"
            raise FoxfireError(Status.INVALID_VALUE, f"{message}, or exclude the node")
        histogram = self.histograms[str(value.name)]
        if histogram is None:
            message = f"{value.name!r} was NaN or infinite in the profile; mend the samples, or exclude the node"
            raise FoxfireError(Status.INVALID_VALUE, message)
        return histogram

    def _calibrated(self, histogram: Histogram, kl: bool) -> Coding:
        low, high, schema = histogram.low, histogram.high, self.settings.schema
        if kl and len(histogram.counts) < KL_LEVELS:
            message = f"KL calibration needs a profile of at least {KL_LEVELS} bins, got {len(histogram.counts)}"
            raise FoxfireError(Status.INVALID_PROPERTY, message)
        if kl and histogram.counts.sum() >= KL_LEVELS:  # Fewer values, such as one a run, make no distribution.
            low, high = least_divergent_range(histogram, schema != "asymmetric")
        return coding_for(low, high, self.settings.dtype, schema)

    def _product(self, node: ir.Node) -> None:
        left, right, bias = (*node.inputs, None)[:3]
        assert left is not None and right is not None
        first = self._operand(node, 0)
        if right.const_value is None:
            self._operand(node, 1)
            return
        weights = finite_array(right)
        coding = self._weight_coding(weights, self._scale_axis(self.weights.get(node)))
        if self._could_saturate(node, weights):
            coding = coding._replace(scale=coding.scale * 2, zero_point=coding.zero_point // 2)
        scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
        if bias is not None and bias.const_value is not None and self.settings.bias != "float" and not scaled:
            coding = self._bias(node, bias, first, coding)
        self.store.dequantize(node, 1, coding)

    def _could_saturate(self, node: ir.Node, weights: Array) -> bool:
        """Without VNNI, other runtimes add pairs of products in 16 bits, which an image's like colours overflow."""
        is_default = (self.settings.dtype, self.settings.granularity) == (np.int8, "channel")
        is_ungrouped = node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1
        return is_default and is_ungrouped and weights.shape[1] <= _COLOURS

    def _operand(self, node: ir.Node, index: int) -> Coding:
        value = node.inputs[index]
        assert value is not None
        if value.const_value is not None:
            coding = self._weight_coding(finite_array(value), None)
            self.store.dequantize(node, index, coding)
            return coding
        stand_in = self._activation(value, node)
        node.replace_input_with(index, stand_in)
        return self.codings[stand_in]

    def _scale_axis(self, weight: Weight | None) -> int | None:
        granularity = self.settings.granularity
        if weight is None or granularity == "tensor":
            return None
        if weight.is_table and not weight.is_tied:
            return 0 if granularity == "row" else 1
        has_rows = weight.is_table or is_matrix_product(weight.node)
        return weight.scale_axis if granularity == "channel" or has_rows else None

    def _weight_coding(self, weights: Array, axis: int | None) -> Coding:
        settings = self.settings
        if axis is None and settings.calibrate_weights and weights.size:
            return self._calibrated(Histogram.of(weights, _WEIGHT_BINS), kl=True)
        by_channel = axis is not None and settings.granularity == "channel"
        schema = "symmetric" if by_channel and settings.schema == "asymmetric" else settings.schema
        return coding_for(*extremes(weights, axis), settings.dtype, schema, axis)

    def _bias(self, node: ir.Node, bias: ir.Value, first: Coding, weights: Coding) -> Coding:
        """Code a bias in the steps of the sum that it joins, and give the coding that the weights then need."""
        values, axis = finite_array(bias), None if weights.axis is None else 0
        if values.ndim != 1 or (axis is not None and values.shape != weights.scale.shape):
            return weights
        is_wide, schema = self.settings.bias == "int32", self.settings.schema
        low, high = extremes(values, axis)
        own = coding_for(
            low, high, np.dtype(self.settings.bias), "symmetric" if is_wide and "power2" not in schema else schema
        )
        least = np.where(low == high, 0, own.scale)  # Zeros fit any scale.
        if is_wide:  # Integer kernels add it without rescaling, so the weights' steps must be large enough for it.
            weights = weights._replace(scale=np.asarray(np.maximum(weights.scale, least / first.scale), np.float32))
        step = first.scale * weights.scale
        self.store.dequantize(
            node, 2, Coding(np.asarray(step if is_wide else np.maximum(step, least), np.float32), own.zero_point, axis)
        )
        return weights

    def _lookup(self, table: Weight) -> None:
        self.store.decode_when_read(table, self._weight_coding(finite_array(table.value), self._scale_axis(table)))
