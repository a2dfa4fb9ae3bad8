"""Builds IR graphs from protos, and refuses what breaks ONNX's rules.

onnx-ir's own deserialiser only logs an undefined input, drops sparse initializers, has no maps, and keeps the whole
proto alive through each tensor.
"""

import heapq
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
import onnx_ir as ir

from foxfire.errors import FoxfireError, Status
from foxfire.graph.function import PRIVATE_DOMAIN, constant
from foxfire.graph.names import Names
from foxfire.graph.protobuf.wire import too_deep
from foxfire.graph.reading.attributes import attribute_kind, constant_of, read_attribute, read_type
from foxfire.graph.schemas import check_node, find_schema, spell
from foxfire.graph.tensors import TensorReader, are_copies, text
from foxfire.limits import LIMITS

Scope = ChainMap[str, ir.Value]
_NEWEST_OPSETS = {domain: newest for domain, (_, newest) in onnx.defs.C.schema_version_map().items()}
_NEWEST_OPSETS["ai.foxfire"] = 1
# What ONNX Runtime takes a model to mean when it uses one of these domains without importing it.
_IMPLIED_OPSETS = _NEWEST_OPSETS | {"com.microsoft": 1}
_FLOAT, _DOUBLE = ir.TensorType(ir.DataType.FLOAT), ir.TensorType(ir.DataType.DOUBLE)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(each.domain): each.version for each in imports}


def domain_of(field: str) -> str:
    return "" if field == "ai.onnx" else text(field)


def check_node_count(count: int) -> None:
    if count > LIMITS.max_nodes:
        message = f"the model has at least {count} nodes; the limit max_nodes is {LIMITS.max_nodes}"
        raise FoxfireError(Status.NO_SYSTEM_RESOURCES, message)


class GraphReader:
    """Reads a main graph or a function, with its subgraphs. Nodes and values get names that are unique in all of it.

    A function's nodes are checked when it is inlined, since only then are its types and attributes known.
    With `double_scores`, an operator of ai.onnx.ml gives float64 for float64, unless it is declared to give float32.
    """

    def __init__(
        self, tensors: TensorReader, opsets: Mapping[str, int], *, nodes_before: int = 0, double_scores: bool = False
    ) -> None:
        self.node_count = nodes_before
        self._tensors = tensors
        self._opsets = dict(opsets)
        self._double_scores = double_scores
        self._in_function = False
        self._value_names = Names()
        self._node_names = Names()
        self._node_names_used: set[str] = set()

    def read_function(self, proto: onnx.FunctionProto) -> ir.Function:
        self._in_function = True
        body = onnx.GraphProto(node=proto.node)
        for names, infos in ((proto.input, body.input), (proto.output, body.output)):
            infos.extend(onnx.ValueInfoProto(name=text(name)) for name in names)
        defaults = [read_attribute(each, self._tensors) for each in proto.attribute_proto]
        required = [ir.Attr(text(name), ir.AttributeType.UNDEFINED, None) for name in proto.attribute]
        return ir.Function(
            domain_of(proto.domain),
            text(proto.name),
            text(proto.overload),
            graph=self.read_graph(body),
            attributes=[*required, *defaults],
        )

    def read_graph(self, proto: onnx.GraphProto, outer: Scope | None = None) -> ir.Graph:
        scope: Scope = ChainMap() if outer is None else outer.new_child()
        if len(scope.maps) > LIMITS.max_nesting + 1:
            raise too_deep()
        self.node_count += len(proto.node)
        check_node_count(self.node_count)
        nodes = list(proto.node)
        self._node_names.reserve(node.name for node in nodes)
        if outer is None:  # The main graph keeps its names, and a subgraph yields.
            self._value_names.reserve(name for node in nodes for name in node.output)
        graph = ir.Graph([], [], nodes=[], name=text(proto.name))
        self._read_sources(proto, graph, scope)
        declared = {each.name: each for each in (*proto.value_info, *proto.output)}
        for index in _sorted(nodes):
            node, name = nodes[index], self._name_node(nodes[index], index)
            try:
                self._read_node(node, name, graph, scope, declared)
            except FoxfireError as error:
                raise error.within(f"node {name!r} ({_printable(node.op_type)})") from None
        for info in proto.output:
            graph.outputs.append(self._read_output(info, graph, scope))
        graph.opset_imports.update(self._opsets)
        return graph

    def _read_sources(self, proto: onnx.GraphProto, graph: ir.Graph, scope: Scope) -> None:
        for info in proto.input:
            value = self._define(info.name, ir.Value(), scope)
            value.type, value.shape = _declared(info)
            graph.inputs.append(value)
        dense = ((each.name, self._tensors.read(each, each.name)) for each in proto.initializer)
        sparse = ((e.values.name, self._tensors.read_sparse(e, e.values.name)) for e in proto.sparse_initializer)
        for name, tensor in (*dense, *sparse):
            if name:  # Nothing can read one without a name.
                self._define_constant(name, tensor, graph, scope)

    def _define_constant(self, name: str, tensor: ir.TensorProtocol, graph: ir.Graph, scope: Scope) -> None:
        earlier = scope.maps[0].get(name)
        if earlier is None or earlier.producer() is not None:
            graph.initializers.add(self._define(name, constant(tensor), scope))
        elif earlier.const_value is not None:
            if not are_copies(earlier.const_value, tensor):
                raise FoxfireError(Status.INVALID_MODEL, f"the value {name!r} is defined twice, with different data")
        elif len(scope.maps) == 1:  # The loader decides whether this is a weight or an input with a default.
            earlier.const_value = tensor
        else:
            graph.inputs.remove(earlier)
            scope[name] = constant(tensor, earlier.name)
            graph.initializers.add(scope[name])

    def _define(self, name: str, value: ir.Value, scope: Scope) -> ir.Value:
        if not text(name):
            raise FoxfireError(Status.INVALID_MODEL, "an input, initializer or constant has no name")
        if name in scope.maps[0]:
            raise FoxfireError(Status.INVALID_MODEL, f"the value {name!r} is defined twice")
        if len(scope.maps) == 1:
            self._value_names.reserve([name])
            value.name = name
        else:
            value.name = self._value_names.fresh(name)
        scope[name] = value
        return value

    def _name_node(self, proto: onnx.NodeProto, index: int) -> str:
        name = text(proto.name)
        if not name or name in self._node_names_used:
            name = self._node_names.fresh(name or f"{text(proto.op_type)}_{index}")
        self._node_names_used.add(name)
        return name

    def _read_node(
        self,
        proto: onnx.NodeProto,
        name: str,
        graph: ir.Graph,
        scope: Scope,
        declared: Mapping[str, onnx.ValueInfoProto],
    ) -> None:
        domain, op_type, output_names = domain_of(proto.domain), text(proto.op_type), list(proto.output)
        if not op_type.isprintable() or not op_type or not domain.isprintable():
            raise FoxfireError(Status.INVALID_MODEL, f"{op_type!r} in domain {domain!r} is not an operator's name")
        opset = self._opset(domain)
        is_constant = (domain, op_type) == ("", "Constant") and len(output_names) == 1
        attributes = self._read_attributes(proto, scope, output_names[0] if is_constant else None)
        if is_constant and not any(each.is_ref() for each in attributes):
            self._define_constant(output_names[0], constant_of(attributes), graph, scope)
            return
        inputs = [_look_up(each, scope) if each else None for each in proto.input]
        schema = find_schema(domain, op_type, opset)
        while output_names and not output_names[-1] and not (schema and schema.variadic_output):
            output_names.pop()
        outputs = [
            self._define(each, ir.Value(), scope) if each else ir.Value(name=self._value_names.fresh(f"{name}_unused"))
            for each in output_names
        ]
        node = ir.Node(domain, op_type, inputs, attributes, overload=text(proto.overload), outputs=outputs, name=name)
        if self._in_function:
            node.version = opset
        else:
            check_node(node, opset)
            for output_name, value in zip(output_names, outputs, strict=True):
                if value.type is None and output_name in declared:
                    value.type, _ = _declared(declared[output_name])
        graph.append(node)
        if self._double_scores and domain == "ai.onnx.ml" and any(each and each.type == _DOUBLE for each in inputs):
            for output_name, value in zip(output_names, outputs, strict=True):
                stated = _declared(declared[output_name])[0] if output_name in declared else None
                if output_name and value.type == _FLOAT and stated != _FLOAT:
                    scope[output_name] = self._cast_to_double(value, graph)

    def _cast_to_double(self, value: ir.Value, graph: ir.Graph) -> ir.Value:
        """A float64 copy, which takes over the value's name."""
        wide = ir.Value(name=value.name, type=_DOUBLE)
        value.name = self._value_names.fresh(f"{value.name}_float32")
        to = ir.AttrInt64("to", ir.DataType.DOUBLE) if self._opset("") >= 6 else ir.AttrString("to", "DOUBLE")
        graph.append(ir.Node("", "Cast", [value], [to], outputs=[wide], name=self._node_names.fresh("Cast")))
        return wide

    def _opset(self, domain: str) -> int:
        if domain == PRIVATE_DOMAIN:
            raise FoxfireError(Status.UNSUPPORTED_OPERATOR, f"the operators of domain {domain!r} are not for models")
        if domain not in self._opsets:
            if not self._opsets or domain not in _IMPLIED_OPSETS:
                message = f"the model imports no opset of domain {domain or 'ai.onnx'!r}"
                raise FoxfireError(Status.INVALID_MODEL, message)
            self._opsets[domain] = _IMPLIED_OPSETS[domain]
        opset = self._opsets[domain]
        newest = _NEWEST_OPSETS.get(domain, 2**31 - 1)
        if not 1 <= opset <= newest:
            message = f"opset {opset} of domain {domain or 'ai.onnx'!r} is not supported; they go from 1 to {newest}"
            raise FoxfireError(Status.UNSUPPORTED_VERSION, message)
        return opset

    def _read_attributes(self, proto: onnx.NodeProto, scope: Scope, constant_name: str | None) -> list[ir.Attr]:
        attributes: dict[str, ir.Attr] = {}
        for each in proto.attribute:
            name = text(each.name)
            if name in attributes:
                raise FoxfireError(Status.INVALID_MODEL, f"attribute {name!r} is given twice")
            if each.ref_attr_name and not self._in_function:
                raise FoxfireError(Status.INVALID_MODEL, f"attribute {name!r} is a reference outside any function")
            if name.startswith("__") or name == "consumed_inputs":  # Notes by tools, which never change a result.
                continue
            if attribute_kind(each) == ir.AttributeType.GRAPH and not each.ref_attr_name:
                attributes[name] = ir.AttrGraph(name, self.read_graph(each.g, scope))
            else:
                attributes[name] = read_attribute(each, self._tensors, constant_name)
        return list(attributes.values())

    def _read_output(self, info: onnx.ValueInfoProto, graph: ir.Graph, scope: Scope) -> ir.Value:
        if info.name not in scope:
            raise FoxfireError(Status.INVALID_MODEL, f"nothing computes the output {info.name!r}")
        value = scope[info.name]
        if info.name not in scope.maps[0]:  # An IR value belongs to one graph.
            copy = ir.Value(name=self._value_names.fresh(info.name), type=value.type)
            graph.append(ir.Node("", "Identity", [value], outputs=[copy], name=self._node_names.fresh("Identity")))
            value = copy
        declared, shape = _declared(info)
        if isinstance(declared, ir.TensorType) and value.type is not None and value.type != declared:
            message = f"output {info.name!r} is declared as {spell(declared)}, but is {spell(value.type)}"
            raise FoxfireError(Status.MISMATCHING_DATATYPE, message)
        if value.producer() is not None:
            value.type, value.shape = value.type or declared, shape
        return value


def _printable(field: str | bytes) -> str:
    return field if isinstance(field, str) and field.isprintable() else repr(field)


def _declared(info: onnx.ValueInfoProto) -> tuple[ir.TypeProtocol | None, ir.Shape | None]:
    try:
        return read_type(info.type)
    except FoxfireError as error:
        raise error.within(f"value {info.name!r}") from None


def _look_up(name: str, scope: Scope) -> ir.Value:
    if (value := scope.get(name)) is None:
        raise FoxfireError(Status.INVALID_MODEL, f"its input {name!r} is not an input, a weight or any node's output")
    return value


def _names_read(node: onnx.NodeProto, depth: int = 0) -> Iterator[str]:
    """The names that a node takes from its graph, through its subgraphs too."""
    if depth > LIMITS.max_nesting:
        raise too_deep()
    yield from node.input
    for attribute in node.attribute:
        if attribute.HasField("g"):
            graph = attribute.g
            own = {each.name for each in (*graph.input, *graph.initializer)}
            own.update(name for inner in graph.node for name in inner.output)
            used = [name for inner in graph.node for name in _names_read(inner, depth + 1)]
            yield from (name for name in (*used, *(each.name for each in graph.output)) if name not in own)


def _sorted(nodes: Sequence[onnx.NodeProto]) -> Iterable[int]:
    """The nodes' positions in an order in which they can run, as close to the given one as can be."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in _names_read(node) if name in producers} for node in nodes]
    if all(max(needed, default=-1) < index for index, needed in enumerate(needs)):
        return range(len(nodes))
    users: list[list[int]] = [[] for _ in nodes]
    for index, needed in enumerate(needs):
        for producer in needed:
            users[producer].append(index)
    order, ready = [], [index for index, needed in enumerate(needs) if not needed]
    while ready:
        order.append(index := heapq.heappop(ready))
        for user in users[index]:
            needs[user].remove(index)
            if not needs[user]:
                heapq.heappush(ready, user)
    if len(order) < len(nodes):
        stuck = next(node for node, needed in zip(nodes, needs, strict=True) if needed)
        name = stuck.name or next(iter(stuck.output), "")
        message = f"node {name!r} ({_printable(stuck.op_type)}) can never run: the graph has a cycle"
        raise FoxfireError(Status.INVALID_MODEL, message)
    return order
