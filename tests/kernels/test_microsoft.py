"""The domain com.microsoft, node by node: the forms that test_runtime_tools.py cannot make its tools write."""

import numpy as np
import pytest

from foxfire import Status
from tests.support.graphs import node_model, refused, run_model, run_node
from tests.support.oracle import assert_node_matches, assert_same, integers, normal

MICROSOFT = "com.microsoft"


def int32(*values):
    return np.array(values, np.int32)


def codes(*shape, dtype=np.uint8):
    return integers(256, *shape).astype(dtype)


def scale(value):
    return np.array(value, np.float32)


X, HEADS, ZERO = normal(2, 3, 32), {"num_heads": 2}, np.array(120, np.uint8)
PROJECTION = [X, normal(32, 96) / 5, normal(96)]
MASK, PAST = int32([1, 1, 1, 1, 0], [0, 1, 1, 1, 1]), normal(2, 2, 2, 2, 16)
KEYS, VALUES = normal(2, 5, 32), normal(2, 5, 32, seed=1)
ANGLES = [np.cos(normal(12, 8)), np.sin(normal(12, 8))]
GROUPS = {"num_heads": 4, "kv_num_heads": 2}
EMBEDDED = [int32([3, 0, 6]), int32([0, 1, 1])]
TEXTS = np.array([["Hello, wide  world", ""], ["žlutý kůň", "a-b c"]], object)
TOKENS = {"mark": 0, "mincharnum": 1, "pad_value": "#"}


def grouped(length, held, last_keys, total, *more):
    batch = len(last_keys)
    new = [normal(batch, length, 64), normal(batch, length, 32), normal(batch, length, 32, seed=1)]
    past = [normal(batch, 2, held, 16), normal(batch, 2, held, 16, seed=1)]
    return [*new, *past, int32(*last_keys), np.array(total, np.int32), *more]


def without_keys(inputs):
    return [inputs[0], inputs[1][:, :0], inputs[2][:, :0], *inputs[3:]]


def quantized_cache(bits, dtype):
    inputs = grouped(1, 5, [5, 2], 6, *[None] * 5, *np.abs(normal(2, 1, 2, 1, 16)) / 2**bits + 0.01)
    inputs[3:5] = codes(2, 2, 2, 5, 2 * bits, dtype=dtype)
    return inputs, GROUPS | {"kv_cache_bit_width": bits, "k_quant_type": "PER_CHANNEL", "v_quant_type": "PER_CHANNEL"}


# The operator, its inputs and attributes, and how many outputs it has.
NODES = {
    "FastGelu": ("FastGelu", [X, normal(32)], {}, 1),
    "QuickGelu": ("QuickGelu", [X], {}, 1),
    "FusedConv with a sum": (
        *("FusedConv", [normal(1, 2, 4, 4), normal(3, 2, 3, 3), normal(3), normal(1, 3, 2, 2)]),
        *({"activation": "HardSigmoid", "activation_params": [0.1, 0.4]}, 1),
    ),
    "FusedMatMul across batches": (
        *("FusedMatMul", [normal(4, 2, 3), normal(4, 2, 5)]),
        *({"transA": 1, "transBatchA": 1, "transBatchB": 1, "alpha": 0.5}, 1),
    ),
    "Attention over lengths": ("Attention", [*PROJECTION, int32(3, 2)], HEADS, 1),
    "Attention padded on the left": ("Attention", [*PROJECTION, int32(3, 3, 0, 1)], HEADS | {"scale": 0.1}, 1),
    "Attention with a past": ("Attention", [*PROJECTION, MASK, PAST], HEADS | {"unidirectional": 1}, 2),
    "Attention with a bias": ("Attention", [*PROJECTION, None, None, normal(1, 2, 3, 3)], HEADS, 1),
    "Attention with wide values": ("Attention", PROJECTION, HEADS | {"qkv_hidden_sizes": [16, 16, 64]}, 1),
    "MultiHeadAttention across": ("MultiHeadAttention", [X, KEYS, VALUES, normal(96), MASK], HEADS, 1),
    "MultiHeadAttention over a cache": ("MultiHeadAttention", [X, *PAST, normal(96)], HEADS, 1),
    "MultiHeadAttention with a past": (
        *("MultiHeadAttention", [X, X * 2, -X, None, None, normal(2, 1, 3, 5), *PAST]),
        *(HEADS | {"unidirectional": 1}, 3),
    ),
    "RotaryEmbedding from an offset": ("RotaryEmbedding", [X, np.array([4]), *ANGLES], {"interleaved": 1}, 1),
    "RotaryEmbedding in part": (
        *("RotaryEmbedding", [normal(2, 2, 3, 24), integers(12, 2, 3), *ANGLES]),
        *(HEADS | {"rotary_embedding_dim": 16}, 1),
    ),
    "GroupQueryAttention of a prompt": ("GroupQueryAttention", grouped(4, 0, [3, 3], 4), GROUPS, 3),
    "GroupQueryAttention of a token": (
        *("GroupQueryAttention", grouped(1, 5, [5, 2], 6, *ANGLES)),
        *(GROUPS | {"do_rotary": 1, "softcap": 2.0}, 3),
    ),
    "GroupQueryAttention in a window": (
        *("GroupQueryAttention", grouped(3, 5, [7], 8, *ANGLES, integers(12, 1, 3), normal(1, 4, 3, 8), normal(4))),
        *(GROUPS | {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 3}, 3),
    ),
    "GroupQueryAttention, packed, in a long buffer": (
        *("GroupQueryAttention", [normal(2, 1, 128), None, None, *grouped(1, 9, [5, 2], 6)[3:]]),
        *(GROUPS | {"smooth_softmax": 1, "scale": 0.5}, 3),
    ),
    "GroupQueryAttention of a prompt with positions": (
        *("GroupQueryAttention", grouped(4, 0, [3, 3], 4, *ANGLES, integers(6, 2, 4))),
        *(GROUPS | {"do_rotary": 1}, 3),
    ),
    "GroupQueryAttention of a token, on another layer's cache": (
        *("GroupQueryAttention", without_keys(grouped(1, 9, [5, 2], 6, *ANGLES))),
        *(GROUPS | {"do_rotary": 1}, 3),
    ),
    "GroupQueryAttention of a prompt, on another layer's cache": (
        *("GroupQueryAttention", without_keys(grouped(4, 4, [3, 3], 4))),
        *(GROUPS | {"local_window_size": 2}, 3),
    ),
    "GroupQueryAttention of whole chunks": (
        *("GroupQueryAttention", grouped(2, 9, [5, 2], 9, *ANGLES, *[None] * 7, int32(2, 2))),
        *(GROUPS | {"do_rotary": 1}, 3),
    ),
    "GroupQueryAttention in a window-sized cache": (
        *("GroupQueryAttention", grouped(2, 3, [8], 9, *ANGLES)),
        *(GROUPS | {"do_rotary": 1, "local_window_size": 3, "sliding_window_cache": 1}, 3),
    ),
    "GroupQueryAttention in 8 bits": ("GroupQueryAttention", *quantized_cache(8, np.int8), 3),
    "GroupQueryAttention in 4 bits": ("GroupQueryAttention", *quantized_cache(4, np.uint8), 3),
    "MultiHeadAttention of beams in a fixed cache": (
        "MultiHeadAttention",
        [X[:, :1], X[:, 1:2], X[:, 2:], *[None] * 3, *normal(2, 2, 2, 4, 16), int32(3), int32([[1, 0, 1, 0]] * 2)],
        *(HEADS, 3),
    ),
    "MoE": (
        *("MoE", [X, normal(6, 4), normal(4, 16, 32), normal(4, 16), normal(4, 32, 16), normal(4, 32)]),
        *({"k": 2, "activation_type": "gelu"}, 1),
    ),
    "QMoE": (
        "QMoE",
        [X, normal(6, 4), codes(4, 64, 16), normal(4, 64, 2) / 9, None, codes(4, 32, 16), normal(4, 32, 2) / 9],
        {"k": 2, "normalize_routing_weights": 1, "block_size": 16}
        | {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 2.0, "activation_beta": 1.0},
        1,
    ),
    "CausalConvWithState, channels last": (
        *("CausalConvWithState", [X, normal(32, 1, 3), normal(32), normal(2, 2, 32)], {"channels_last": 1}, 2),
    ),
    "Inverse": ("Inverse", [normal(2, 3, 3)], {}, 1),
    **{
        f"CropAndResize, {mode}": (
            *("CropAndResize", [normal(2, 2, 5, 6), normal(6, 4) / 3 + 0.5, int32(0, 1, 1, 0, 1, 0), int32(4, 3)]),
            *({"mode": mode, "extrapolation_value": 7.0}, 1),
        )
        for mode in ("bilinear", "nearest")
    },
    "EmbedLayerNormalization": (
        "EmbedLayerNormalization",
        [
            *EMBEDDED,
            normal(7, 8),
            normal(5, 8),
            normal(2, 8),
            normal(8),
            normal(8, seed=1),
            int32([1, 1, 0]),
            int32([4, 2, 2]),
        ],
        *({}, 3),
    ),
    "QEmbedLayerNormalization": (
        "QEmbedLayerNormalization",
        [
            *EMBEDDED,
            codes(7, 8),
            codes(5, 8),
            codes(2, 8),
            codes(8),
            codes(8),
            int32([1, 1, 0]),
            *[scale(0.02)] * 5,
            *[ZERO] * 5,
        ],
        *({}, 2),
    ),
    "QAttention": (
        "QAttention",
        [codes(2, 3, 32), codes(32, 96), normal(96), scale(0.01), scale(0.002), int32(3, 2), ZERO, ZERO],
        HEADS,
        1,
    ),
    "QGemm to float": (
        "QGemm",
        [codes(4, 3), scale(0.1), ZERO, codes(5, 4), normal(5), codes(5), integers(999, 5, dtype=np.int32)],
        *({"transA": 1, "transB": 1, "alpha": 0.5}, 1),
    ),
    "NhwcMaxPool": ("NhwcMaxPool", [codes(1, 5, 6, 3)], {"kernel_shape": [2, 3], "pads": [1, 0, 0, 1]}, 1),
    "QLinearWhere": (
        "QLinearWhere",
        [normal(3, 1) > 0, codes(3, 4), scale(0.11), ZERO, codes(4), scale(0.23), ZERO, scale(0.171), ZERO],
        *({}, 1),
    ),
    **{
        f"MatMulNBits of {bits} bits": (
            *(
                "MatMulNBits",
                [normal(2, 3, 40), codes(5, 3, 2 * bits), normal(5, 3), codes(5, -(-3 * bits // 8)), None, normal(5)],
            ),
            *({"K": 40, "N": 5, "bits": bits, "block_size": 16}, 1),
        )
        for bits in (2, 4, 8)
    },
    "MatMulNBits with float zeros and groups": (
        *("MatMulNBits", [X, codes(5, 2, 8), normal(5, 2), normal(5, 2, seed=1), integers(2, 32, dtype=np.int32)]),
        *({"K": 32, "N": 5, "bits": 4, "block_size": 16}, 1),
    ),
    "GatherBlockQuantized": (
        *("GatherBlockQuantized", [codes(6, 24), np.array([[5, -2]]), normal(6, 3), codes(6, 2)]),
        *({"block_size": 16}, 1),
    ),
    "Tokenizer by separators": ("Tokenizer", [TEXTS], TOKENS | {"separators": [" +", "[,-]"], "mark": 1}, 1),
    "Tokenizer by expression": ("Tokenizer", [TEXTS[1]], TOKENS | {"tokenexp": "a|a-b|\\pL+", "mincharnum": 3}, 1),
    "Tokenizer by character": ("Tokenizer", [TEXTS], TOKENS | {"separators": [""]}, 1),
    "MurmurHash3 of strings": ("MurmurHash3", [TEXTS], {"seed": 42, "positive": 0}, 1),
    "MurmurHash3 of numbers": ("MurmurHash3", [integers(2**40, 5)], {}, 1),
    "CDist": ("CDist", [normal(3, 4), normal(5, 4)], {"metric": "euclidean"}, 1),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "outputs"), NODES.values(), ids=NODES)
def test_nodes(backend, op_type, inputs, attributes, outputs):
    assert_node_matches(op_type, inputs, attributes, domain=MICROSOFT, outputs=outputs, backend=backend, tolerance=2e-5)


@pytest.mark.parametrize("op_type", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_the_sum_of_a_skip_connection(backend, op_type):
    vectors = [normal(32, seed=seed) for seed in range(3 - ("Simplified" in op_type))]
    model, feed = node_model(op_type, [X, normal(3, 32), *vectors], domain=MICROSOFT, outputs=4)
    model.graph.node[0].output[1:3] = ["", ""]
    del model.graph.output[1:3]
    assert_same(run_model(model, feed, backend), run_model(model, feed, "oracle"))


def test_packed_heads():
    parts = [X, X * 2, -X]
    packed = np.stack([each.reshape(2, 3, 2, 16) for each in parts], 3)
    expected = run_node("MultiHeadAttention", parts, HEADS, domain=MICROSOFT, backend="oracle")
    for inputs in ([packed], [X, packed[:, :, :, 1:]]):
        assert_same(run_node("MultiHeadAttention", inputs, HEADS, domain=MICROSOFT), expected)


def test_a_quantized_lookup_gives_zeros_out_of_range(backend):
    inputs = [np.full((2, 8), 0xAA, np.uint8), np.array([-3, -2, 1, 2]), np.float32([[1], [3]])]
    (y,) = run_node("GatherBlockQuantized", inputs, {"block_size": 16}, domain=MICROSOFT, backend=backend)
    assert_same(y, np.float32([[0], [2], [6], [0]]).repeat(16, 1))


REFUSALS = {
    "a past longer than its cache": ("GroupQueryAttention", grouped(1, 2, [5], 6), GROUPS, Status.INVALID_VALUE),
    "a vast cache": ("GroupQueryAttention", grouped(1, 2, [2], 2**31 - 1), GROUPS, Status.NO_SYSTEM_MEMORY),
    "heads that do not divide": ("Attention", PROJECTION, {"num_heads": 5}, Status.MISMATCHING_SHAPE),
    "an unknown word": (
        *("EmbedLayerNormalization", [EMBEDDED[0], None, normal(6, 8), normal(5, 8), None, normal(8), normal(8)], {}),
        Status.INVALID_VALUE,
    ),
    "too few blocks": (
        "MatMulNBits",
        [X, codes(5, 1, 8), normal(5)],
        {"K": 32, "N": 5, "block_size": 16},
        Status.MISMATCHING_SHAPE,
    ),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "status"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(backend, op_type, inputs, attributes, status):
    with refused(status, "'node'"):
        run_node(op_type, inputs, attributes, domain=MICROSOFT, backend=backend)
