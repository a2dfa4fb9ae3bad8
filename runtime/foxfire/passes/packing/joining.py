"""Puts the packed way into a copy of the model, beside its own."""

from collections.abc import Iterable
from typing import NamedTuple

import onnx_ir as ir

from foxfire.analysis.padding.proof import Proof
from foxfire.analysis.padding.recipe import Indices, Packing
from foxfire.graph.copying import Copier, copy_function
from foxfire.graph.function import Function, all_graphs, origins, publish, values_of
from foxfire.graph.guards import Guard
from foxfire.graph.names import Names
from foxfire.passes.driver import unattached
from foxfire.passes.packing.rebuilding import Rebuilder, op


class PackedForm(NamedTuple):
    """`function` has the model's own inputs, nodes and outputs, and after them the packed way's."""

    function: Function
    packing: Packing


def join(function: Function, proof: Proof, guards: Iterable[Guard]) -> PackedForm:
    """`proof` is about a rewrite of `function` that has the same inputs, outputs and large weights."""
    model, proved = copy_function(function).model, proof.batch.function.graph
    graph = model.graph
    graphs = list(all_graphs(graph))
    value_names = Names(value.name for each in graphs for value in values_of(each))
    node_names = Names(node.name for each in graphs for node in each)

    given = dict(zip(proved.inputs, graph.inputs, strict=True))
    by_tensor = {id(value.const_value): value for value in graph.initializers.values()}
    for value in proved.initializers.values():
        given.setdefault(value, by_tensor.get(id(value.const_value)) or Copier().value(value))
    indices = Indices(*(_vector(value_names.fresh(name)) for name in Indices._fields))
    graph.inputs.extend(indices)
    padded = Rebuilder(proof, given, indices).padded

    conditions = proof.outputs()
    read = {name for each in conditions.values() for condition in each for name in condition.reads}
    witnesses = [value for value in values_of(proved) if value.name in read]
    exits = {value: op.Identity(padded[value]) for value in (*conditions, *witnesses)}
    nodes, constants = unattached(exits.values())
    for node in nodes:
        node.name = node_names.fresh(f"{origins(node)[0]}/packed")
    for value in (*constants, *(value for node in nodes for value in node.outputs)):
        value.name = value_names.fresh("packed")
    for value in constants:
        graph.initializers.add(value)
    for value, exit_ in exits.items():
        exit_.dtype = proof.batch.shapes[value].dtype or ir.DataType.UNDEFINED
    graph.extend(nodes)
    graph.outputs.extend(exits.values())

    packing = Packing(
        mask=str(proof.mask.name),
        texts=tuple(str(value.name) for value in proof.batch.texts),
        indices=Indices(*(str(value.name) for value in indices)),
        outputs={str(value.name): str(exits[value].name) for value in conditions},
        conditions={str(value.name): each for value, each in conditions.items()},
        witnesses={str(value.name): str(exits[value].name) for value in witnesses},
        sizes=(proof.batch.rows, proof.batch.length),
        guards=tuple(dict.fromkeys(guards)),
    )
    # In a copy, no value is still read by the nodes that were built and not needed.
    return PackedForm(copy_function(publish(model, function.defaults)), packing)


def _vector(name: str) -> ir.Value:
    return ir.Value(name=name, type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([None]))
