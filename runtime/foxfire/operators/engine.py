"""The Engine node holds a model for another runtime, so its only kernel is a refusal."""

from typing import Any, NoReturn

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.operators.kit.shapes import ShapeSite
from foxfire.operators.record import FOXFIRE, operator
from foxfire.operators.traits import Trait

RUNTIME = "onnxruntime"


def is_engine(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (FOXFIRE, "Engine")


def engine(**_: Any) -> NoReturn:
    message = f"an Engine runs only in the main graph, on a device of its runtime: add the device {RUNTIME!r}"
    raise FoxfireError(Status.UNSUPPORTED_OPERATOR, message)


def _engine_shape(site: ShapeSite) -> None:
    for code in site.attribute("output_types"):
        site.output(None, dtype=ir.DataType(code) if code else None)


operator("Engine", FOXFIRE, kernels={1: engine}, factory=True, traits=Trait.OPAQUE, shape=_engine_shape)
