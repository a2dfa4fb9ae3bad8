"""Which nodes ONNX Runtime takes. It has no public list of them, so it is asked to load each alone, without weights."""

import functools

import onnx
import onnx_ir as ir
from onnx import helper

from foxfire.analysis.shapes import analyze
from foxfire.backends.onnxruntime.engines import open_engine
from foxfire.backends.onnxruntime.sessions import Runtime
from foxfire.backends.protocol import Verdict
from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import Function, place, subgraphs
from foxfire.graph.writer import value_info, write_attribute
from foxfire.operators.engine import is_engine
from foxfire.operators.kit.facts import Shapes
from foxfire.report import Support

# These make ONNX Runtime open files or load machine code, which no model may.
_FORBIDDEN = ("EPContext", "Snpe")
_CONTROL_FLOW = ("If", "Loop", "Scan", "SequenceMap")
# ONNX Runtime's Python interface passes only NumPy's own element types.
_NEWEST_NUMPY_TYPE = ir.DataType.COMPLEX128
_CACHED_PROBES = 1024


class Prober:
    def __init__(self, runtime: Runtime) -> None:
        self._refusal = functools.lru_cache(_CACHED_PROBES)(functools.partial(_refusal, runtime))

    def verdict(self, node: ir.Node, function: Function, shapes: Shapes) -> Verdict:
        try:
            _check_passable(node, shapes)
            if is_engine(node):
                embedded = open_engine(node, function, shapes)
                self._check_graph(embedded.graph, embedded, analyze(embedded), "its embedded model")
            else:
                self._check(node, function, shapes)
        except FoxfireError as error:
            return Verdict(Support.UNSUPPORTED, error.message, error.status)
        return Verdict(Support.NATIVE)

    def _check_graph(self, graph: ir.Graph, function: Function, shapes: Shapes, what: str) -> None:
        for node in graph:
            try:
                self._check(node, function, shapes)
            except FoxfireError as error:
                raise error.within(f"in {what}, {place(node)}") from None

    def _check(self, node: ir.Node, function: Function, shapes: Shapes) -> None:
        if node.op_type in _FORBIDDEN or is_engine(node):
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"{node.op_type} is never passed on to ONNX Runtime")
        if node.domain == "" and node.op_type in _CONTROL_FLOW:
            for name, graph in subgraphs(node).items():
                self._check_graph(graph, function, shapes, name)
        elif subgraphs(node):
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, "its subgraphs cannot be checked for ONNX Runtime")
        elif refusal := self._refusal(_alone(node, function.opset(node), shapes)):
            # Where a type had to be guessed, only the operator's name can be held against the node.
            guessed = any(value is not None and _type_of(value, shapes) is None for value in node.inputs)
            if not guessed or "not a registered" in refusal or "No Op registered" in refusal:
                raise FoxfireError(Status.UNSUPPORTED_OPERATOR, refusal)


def _check_passable(node: ir.Node, shapes: Shapes) -> None:
    """Any value may come to lie on a cut, except for a constant, which is written into the session."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and (value.const_value is None or is_engine(node)):
            dtype = shapes[value].dtype
            if dtype and dtype > _NEWEST_NUMPY_TYPE:
                raise FoxfireError(Status.UNSUPPORTED_DATATYPE, f"{dtype.name.lower()} cannot pass to ONNX Runtime")
            producer = value.producer()
            enters = not is_engine(node) and (producer is None or is_engine(producer))
            if enters and _type_of(value, shapes) is None:
                message = f"ONNX Runtime needs the type of {value.name!r}, which the model does not declare"
                raise FoxfireError(Status.UNSUPPORTED_DATATYPE, message)


def _type_of(value: ir.Value, shapes: Shapes) -> ir.TypeProtocol | None:
    dtype = shapes[value].dtype
    return ir.TensorType(dtype) if dtype else value.type


def _alone(node: ir.Node, opset: int, shapes: Shapes) -> bytes:
    """A model of one node, whose inputs have types but no shapes. Nodes that are alike give the same bytes."""
    names = ["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)]
    inputs = [
        value_info(name, _type_of(value, shapes) or ir.TensorType(ir.DataType.FLOAT))
        for name, value in zip(names, node.inputs, strict=True)
        if value is not None
    ]
    results = [f"out{index}" if value.name else "" for index, value in enumerate(node.outputs)]
    proto = helper.make_node(node.op_type, names, results, domain=node.domain)
    proto.attribute.extend(map(write_attribute, node.attributes.values()))
    graph = helper.make_graph([proto], "probe", inputs, [onnx.ValueInfoProto(name=name) for name in results if name])
    opsets = [helper.make_opsetid(*each) for each in ({"": 17} | {node.domain: opset}).items()]
    return helper.make_model(graph, opset_imports=opsets).SerializeToString()


def _refusal(runtime: Runtime, model: bytes) -> str:
    try:
        runtime.open(onnx.ModelProto.FromString(model), probe=True)
    except FoxfireError as error:
        return error.message
    return ""
