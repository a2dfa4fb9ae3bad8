"""Holds what the analysis says of a model against what the interpreter computes."""

import numpy as np

from foxfire import FoxfireError, Status
from foxfire.backends.interpreter import BoundNode
from foxfire.context import RunContext
from foxfire.dtypes import numpy_type
from foxfire.graph.function import place, reads
from foxfire.graph.symbolic import compile_dims, symbols_of

SHAPE_FAULTS = (Status.INVALID_SHAPE, Status.MISMATCHING_SHAPE)


def disagreements(function, shapes, feed, *, strict=False):
    """Runs node by node, until a guard fails or a node refuses. With `strict`, neither may happen."""
    values = {value: value.const_value.numpy() for value in function.graph.initializers.values()}
    values |= {value: (function.defaults | feed)[value.name] for value in function.graph.inputs}

    def evaluate(dims):
        symbols = list(symbols_of(*dims))
        if not symbols:
            return tuple(dims)
        sizes = [values[value].shape[axis] for value, axis in map(shapes.sources.get, symbols)]
        return compile_dims(dims, symbols)(sizes)

    for node in function.graph:
        guards = shapes.guards(node)
        failed = [g for g, value in zip(guards, evaluate([g.dim for g in guards]), strict=True) if not g.holds(value)]
        try:
            results = BoundNode(node, function)([values[each] for each in reads(node)], RunContext())
        except FoxfireError as error:
            if strict or (shapes.has_rule(node) and not failed and error.status in SHAPE_FAULTS):
                yield f"unguarded: {error}"
            return
        if failed:
            # With nothing to compute, a kernel may not notice that its inputs disagree.
            if strict or (not failed[0].assumed and all(np.size(values[each]) for each in reads(node))):
                yield f"needless: {failed[0].error(place(node), evaluate(failed[0].dims))}"
            return
        values.update(zip(node.outputs, results, strict=True))
        for value, result in zip(node.outputs, results, strict=True):
            dtype, shape, contents = shapes[value]
            said = [dtype and numpy_type(dtype), shape and evaluate(shape), contents and evaluate(contents)]
            if said != [None] * 3:
                truth = [result.dtype, result.shape, contents and tuple(np.ravel(result).tolist())]
                if any(a is not None and a != b for a, b in zip(said, truth, strict=True)):
                    yield f"wrong: {node.op_type} gives {truth}, not {said}"
