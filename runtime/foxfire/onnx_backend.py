"""ONNX's backend interface, which `onnx.backend.test` drives. Pass this module wherever a backend is expected."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from foxfire.dtypes import type_code
from foxfire.errors import FoxfireError, Status
from foxfire.session import Model, Session, check

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._inputs = [spec.name for spec in session.get_inputs() + session.get_overridable_initializers()]
        self._outputs = namedtupledict("Outputs", [spec.name for spec in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping by name, a list in the model's order, or one array. Outputs are by position or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._inputs):
                raise FoxfireError(Status.INVALID_SIZE, f"expected the inputs {self._inputs}, got {len(values)} values")
            inputs = dict(zip(self._inputs, values, strict=False))
        return self._outputs(*self._session.run(None, inputs))


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: Model, device: str = "CPU", backend: str = "cpu", **kwargs: Any) -> bool:
    return supports_device(device) and check(model, backend).ok


def prepare(model: Model, device: str = "CPU", backend: str = "cpu", **kwargs: Any) -> BackendRep:
    """Compile a model. Other keywords, such as the tolerances that ONNX's test runner passes, are ignored."""
    if not supports_device(device):
        raise FoxfireError(Status.BACKEND_UNAVAILABLE, f"the device must be 'CPU', got {device!r}")
    return _Prepared(Session(model, backend))


def run_model(model: Model, inputs: Any, device: str = "CPU", backend: str = "cpu", **kwargs: Any) -> tuple[Any, ...]:
    return prepare(model, device, backend).run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: object = None,
    backend: str = "cpu",
    opset_version: int | None = None,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Run one node on a tensor for each input that it names, in the newest opset unless one is given."""
    names = [name for name in node.input if name]
    if len(names) != len(inputs):
        raise FoxfireError(Status.INVALID_SIZE, f"expected the inputs {names}, got {len(inputs)} values")
    feed = dict(zip(names, map(np.asarray, inputs), strict=True))
    infos = [helper.make_tensor_value_info(name, type_code(each.dtype), each.shape) for name, each in feed.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    _, newest = onnx.defs.C.schema_version_map().get(node.domain, (1, 1))
    opset = helper.make_opsetid(node.domain, opset_version or newest)
    model = helper.make_model(helper.make_graph([node], "node", infos, outputs), opset_imports=[opset])
    return run_model(model, feed, device, backend)
