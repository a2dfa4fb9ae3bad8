"""Turns files in Glow's plain dialect into models of ONNX and the domain `ai.foxfire`.

Glow writes its own operators into the default domain, and keeps each quantized tensor's scale and offset in a
doc string. Here they become attributes of the nodes that read the tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from foxfire.errors import FoxfireError, Status

_DOMAIN = "ai.foxfire"
_OWN_SCALES = "-"  # In place of a prefix: other inputs hold the scales of this one.
_FUSED_SUM, _FUSED_WEIGHTED = "FusedRowwiseQuantizedSparseLengthsSum", "FusedRowwiseQuantizedSparseLengthsWeightedSum"


@dataclass(frozen=True)
class _Meaning:
    """What a plain name becomes. `scaled` has, for each input, the prefix of the attributes that take its scale."""

    op_type: str = ""
    domain: str = _DOMAIN
    scaled: Sequence[str] = ()
    kind: str = ""  # The default, for an operator on fused tables.
    inputs: int | None = None  # Any more are derived from the attributes.


_MEANINGS = dict.fromkeys(
    (
        *("BatchBoxCox", "BatchMatMul", "BatchOneHot", "BatchedAdd", "BatchedPairwiseDotProduct", "CmpLTE"),
        *("CrossEntropyLoss", "DotProduct", "EmbeddingBag", "ExpandDims", "Flip", "FullyConnected", "GatherRanges"),
        *("InsertTensor", "IntLookupTable", "LengthsRangeFill", "LengthsSum", "LengthsToRanges", "Modulo", "Quantize"),
        *("ReplaceNaN", "RowwiseQuantizedSparseLengthsWeightedSum", "ScatterData", "Select", "SparseToDense"),
        "SparseToDenseMask",
    ),
    _Meaning(),
) | {
    "AdaptiveAvgPool": _Meaning(scaled=["input"]),
    "AudioSpectrogram": _Meaning(inputs=1),
    "BatchGather": _Meaning("Gather", domain=""),
    "ChannelwiseQuantizedConvolution": _Meaning(scaled=["input", _OWN_SCALES, _OWN_SCALES]),
    "ConvertTo": _Meaning("Cast", domain=""),
    "Dequantize": _Meaning(scaled=["input"]),
    "EmbeddingBagByteRowwiseOffsets": _Meaning(kind="ui8fused"),
    "FCTransposed": _Meaning("FullyConnected"),
    "MFCC": _Meaning(inputs=1),
    "RescaleQuantized": _Meaning(scaled=["input"]),
    "RowwiseQuantizedFullyConnected": _Meaning(scaled=["input", _OWN_SCALES, "", "", "bias"]),
    "ScatterAssign": _Meaning("ScatterData"),
    "SparseLengthsSum": _Meaning(scaled=["input"]),
    "SparseLengthsSum8BitsRowwise": _Meaning("RowwiseQuantizedSparseLengthsWeightedSum"),
    "SparseLengthsSumFused4BitRowwise": _Meaning(_FUSED_SUM, kind="ui4fusedfp16"),
    "SparseLengthsSumFused8BitRowwise": _Meaning(_FUSED_SUM, kind="ui8fused"),
    "SparseLengthsWeightedSum": _Meaning(scaled=["input", "weights"]),
    "SparseLengthsWeightedSum8BitsRowwise": _Meaning("RowwiseQuantizedSparseLengthsWeightedSum"),
    "SparseLengthsWeightedSumFused4BitRowwise": _Meaning(_FUSED_WEIGHTED, kind="ui4fusedfp16"),
    "SparseLengthsWeightedSumFused8BitRowwise": _Meaning(_FUSED_WEIGHTED, kind="ui8fused"),
    "Splat": _Meaning("Constant", domain=""),
    _FUSED_SUM: _Meaning(kind="ui8fused"),
    _FUSED_WEIGHTED: _Meaning(kind="ui8fused"),
}
_HINTS = ("length1", "average_lookup_length", "LengthsMode", "AvgLength", "shape", "broadcast")
_SPELLINGS = {"HasEndOffset": "has_end_offset", "UseFP16Accumulation": "use_fp16_accumulation"}
_INSTRUMENTS = {"QuantizationProfile": "`foxfire quantize` profiles a model", "TraceEvent": "a run can be traced"}
# Operators that only move or compare codes. That is right when all their quantized inputs have one scale.
_MOVERS = (
    *("Concat", "ExpandDims", "Flatten", "Flip", "Gather", "Identity", "InsertTensor", "Reshape", "Select", "Slice"),
    *("Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_COMPARERS = ("BatchOneHot", "CmpLTE", "Equal", "Less")


@dataclass(frozen=True)
class _Coding:
    """A quantized tensor's parameters. The scale is None where the file does not store it."""

    scale: float | None
    offset: int = 0


def _is_plain(node: NodeProto) -> bool:
    return not node.domain and (node.op_type in _MEANINGS or node.op_type in _INSTRUMENTS)


def _is_custom(node: NodeProto) -> bool:
    return not node.domain and isinstance(node.op_type, str) and node.op_type.startswith("Glow_")


def is_glow(model: onnx.ModelProto) -> bool:
    functions = {function.name for function in model.functions if not function.domain}
    nodes = (node for node in model.graph.node if node.op_type not in functions)
    return model.producer_name == "ONNXModelWriter" or any(_is_plain(node) or _is_custom(node) for node in nodes)


def normalize(model: onnx.ModelProto) -> None:
    """Rewrite, in place, a model for which `is_glow` holds."""
    graph = model.graph
    _bind_placeholder(graph)
    rewriter = _Rewriter(graph)
    for node in list(graph.node):
        place = f"node {node.name or next(iter(node.output), '')!r} ({node.op_type})"
        try:
            rewriter.rewrite(node)
        except FoxfireError as error:
            raise error.within(place) from None
    # Glow never reads an output's declared type, and files declare a comparison as float.
    compared = {name for node in graph.node if node.op_type == "CmpLTE" for name in node.output}
    for output in graph.output:
        if output.name in compared:
            output.type.tensor_type.elem_type = onnx.TensorProto.BOOL
    if all(each.domain != _DOMAIN for each in model.opset_import):
        model.opset_import.add(domain=_DOMAIN, version=1)


def _bind_placeholder(graph: onnx.GraphProto) -> None:
    """Glow's caller names the inputs, so a file may misname one. It is clear which when just one is left over."""
    read = {name for node in graph.node for name in node.input if name}
    constants = {each.name for each in graph.initializer} | {each.values.name for each in graph.sparse_initializer}
    inputs = {each.name for each in graph.input} - constants
    undefined = read - inputs - constants - {name for node in graph.node for name in node.output}
    unread = inputs - read - {each.name for each in graph.output}
    if len(undefined) == len(unread) == 1:
        (wrong,), (right,) = undefined, unread
        for node in filter(_is_plain, graph.node):
            node.input[:] = [right if name == wrong else name for name in node.input]


def _get(node: NodeProto, name: str) -> onnx.AttributeProto | None:
    return next((each for each in node.attribute if each.name == name), None)


def _default(node: NodeProto, name: str, value: Any) -> None:
    if _get(node, name) is None:
        node.attribute.append(helper.make_attribute(name, value))


class _Rewriter:
    """Follows what the doc strings say of each tensor through the graph."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self.kinds: dict[str, str] = {}
        self.codings: dict[str, _Coding] = {}
        for declarations in (graph.input, graph.initializer, graph.value_info, graph.output):
            for each in declarations:
                self._note(each.name, each.doc_string)

    def _note(self, name: str, doc_string: str) -> None:
        kind, *numbers = str(doc_string).split(":")
        if kind.startswith(("ui8fused", "ui4fused")):
            self.kinds[name] = kind
        elif kind in ("i8", "ui8", "i16", "i32", "i64") and numbers:
            try:
                scale, offset = numbers
                self.codings[name] = _Coding(float(np.float32(scale)), int(np.int32(offset)))
            except (ValueError, OverflowError):
                message = f"tensor {name!r}: expected kind:scale:offset, got {doc_string!r}"
                raise FoxfireError(Status.INVALID_MODEL, message) from None

    def rewrite(self, node: NodeProto) -> None:
        if _is_custom(node):
            raise FoxfireError(
                Status.UNSUPPORTED_OPERATOR,
                "this file is a dump of Glow's internal graph (its custom dialect, with Glow_* nodes), not an ONNX "
                "model; load the model that it was made from, or have Glow write it without custom operators",
            )
        if node.op_type in _INSTRUMENTS and not node.domain:
            message = f"this is Glow's instrumentation, which Foxfire does not need: {_INSTRUMENTS[node.op_type]}"
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, message)
        if node.domain:
            return
        if node.op_type == "Conv" and _get(node, "out_scale") is not None:
            self._make_channelwise(node)
        meaning = _MEANINGS.get(node.op_type)
        if meaning is not None:
            self._rename(node, meaning)
        self._pass_codings(node, () if meaning is None else meaning.scaled)

    def _rename(self, node: NodeProto, meaning: _Meaning) -> None:
        name, shape = node.op_type, _get(node, "shape")
        node.op_type, node.domain = meaning.op_type or name, meaning.domain
        del node.input[meaning.inputs or len(node.input) :]
        kind = self.kinds.get(next(iter(node.input), ""), meaning.kind)
        if meaning.kind:
            _default(node, "kind", kind)
        if name == "BatchGather":
            _default(node, "axis", 1)
        elif name == "ConvertTo" and shape is not None:
            self._convert(node, shape.t, kind)
        elif name == "Splat" and (value := _get(node, "value")) is not None and node.output:
            self._note(node.output[0], value.t.doc_string)
        elif name.endswith("8BitsRowwise"):
            self._split_scales(node)
        for place, attribute in reversed(list(enumerate(node.attribute))):
            attribute.name = _SPELLINGS.get(attribute.name, attribute.name)
            if attribute.name in _HINTS:
                del node.attribute[place]

    def _convert(self, node: NodeProto, target: onnx.TensorProto, kind: str) -> None:
        if not kind:
            _default(node, "to", target.data_type)
            return
        to = str(target.doc_string).partition(":")[0] or "ui8fusedfp16"
        node.op_type, node.domain = "ConvertFusedTable", _DOMAIN
        _default(node, "kind", kind)
        _default(node, "to", to)
        self.kinds |= dict.fromkeys(node.output, to)

    def _constant(self, node: NodeProto, role: str, value: Any) -> str:
        name = f"{next(iter(node.output), node.name)}/glow/{role}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def _split_scales(self, node: NodeProto) -> None:
        """Caffe2 has (Data, optional Weights, Indices, Lengths, a matrix of each row's scale and offset)."""
        if len(node.input) not in (4, 5):
            raise FoxfireError(Status.INVALID_MODEL, f"expected 4 or 5 inputs, got {len(node.input)}")
        data, *weights, indices, lengths, pairs = node.input
        columns = [self._constant(node, f"column{column}", column) for column in (0, 1)]
        self.graph.node.extend(
            helper.make_node("Gather", [pairs, each], [f"{each}/values"], axis=1) for each in columns
        )
        node.input[:] = [data, *(f"{each}/values" for each in columns), *(weights or [""]), indices, lengths]

    def _make_channelwise(self, node: NodeProto) -> None:
        """A quantized Conv is the channelwise one with the same scale for every channel."""
        if len(node.input) != 3:
            raise FoxfireError(Status.INVALID_MODEL, f"expected 3 inputs, got {len(node.input)}")
        node.op_type = "ChannelwiseQuantizedConvolution"
        for role, name in zip(("filter", "bias"), node.input[1:], strict=True):
            if role == "filter" or name in self.codings:
                scale, offset = self._known(name)
                node.input.append(self._constant(node, f"{role}_scale", np.array([scale], np.float32)))
                node.input.append(self._constant(node, f"{role}_offset", np.array([offset], np.int32)))

    def _known(self, name: str) -> tuple[float, int]:
        coding = self.codings.get(name)
        if coding is None or coding.scale is None:
            raise FoxfireError(Status.INVALID_MODEL, f"the file does not store the scale and offset of {name!r}")
        return coding.scale, coding.offset

    def _pass_codings(self, node: NodeProto, scaled: Sequence[str]) -> None:
        """Give the node the scales of its inputs, and note those of its outputs."""
        coded = {place: name for place, name in enumerate(node.input) if name in self.codings}
        codings = {self.codings[name] for name in coded.values()}
        result = None
        if node.op_type == "IntLookupTable":
            result = _Coding(None)
        elif node.op_type in (*_MOVERS, *_COMPARERS) and len(codings) == 1:
            result = codings.pop() if node.op_type in _MOVERS else None
        else:
            for place, name in coded.items():
                self._tell_scale(node, name, scaled[place] if place < len(scaled) else "")
            if node.op_type != "Dequantize" and (0 in coded or node.op_type == "Quantize"):
                result = self._result(node)
        if result is not None:
            for name in node.output:
                self.codings.setdefault(name, result)

    def _tell_scale(self, node: NodeProto, name: str, prefix: str) -> None:
        if not prefix:
            message = f"input {name!r} is quantized, and Glow's plain form does not store the scale of this result"
            raise FoxfireError(Status.UNSUPPORTED_DATATYPE, message)
        if prefix != _OWN_SCALES:
            scale, offset = self._known(name)
            _default(node, f"{prefix}_scale", scale)
            _default(node, f"{prefix}_offset", offset)

    def _result(self, node: NodeProto) -> _Coding | None:
        """A result has the scale that its node states, or else that it is declared with, or else its input's."""
        if node.op_type not in ("Quantize", "RescaleQuantized") and node.output and node.output[0] in self.codings:
            self._tell_scale(node, node.output[0], "out")
        for prefix in ("out_", "", "input_"):
            if (scale := _get(node, f"{prefix}scale")) is not None:
                offset = _get(node, f"{prefix}offset")
                return _Coding(scale.f, 0 if offset is None else offset.i)
        return None
