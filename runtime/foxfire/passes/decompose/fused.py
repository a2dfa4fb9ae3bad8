"""Activations, products and normalisations."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.passes.decompose.parts import (
    Fused,
    decomposition,
    length_of,
    op,
    permuted,
    plus,
    positions,
    real,
    require,
    rows_at,
    times,
)
from foxfire.passes.driver import Replacement

# The attributes that an activation's parameters stand for, in order.
_ACTIVATIONS = dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus", "HardSwish"), tuple[str, ...]()) | {
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "LeakyRelu": ("alpha",),
    "Selu": ("alpha", "gamma"),
    "ThresholdedRelu": ("alpha",),
}


@decomposition("Gelu BiasGelu FastGelu")
def gelu(fused: Fused) -> Replacement:
    return op.Gelu(plus(*fused.inputs(2)), approximate="tanh" if fused.node.op_type == "FastGelu" else "none")


@decomposition("QuickGelu")
def quick_gelu(fused: Fused) -> Replacement:
    (x,) = fused.inputs(1)
    return op.Mul(x, op.Sigmoid(times(x, fused.attribute("alpha", 1.702))))


def _activated(x: ir.Value, name: str, parameters: Sequence[float]) -> ir.Value:
    if name == "Clip":
        require(len(parameters) == 2)
        return op.Clip(x, *map(real, parameters))
    require(not name or name in _ACTIVATIONS)
    return getattr(op, name)(x, **dict(zip(_ACTIVATIONS[name], parameters, strict=False))) if name else x


@decomposition("FusedConv")
def fused_conv(fused: Fused) -> Replacement:
    *inputs, residual = fused.inputs(4)
    y = op.Conv(*inputs, **fused.attributes_but("activation", "activation_params"))
    return _activated(plus(y, residual), fused.attribute("activation", ""), fused.attribute("activation_params", ()))


@decomposition("FusedGemm")
def fused_gemm(fused: Fused) -> Replacement:
    names = ("activation_alpha", "activation_beta", "activation_gamma")
    y = op.Gemm(*fused.inputs(3), **fused.attributes_but("activation", *names))
    parameters = [each for each in map(fused.attribute, names) if each is not None]
    return _activated(y, fused.attribute("activation", ""), parameters)


@decomposition("FusedMatMul TransposeMatMul")
def fused_matmul(fused: Fused) -> Replacement:
    operands = []
    for x, side in zip(fused.inputs(2), "AB", strict=True):
        order = list(range(len(fused.shape(x))))
        if fused.attribute(f"transBatch{side}"):
            order = [*order[1:-1], 0, order[-1]]
        operands.append(permuted(x, order[:-2] + order[-2:][::-1] if fused.attribute(f"trans{side}") else order))
    return times(op.MatMul(*operands), fused.attribute("alpha", 1))


@decomposition("SkipLayerNormalization SkipSimplifiedLayerNormalization", takes_float16=True)
def skip_layer_norm(fused: Fused) -> Replacement:
    require(not fused.needs(1, 2))
    is_centred = fused.node.op_type == "SkipLayerNormalization"
    x, skip, *parameters, bias = fused.inputs(5 if is_centred else 4)
    total = plus(op.Add(x, skip), bias)
    normalize = op.LayerNormalization if is_centred else op.RMSNormalization
    return [normalize(total, *parameters, epsilon=fused.attribute("epsilon", 1e-12)), None, None, total]


@decomposition("EmbedLayerNormalization")
def embed_layer_norm(fused: Fused) -> Replacement:
    ids, segments, word_table, position_table, segment_table, gamma, beta, mask, places = fused.inputs(9)
    placed = (
        rows_at(fused, position_table, places) if places else op.Gather(position_table, positions(length_of(ids, 1)))
    )
    total = plus(op.Add(rows_at(fused, word_table, ids), placed), segments and rows_at(fused, segment_table, segments))
    if mask is None:
        lengths = op.Expand(np.array(0, np.int32), op.Shape(ids, end=1))
    else:
        is_token = op.Equal(op.Cast(mask, to=ir.DataType.INT64), 1)
        lengths = op.ReduceSum(op.Cast(is_token, to=ir.DataType.INT32), [1], keepdims=0)
    return [op.LayerNormalization(total, gamma, beta, epsilon=fused.attribute("epsilon", 1e-12)), lengths, total]
