"""The Engine node holds a model for another runtime, so its only kernel is a refusal."""

from typing import Any, NoReturn

import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.kernels.registry import kernel

DOMAIN = "ai.foxfire"
RUNTIME = "onnxruntime"


def is_engine(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, "Engine")


@kernel("Engine", domain=DOMAIN, factory=True, deterministic=False)
def engine(**_: Any) -> NoReturn:
    message = f"an Engine runs only in the main graph, on a device of its runtime: add the device {RUNTIME!r}"
    raise FoxfireError(Status.UNSUPPORTED_OPERATOR, message)
