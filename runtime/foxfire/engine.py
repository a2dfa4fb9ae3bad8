"""Embeds a model in another model's graph, as one node that a device of another runtime computes."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from foxfire.backends.onnxruntime.engines import output_types
from foxfire.errors import FoxfireError, Status
from foxfire.graph.loader import Source, load
from foxfire.graph.writer import to_proto
from foxfire.operators.engine import RUNTIME
from foxfire.operators.record import FOXFIRE

__all__ = ["OPSET", "wrap"]

# A graph that holds an Engine imports this.
OPSET = helper.make_opsetid(FOXFIRE, 1)


def wrap(model: Source, inputs: Sequence[str], outputs: Sequence[str], *, name: str = "") -> onnx.NodeProto:
    """An Engine node that holds `model` and its weights.

    `inputs` and `outputs` name values of the host graph, in the order of the model's own inputs and outputs.
    """
    function = load(model)
    needed = [spec for spec in function.inputs if spec.required]
    for kind, given, own in (("inputs", inputs, needed), ("outputs", outputs, function.outputs)):
        if isinstance(given, str) or len(given) != len(own):
            message = f"expected a name for each of the model's {kind} {[spec.name for spec in own]}, got {given!r}"
            raise FoxfireError(Status.INVALID_NAME, message)
    data = np.frombuffer(to_proto(function).SerializeToString(), np.uint8)
    attributes = {"runtime": RUNTIME, "model": numpy_helper.from_array(data), "output_types": output_types(function)}
    return helper.make_node("Engine", inputs, outputs, name, None, FOXFIRE, None, **attributes)
