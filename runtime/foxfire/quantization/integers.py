"""Puts QuantizeLinear and DequantizeLinear around a model's products, and around what lies between them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from foxfire.dtypes import Array
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import place
from foxfire.graph.loader import Source, load
from foxfire.graph.tensors import is_large
from foxfire.kernels.glow.tables import KINDS
from foxfire.passes.driver import has_one_reader
from foxfire.quantization.editing import Editor, check_choices
from foxfire.quantization.profiling import Profile, histograms_for
from foxfire.quantization.ranges import KL_LEVELS, SCHEMAS, Coding, Histogram, choose, least_divergent_range
from foxfire.quantization.tables import fuse_tables

DEQUANTIZED = "/dequantized"

_PRODUCTS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
# These are quantized where all their float inputs already are.
_FOLLOWERS = {"Add", "Sub", "Mul", "Max", "Min", "Concat", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "LRN"} | {
    *("AveragePool", "GlobalAveragePool")
}
# The same, but they only move values, and so keep their input's coding.
_MOVERS = {"MaxPool", "GlobalMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
_WEIGHT_BINS = 2048
_COLOURS = 4


@dataclass(frozen=True)
class _Settings:
    dtype: np.dtype
    schema: str
    granularity: str
    bias: str
    kl: bool
    kl_weights: bool


def quantize(
    model: Source,
    profile: Profile,
    *,
    precision: str = "int8",
    schema: str = "asymmetric",
    calibration: str = "min-max",
    calibrate_weights: bool = False,
    granularity: str = "channel",
    bias: str = "int32",
    tables: str = "ui8fused",
    fp16_accumulation: bool = False,
    exclude: Collection[str] = (),
) -> onnx.ModelProto:
    """The model in QDQ form, with the same inputs and outputs. `exclude` names nodes and operators to leave alone."""
    check_choices(
        precision=(precision, ("int8", "int16")),
        schema=(schema, SCHEMAS),
        calibration=(calibration, ("min-max", "kl")),
        granularity=(granularity, ("channel", "row", "tensor")),
        bias=(bias, ("int32", "int16", "int8", "float")),
        tables=(tables, KINDS),
    )
    if calibration == "kl" and precision != "int8":
        raise FoxfireError(Status.INVALID_PROPERTY, "KL calibration fits 255 levels, so it is for int8 only")
    if calibrate_weights and (calibration, granularity) != ("kl", "tensor"):
        raise FoxfireError(Status.INVALID_PROPERTY, "calibrating weights needs calibration kl and granularity tensor")
    original = load(model)
    histograms = histograms_for(profile, original)
    editor = Editor(original, 21 if "int16" in (precision, bias) else 13, exclude)
    settings = _Settings(np.dtype(precision), schema, granularity, bias, calibration == "kl", calibrate_weights)
    _Quantizer(editor, histograms, settings).run()
    fuse_tables(editor, tables, fp16_accumulation)
    return editor.finish()


class _Quantizer:
    def __init__(self, editor: Editor, histograms: Mapping[str, Histogram | None], settings: _Settings) -> None:
        self.editor, self.histograms, self.settings = editor, histograms, settings
        self.nodes = dict.fromkeys(node for node in editor.nodes() if not node.domain)
        self.codings: dict[ir.Value, Coding] = {}  # Of the results of DequantizeLinear that stand for activations.
        self.stand_ins: dict[object, ir.Value] = {}
        self.absorbed: set[ir.Node] = set()

    def run(self) -> None:
        for node in self.nodes:
            if node in self.absorbed or not node.outputs or not self.editor.is_float32(node.outputs[0]):
                continue
            try:
                self._visit(node)
            except FoxfireError as error:
                raise error.within(place(node)) from None

    def _visit(self, node: ir.Node) -> None:
        if node.op_type == "Gather":
            return self._lookup(node)
        if node.op_type in _PRODUCTS:
            if not any(map(self._is_foreign, node.inputs[:2])):
                self._product(node)
                self._result(node)
        elif node.op_type in _FOLLOWERS | _MOVERS:
            floats = {index: value for index, value in enumerate(node.inputs) if self.editor.is_float32(value)}
            coded = {index: self.stand_ins.get(value, value) for index, value in floats.items()}
            if all(value in self.codings for value in coded.values()):
                for index, value in coded.items():
                    node.replace_input_with(index, value)
                self._result(node, self.codings[coded[0]] if node.op_type in _MOVERS else None)  # type: ignore[index]

    def _is_foreign(self, value: ir.Value | None) -> bool:
        """Whether the model came with this value quantized."""
        source = value.producer() if value else None
        return source is not None and source.op_type == "DequantizeLinear" and value not in self.codings

    def _result(self, node: ir.Node, coding: Coding | None = None) -> None:
        """Quantize a node's result, after the bias and the clamp that a backend would apply in the same step."""
        value = node.outputs[0]
        while coding is None and has_one_reader(value):
            reader = value.consumers()[0]
            is_bias = (node.op_type, reader.op_type) == ("MatMul", "Add") and any(
                v and v.const_value is not None for v in reader.inputs
            )
            if reader not in self.nodes or not (
                is_bias or (reader.op_type in ("Relu", "Clip") and reader.inputs[0] is value)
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
        coding = coding or self._calibrated(self._histogram(value), self.settings.kl)
        parameters = self._parameters(str(value.name), coding)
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
        return choose(low, high, self.settings.dtype, schema)

    def _parameters(self, name: str, coding: Coding) -> tuple[ir.Value, ir.Value]:
        return self.editor.constant(f"{name}/scale", coding.scale), self.editor.constant(
            f"{name}/zero_point", coding.zero_point
        )

    def _product(self, node: ir.Node) -> None:
        left, right, bias = (*node.inputs, None)[:3]
        assert left is not None and right is not None
        first = self._operand(node, 0)
        if right.const_value is None:
            self._operand(node, 1)
            return
        weights = _finite(right)
        coding = self._weight_coding(weights, self._channel_axis(node, weights))
        if self._could_saturate(node, weights):
            coding = coding._replace(scale=coding.scale * 2, zero_point=coding.zero_point // 2)
        scaled = any(node.attributes.get_float(name, 1) != 1 for name in ("alpha", "beta"))
        if bias is not None and bias.const_value is not None and self.settings.bias != "float" and not scaled:
            coding = self._bias(node, bias, first, coding)
        self._store(node, 1, coding)

    def _could_saturate(self, node: ir.Node, weights: Array) -> bool:
        """Without VNNI, other runtimes add pairs of products in 16 bits, which an image's like colours overflow."""
        is_default = (self.settings.dtype, self.settings.granularity) == (np.int8, "channel")
        is_ungrouped = node.op_type == "Conv" and node.attributes.get_int("group", 1) == 1
        return is_default and is_ungrouped and weights.shape[1] <= _COLOURS

    def _operand(self, node: ir.Node, index: int) -> Coding:
        value = node.inputs[index]
        assert value is not None
        if value.const_value is not None:
            coding = self._weight_coding(_finite(value), None)
            self._store(node, index, coding)
            return coding
        stand_in = self._activation(value, node)
        node.replace_input_with(index, stand_in)
        return self.codings[stand_in]

    def _channel_axis(self, node: ir.Node, weights: Array) -> int | None:
        """The axis of the weights that has a coding for each of the result's channels."""
        granularity = self.settings.granularity
        if node.op_type in ("Gemm", "MatMul"):
            return None if granularity == "tensor" or weights.ndim != 2 else 1 - node.attributes.get_int("transB", 0)
        if node.op_type == "ConvTranspose":
            return 1 if granularity == "channel" and node.attributes.get_int("group", 1) == 1 else None
        return 0 if granularity == "channel" else None

    def _weight_coding(self, weights: Array, axis: int | None) -> Coding:
        settings = self.settings
        if axis is None and settings.kl_weights and weights.size:
            return self._calibrated(Histogram.of(weights, _WEIGHT_BINS), kl=True)
        by_channel = axis is not None and settings.granularity == "channel"
        schema = "symmetric" if by_channel and settings.schema == "asymmetric" else settings.schema
        return choose(*_extremes(weights, axis), settings.dtype, schema, axis)

    def _bias(self, node: ir.Node, bias: ir.Value, first: Coding, weights: Coding) -> Coding:
        """Code a bias in the steps of the sum that it joins, and give the coding that the weights then need."""
        values, axis = _finite(bias), None if weights.axis is None else 0
        if values.ndim != 1 or (axis is not None and values.shape != weights.scale.shape):
            return weights
        is_wide, schema = self.settings.bias == "int32", self.settings.schema
        low, high = _extremes(values, axis)
        own = choose(
            low, high, np.dtype(self.settings.bias), "symmetric" if is_wide and "power2" not in schema else schema
        )
        least = np.where(low == high, 0, own.scale)  # Zeros fit any scale.
        if is_wide:  # Integer kernels add it without rescaling, so the weights' steps must be large enough for it.
            weights = weights._replace(scale=np.asarray(np.maximum(weights.scale, least / first.scale), np.float32))
        step = first.scale * weights.scale
        self._store(
            node, 2, Coding(np.asarray(step if is_wide else np.maximum(step, least), np.float32), own.zero_point, axis)
        )
        return weights

    def _store(self, node: ir.Node, index: int, coding: Coding) -> None:
        """Replace a constant input by its codes and a DequantizeLinear. Nodes that code it alike share them."""
        value = node.inputs[index]
        assert value is not None
        key = value, coding.axis, coding.scale.tobytes(), coding.zero_point.tobytes()
        if key not in self.stand_ins:
            codes = self.editor.constant(f"{value.name}/quantized", coding.encode(_finite(value)))
            parameters = self._parameters(str(value.name), coding)
            self.stand_ins[key] = self.editor.add(
                node, f"{value.name}{DEQUANTIZED}", "DequantizeLinear", codes, *parameters, axis=coding.axis
            )
        node.replace_input_with(index, self.stand_ins[key])

    def _lookup(self, node: ir.Node) -> None:
        """Gather from a table's codes, so that only the rows that are read are decoded."""
        table, indices = node.inputs
        if table is None or table.const_value is None or node.attributes.get_int("axis"):
            return
        shape, editor = table.const_value.shape.numpy(), self.editor
        if len(shape) != 2 or not is_large(shape):
            return
        rows, axis = _finite(table), {"channel": 1, "row": 0, "tensor": None}[self.settings.granularity]
        coding = self._weight_coding(rows, axis)
        if (table, "codes") not in self.stand_ins:
            self.stand_ins[table, "codes"] = editor.constant(f"{table.name}/quantized", coding.encode(rows))
        node.replace_input_with(0, self.stand_ins[table, "codes"])
        if axis != 0:
            editor.append(
                node.outputs[0], "DequantizeLinear", *self._parameters(str(table.name), coding), axis=axis and -1
            )
            return
        result = editor.append(
            node.outputs[0], "DequantizeLinear", editor.constant(f"{table.name}/one", np.array(1, np.float32))
        )
        for op_type, name, each in (("Sub", "zero_point", coding.zero_point), ("Mul", "scale", coding.scale)):
            column = editor.constant(f"{table.name}/{name}", each[:, None].astype(np.float32))
            result = editor.append(
                result, op_type, editor.add(node, f"{result.name}/{name}", "Gather", column, indices)
            )


def _finite(value: ir.Value) -> Array:
    assert value.const_value is not None
    array = value.const_value.numpy()
    if not np.isfinite(array).all():
        raise FoxfireError(Status.INVALID_VALUE, f"{value.name!r} holds NaN or infinity; exclude the node")
    return array


def _extremes(x: Array, axis: int | None) -> tuple[Array, Array]:
    others = tuple(each for each in range(x.ndim) if each != axis)
    return x.min(others, initial=0), x.max(others, initial=0)
