"""Models that are made from another's file: quantized, in float16, or with more nodes."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser
import onnx_ir
from onnxruntime import quantization
from onnxruntime.transformers.float16 import convert_float_to_float16

from benchmarks import runners
from benchmarks.models import MODELS, Cases


def _source(path: Path) -> tuple[Path, Cases]:
    model = MODELS[MODELS[path.parent.name].source]
    return model.path, {case: model.feed(case) for case in model.cases}


def quantized(path: Path, form: str, activations: str, per_channel: bool) -> Cases:
    """`form` is QDQ or QOperator. The ranges are those of the timed inputs."""
    source, cases = _source(path)
    feeds = iter(cases.values())
    quantization.quantize_static(
        source,
        path,
        SimpleNamespace(get_next=lambda: next(feeds, None)),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, ONNX Runtime's own sums would saturate.
        activation_type=quantization.QuantType[activations],
    )
    return cases


def in_float16(path: Path) -> Cases:
    source, cases = _source(path)
    model = convert_float_to_float16(onnx.load(source), keep_io_types=True)
    ordered = onnx_ir.from_proto(model)
    ordered.graph.sort()  # The converter puts its Casts last.
    onnx_ir.save(ordered, path)
    return cases


_SUPPRESSION = """suppress () => (float[kept, 4] kept_boxes, float[kept] kept_scores, int64[kept] classes) {
    most = Constant<value = int64[1] {100}>()  overlap = Constant<value = float[1] {0.45}>()
    first = Constant<value = int64[2] {0, 2}>()  least = Constant<value = float[1] {%f}>()
    best = ReduceMax<axes = [1]>(output1)  labels = ArgMax<axis = 1, keepdims = 0>(output1)
    kept = NonMaxSuppression(output0, best, most, overlap, least)
    places = Gather<axis = 1>(kept, first)
    kept_boxes = GatherND(output0, places)  kept_scores = GatherND(best, kept)  classes = GatherND(labels, places)
}"""


def with_suppression(path: Path) -> Cases:
    """A tenth of the boxes pass the threshold."""
    source, cases = _source(path)
    _, scores = runners.onnxruntime(source, 1)(next(iter(cases.values())))
    model, tail = onnx.load(source), onnx.parser.parse_graph(_SUPPRESSION % np.quantile(scores.max(1), 0.9))
    model.graph.node.extend(tail.node)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    onnx.save(model, path)
    return cases
