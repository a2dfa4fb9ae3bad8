"""What each operator is to the quantizer."""

import onnx_ir as ir

MATRIX_PRODUCTS = {"Gemm", "MatMul"}
# Their first two inputs are multiplied, and the second is as a rule the weights.
PRODUCTS = {"Conv", "ConvTranspose", *MATRIX_PRODUCTS}
# Its first input may be a table of embeddings.
LOOKUP = "Gather"
# These are quantized where all their float inputs already are.
FOLLOWERS = {
    *("Add", "Sub", "Mul", "Max", "Min", "Concat", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "LRN"),
    *("AveragePool", "GlobalAveragePool"),
}
# The same, but they only move values, and so keep their input's coding.
MOVERS = {"MaxPool", "GlobalMaxPool", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice"}
# A backend applies these in the same step as the operator before them.
CLAMPS = {"Relu", "Clip"}
# Their results depend on their input's dimensions, and not on its values.
DIMENSION_READERS = {"Shape", "Size"}
# Their float inputs are scales, counts or mere examples of a type, or their results are not plain tensors.
KEEP_FLOAT32 = {
    *("Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "Range", "OneHot", "Optional"),
    *("If", "Loop", "Scan", "SequenceConstruct", "SequenceInsert", "SequenceMap", "SplitToSequence", "BitCast"),
}
# The lookups of ai.foxfire, each with the operator that does the same in a fused table.
FUSED_LOOKUPS = {
    "SparseLengthsSum": "FusedRowwiseQuantizedSparseLengthsSum",
    "SparseLengthsWeightedSum": "FusedRowwiseQuantizedSparseLengthsWeightedSum",
    "EmbeddingBag": "EmbeddingBagByteRowwiseOffsets",
}
# Operators of ai.foxfire whose float inputs and result all have one type.
OWN_OF_ONE_TYPE = {*FUSED_LOOKUPS, "BatchedPairwiseDotProduct", "FullyConnected"}


def channel_axis(product: ir.Node, index: int, rank: int) -> int | None:
    """The axis of a product's operand that has a position for each of the result's channels, if one has."""
    attributes = product.attributes
    if product.op_type in MATRIX_PRODUCTS:
        if rank != 2:
            return None
        return 1 - attributes.get_int("transB", 0) if index else attributes.get_int("transA", 0)
    if product.op_type == "ConvTranspose":
        return 1 if attributes.get_int("group", 1) == 1 else None
    return 0
