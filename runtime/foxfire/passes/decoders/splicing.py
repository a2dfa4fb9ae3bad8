"""Puts new nodes into a graph whose inputs and outputs are changing too, which the driver's rules cannot do."""

import onnx_ir as ir

from foxfire.graph.function import all_graphs, values_of
from foxfire.graph.names import Names
from foxfire.passes.driver import unattached


class Splicer:
    """Edits a graph that is not yet published, and those nested in it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._graph = graph
        graphs = list(all_graphs(graph))
        self._value_names = Names(value.name for each in graphs for value in values_of(each))
        self._node_names = Names(node.name for each in graphs for node in each)

    def add_input(self, name: str, dtype: ir.DataType, *shape: int | str) -> ir.Value:
        value = ir.Value(name=self._value_names.fresh(name), type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._graph.inputs.append(value)
        return value

    def insert(self, result: ir.Value, graph: ir.Graph, before: ir.Node | None = None) -> ir.Value:
        """Add the new nodes and constants that `result` depends on: at the end, unless `before` is given."""
        nodes, constants = unattached([result])
        stem = graph.name if before is None else before.name
        for value in (*constants, *(value for node in nodes for value in node.outputs)):
            value.name = self._value_names.fresh(f"{stem}/value")
        for value in constants:
            graph.initializers.add(value)
        for node in nodes:
            node.name = self._node_names.fresh(f"{stem}/{node.op_type}")
        if before is None:
            graph.extend(nodes)
        elif nodes:
            graph.insert_before(before, nodes)
        return result

    def substitute(self, old: ir.Value, new: ir.Value) -> None:
        """Have the readers of a value of the main graph read another, which does not depend on it."""
        self.insert(new, self._graph, old.producer() or self._graph[0])
        for reader, index in list(old.uses()):
            reader.replace_input_with(index, new)
