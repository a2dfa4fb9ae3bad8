"""A model's answer in float64, for one that magnifies rounding so much that no float32 runtime can judge another."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import foxfire
from foxfire.dtypes import Array


def exact_answer(path: Path, feed: dict[str, Array]) -> list[Array]:
    model = onnx.load(path)
    graph, attributes = model.graph, [each for node in model.graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes if each.HasField("t"))):
        if tensor.data_type == TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float64), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype") and attribute.i == TensorProto.FLOAT:
            attribute.i = TensorProto.DOUBLE
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.type.tensor_type.elem_type == TensorProto.FLOAT:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    wide = {name: array.astype(np.float64) if array.dtype == np.float32 else array for name, array in feed.items()}
    return [each.astype(np.float32) for each in foxfire.Session(model, "interpreter").run(None, wide)]
