"""Einsum of one or two operands, as transposes, sums and one product."""

import math
from typing import NamedTuple

import onnx_ir as ir

from foxfire.operators.numeric.linalg import einsum_terms
from foxfire.passes.decompose.parts import Fused, decomposition, fixed, op, permuted, require
from foxfire.passes.driver import Replacement


class _Operand(NamedTuple):
    value: ir.Value
    labels: list[str]

    def summed_down_to(self, wanted: list[str]) -> "_Operand":
        axes = [axis for axis, label in enumerate(self.labels) if label not in wanted]
        value = op.ReduceSum(self.value, axes, keepdims=0) if axes else self.value
        return _Operand(value, [label for label in self.labels if label in wanted])

    def laid_out(self, labels: list[str]) -> ir.Value:
        """With these axes, of which those that it lacks have size 1."""
        value = permuted(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        missing = [axis for axis, label in enumerate(labels) if label not in self.labels]
        return op.Unsqueeze(value, missing) if missing else value


@decomposition("Einsum", domain="")
def einsum(fused: Fused) -> Replacement:
    inputs = fused.inputs(len(fused.node.inputs))
    terms, output = einsum_terms(fused.attribute("equation"), [len(fused.shape(each)) for each in inputs])
    require(len(terms) <= 2 and all(len(set(term)) == len(term) for term in terms))
    require(fused.shapes[inputs[0]].dtype == ir.DataType.FLOAT)
    if len(terms) == 1:
        return _Operand(inputs[0], terms[0]).summed_down_to(output).laid_out(output)
    left, right = (_Operand(inputs[i], terms[i]).summed_down_to(output + terms[1 - i]) for i in range(2))
    inner = [label for label in left.labels if label not in output]
    if not inner:
        return op.Mul(left.laid_out(output), right.laid_out(output))
    sizes, others = ([fused.shape(inputs[i])[terms[i].index(label)] for label in inner] for i in range(2))
    require(sizes == others)  # Einsum may broadcast them, which MatMul cannot.
    # One label of each side's own spans the matrices. Any more are batch axes, along which the other side broadcasts.
    rows = [label for label in output if label not in right.labels][-1:] or ["rows"]
    columns = [label for label in output if label not in left.labels][-1:] or ["columns"]
    batch = [label for label in output if label not in rows + columns]
    shared = [label for index, label in enumerate(batch) if set(batch[: index + 1]) & set(right.labels)]
    if len(inner) == 1:
        a, b = left.laid_out(batch + rows + inner), right.laid_out(shared + inner + columns)
    else:
        depth, rank = math.prod(map(fixed, sizes)), len(shared)
        a = op.Reshape(left.laid_out(batch + rows + inner), [0] * (len(batch) + 1) + [depth])
        b = op.Reshape(right.laid_out(shared + columns + inner), [0] * (rank + 1) + [depth])
        b = permuted(b, [*range(rank), rank + 1, rank])
    labels = batch + rows + columns
    spare = [axis for axis, label in enumerate(labels) if label not in output]
    y = op.Squeeze(op.MatMul(a, b), spare) if spare else op.MatMul(a, b)
    return _Operand(y, [label for label in labels if label in output]).laid_out(output)
