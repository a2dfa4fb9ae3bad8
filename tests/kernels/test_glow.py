"""The domain ai.foxfire. Expected values are worked out by hand or by plain loops over the definitions."""

import math
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

from foxfire import Status
from foxfire.operators.glow.tables import KINDS, fuse_table, unfuse_table
from tests.support.graphs import refused, run_node
from tests.support.oracle import assert_same, integers, normal


def typed(dtype):
    return lambda *values: np.array(values, dtype)


f16, f32, i8, u8, i32, i64 = map(typed, (np.float16, np.float32, np.int8, np.uint8, np.int32, np.int64))


def row(codes, layout, scale, offset):
    return list(bytes(codes) + struct.pack(layout, scale, offset))


def run(op_type, inputs, attributes=None, **options):
    return run_node(op_type, inputs, attributes, domain="ai.foxfire", **options)


TABLE = f32([1, 2], [10, 20], [100, 200])
FUSED = u8(row([1, 2], "<ff", 2, 1), row([0, 255], "<ff", 0.5, -1))  # [[3, 5], [-1, 126.5]]
NIBBLES = u8(row([0x21], "<ee", 2, 1), row([0xF0], "<ee", 0.5, -1))  # [[3, 5], [-1, 6.5]]
HALVES = f16(2048, 1, 1)  # In float16, 2048 + 1 is 2048.
# The operator, its inputs, its attributes, and its outputs.
CASES = {
    "an empty segment and an unread tail": (
        *("SparseLengthsSum", [TABLE, i64(2, 0, 1, 99), i32(2, 0, 1)], {}),
        f32([101, 202], [0, 0], [10, 20]),
    ),
    "float16 sums in float32": ("SparseLengthsSum", [HALVES, i32(0, 1, 2), i32(3)], {}, f16(2050)),
    "weights": ("SparseLengthsWeightedSum", [TABLE, f32(2, -1), i32(0, 1), i32(2)], {}, f32([-8, -16])),
    "codes are rounded once, and saturate": (
        *("SparseLengthsWeightedSum", [i8(3, 101), i8(1, 1, 9), i64(0, 0, 1), i32(2, 1)]),
        {"input_scale": 0.5, "input_offset": 1, "weights_scale": 0.25, "out_scale": 0.5, "out_offset": -3},
        i8(-2, 127),
    ),
    "rowwise codes": (
        *(
            "RowwiseQuantizedSparseLengthsWeightedSum",
            [u8([1, 2], [3, 4]), f32(2, 1), f32(1, -1), f32(1, 10), i64(0, 1), i32(2)],
        ),
        *({}, f32([23, 35])),
    ),
    "fused bytes": ("FusedRowwiseQuantizedSparseLengthsSum", [FUSED, i64(1, 0), i32(2)], {}, f32([2, 131.5])),
    "fused halves of bytes": (
        *("FusedRowwiseQuantizedSparseLengthsSum", [NIBBLES, i64(1, 0), i32(1, 1)], {"kind": "ui4fusedfp16"}),
        f16([-1, 6.5], [3, 5]),
    ),
    **{
        f"use_fp16_accumulation={flag}": (
            *(
                "FusedRowwiseQuantizedSparseLengthsWeightedSum",
                [u8(row([1], "<ff", 1, 0)), HALVES, i64(0, 0, 0), i32(3)],
            ),
            *({"use_fp16_accumulation": flag}, f16([total])),
        )
        for flag, total in ((0, 2050), (1, 2048))
    },
    "bags start at their first offset": (
        "EmbeddingBag",
        [TABLE, f32(9, 1, 2), i64(0, 1, 2), i64(1, 2)],
        {},
        f32([10, 20], [200, 400]),
    ),
    "offsets padded with zeros": (
        *("EmbeddingBag", [TABLE, f32(1, 1, 1), i64(0, 1, 2), i64(0, 2, 0, 3)], {"has_end_offset": 1}),
        f32([11, 22], [0, 0], [0, 0]),
    ),
    "the kind decides how scales are read": (
        *("EmbeddingBagByteRowwiseOffsets", [NIBBLES, f32(1, 2), i64(0, 1), i64(0)], {"kind": "ui4fusedfp16"}),
        f32([1, 18]),
    ),
    "ConvertFusedTable": (
        "ConvertFusedTable",
        [FUSED],
        {},
        u8(row([1, 2], "<ee", 2, 1), row([0, 255], "<ee", 0.5, -1)),
    ),
    "LengthsSum": ("LengthsSum", [TABLE, i32(1, 0, 2)], {}, f32([1, 2], [0, 0], [110, 220])),
    "LengthsToRanges": ("LengthsToRanges", [i32(1, 0, 3)], {}, i32([0, 1], [1, 0], [1, 3])),
    "LengthsRangeFill": ("LengthsRangeFill", [i32(2, 0, 3)], {"size": 6}, i32(0, 1, 0, 1, 2, 0)),
    "GatherRanges": (
        *("GatherRanges", [f32(1, 2, 3, 4, 5, 6), i64([[0, 1], [2, 2]], [[4, 1], [6, 0]])], {"maxOutputSize": 5}),
        *(f32(1, 3, 4, 5, 0), i64(3, 1)),
    ),
    "BatchOneHot": ("BatchOneHot", [i8([5, 0], [0, 3]), i32(1, 2), i8(5, 3, 0)], {}, i8([1, 0, 1], [0, 1, 0])),
    "SparseToDense adds": (
        "SparseToDense",
        [i32([2], [0], [2]), TABLE, f32(0, 0, 0)],
        {},
        f32([10, 20], [0, 0], [101, 202]),
    ),
    "SparseToDenseMask": (
        *(
            "SparseToDenseMask",
            [i64(7, 4, 7, 2), f32(1, 2, 3, 4), np.array(-1, np.float32), i32(3, 1)],
            {"mask": [7, 2]},
        ),
        f32([3, -1], [-1, 4]),
    ),
    "SparseToDenseMask of one example": (
        "SparseToDenseMask",
        [i64(2), TABLE[:1], f32(8, 9)],
        {"mask": [7, 2]},
        f32([8, 9], [1, 2]),
    ),
    "the order of pairs": (
        "BatchedPairwiseDotProduct",
        [f32([x, 0]) for x in (2, 3, 5, 7)],
        {},
        f32([6, 10, 15, 14, 21, 35]),
    ),
    "rowwise product, halves away from zero": (
        *("RowwiseQuantizedFullyConnected", [i8([2, 3]), i8([1, 2], [-3, 1]), f32(1, 0.5), i32(0, 1), i32(0, -3)]),
        *({"input_scale": 1.0, "input_offset": 1, "out_scale": 2.0, "bias_scale": 1.0}, i8([3, -3])),
    ),
    "IntLookupTable": (
        "IntLookupTable",
        [i8(-128, 0, 127), np.arange(127, -129, -1).astype(np.int8)],
        {},
        i8(127, -1, -128),
    ),
    "Quantize adds before it rounds": ("Quantize", [f32(0.5, 1.5, 999)], {"scale": 1.0, "offset": 1}, i8(2, 2, 127)),
    "Dequantize": ("Dequantize", [i8(-128, 3)], {"input_scale": 0.5, "input_offset": 1}, f32(-64.5, 1)),
    "RescaleQuantized": (
        "RescaleQuantized",
        [i8(10, 100)],
        {"input_scale": 1.0, "scale": 0.5, "offset": 1},
        i8(21, 127),
    ),
    "overlapping windows": (
        "AdaptiveAvgPool",
        [TABLE[None, :, :, None]],
        {"output_size": [2, 1]},
        f32([[[8.25]], [[82.5]]]),
    ),
    "pooled codes": ("AdaptiveAvgPool", [i8([[[2], [3]]])], {"output_size": [1, 1], "input_scale": 0.5}, i8([[[3]]])),
    "Flip": ("Flip", [TABLE], {"axis": 1}, f32([2, 1], [20, 10], [200, 100])),
    "InsertTensor": ("InsertTensor", [TABLE, f32([0])], {"start": [1, 1], "count": 2}, f32([1, 2], [10, 0], [100, 0])),
    "CrossEntropyLoss": ("CrossEntropyLoss", [f32([0.5, 0.5], [0.75, 0.25]), i64(0, 1)], {}, f32(math.log(8))),
    "FullyConnected": ("FullyConnected", [f32([[1], [1], [1]]), TABLE, f32(1, 0)], {}, f32([112, 222])),
    "BatchMatMul": ("BatchMatMul", [TABLE[None], f32([[1, 0, 1]])], {"trans_a": 1, "trans_b": 1}, f32([[101], [202]])),
    "BatchedAdd": ("BatchedAdd", [TABLE[:2], f32(1, -1)], {}, f32([2, 1], [11, 19])),
    "BatchBoxCox": ("BatchBoxCox", [f32([1, 2], [-9, 0]), f32(0, 2), f32(0, 1)], {}, f32([0, 4], [math.log(1e-6), 0])),
    "DotProduct of rows": ("DotProduct", [TABLE[:2], TABLE[:2]], {}, f32(5, 500)),
    "DotProduct of vectors": ("DotProduct", [f32(2, 3), f32(4, 5)], {}, f32(8, 15)),
    "ReplaceNaN": ("ReplaceNaN", [f32(np.nan, np.inf)], {"value": 3.0}, f32(3, np.inf)),
    "ExpandDims": ("ExpandDims", [f32(1, 2)], {"dims": [0, 2]}, f32([[1], [2]])),
    "large integers compare exactly": ("CmpLTE", [i64(2**40 + 1, 2**40), i64(2**40)], {}, np.array([False, True])),
    "Select": ("Select", [np.array([True, False]), i32(1, 2), i32(3, 4)], {}, i32(1, 4)),
    "Modulo": ("Modulo", [i64(-7, 7)], {"divisor": 3}, i64(-1, 1)),
    "Modulo with the divisor's sign": ("Modulo", [i64(-7, 7)], {"divisor": 3, "sign_follow_divisor": 1}, i64(2, 1)),
    "the last write wins": ("ScatterData", [f32(0, 0), i64([1], [1]), f32(3, 4)], {}, f32(0, 4)),
    "cumulative writes": ("ScatterData", [TABLE[:1], i64([0, 1], [0, 1]), f32(3, 4)], {"cumulative": 1}, f32([1, 9])),
}


@pytest.mark.parametrize("name", CASES)
def test_cases(backend, name):
    op_type, inputs, attributes, *expected = CASES[name]
    assert_same(run(op_type, inputs, attributes, outputs=len(expected), backend=backend), expected, 1e-6)


def test_the_bytes_of_a_fused_table():
    table = f32([1, 3.5, 511, 1], [4, 4, 4, 4])
    assert fuse_table(table).tolist() == [row([0, 1, 255, 0], "<ff", 2, 1), row([0] * 4, "<ff", 1, 4)]
    assert fuse_table(f32([1, 2, 31, 6]), "ui4fusedfp16").tolist() == [row([0x10, 0x3F], "<ee", 2, 1)]


@pytest.mark.parametrize("kind", KINDS)
def test_fusing_loses_half_a_step(kind):
    table = normal(20, 16)
    step = np.ptp(table, axis=1, keepdims=True) / (2 ** KINDS[kind].bits - 1)
    assert (np.abs(unfuse_table(fuse_table(table, kind), kind) - table) <= step / 2 + 4e-3).all()


def away(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


@pytest.mark.parametrize(
    ("pads", "ends"), [([1, 0, 0, 2], [(1, 0), (0, 2)]), ([1, 0, 0, 2, 1, 1], [(1, 0), (0, 2), (1, 1)])]
)
def test_channelwise_convolution(pads, ends):
    rank = len(ends)
    x, filters = integers(256, 1, *[3] * rank, 4).astype(np.int8), integers(256, 6, *[2] * rank, 2).astype(np.int8)
    bias, scales, offsets = integers(9000, 6, dtype=np.int32), np.abs(normal(6)) / 64, integers(9, 6, dtype=np.int32)
    attributes = {"input_scale": 0.25, "input_offset": 3, "out_scale": 2.0, "out_offset": -5, "group": 2, "pads": pads}
    (got,) = run(
        "ChannelwiseQuantizedConvolution", [x, filters, bias, scales, offsets, scales / 3, offsets * 2], attributes
    )
    padded = np.pad(x[0].astype(int) - 3, [*ends, (0, 0)])
    expected = np.zeros([*(size - 1 for size in padded.shape[:-1]), 6], np.int8)
    for *place, c in np.ndindex(expected.shape):
        window = padded[*(slice(at, at + 2) for at in place), c // 3 * 2 : c // 3 * 2 + 2]
        step = 0.25 * float(scales[c])
        total = (window * (filters[c].astype(int) - offsets[c])).sum()
        total += away((bias[c] - 2 * offsets[c]) * float(scales[c] / 3) / step)
        expected[*place, c] = np.clip(away(total * step / 2 - 5), -128, 127)
    assert_same(got[0], expected)


@pytest.mark.parametrize("squared", [0, 1])
def test_audio_spectrogram(squared):
    samples, n = normal(1, 14), np.arange(6)
    (got,) = run("AudioSpectrogram", [samples], {"window_size": 6, "stride": 4, "magnitude_squared": squared})
    windowed = [samples[0, start : start + 6] * (0.5 - 0.5 * np.cos(2 * np.pi * n / 6)) for start in (0, 4, 8)]
    expected = [[abs(frame @ np.exp(-2j * np.pi * k * n / 8)) ** (1 + squared) for k in range(5)] for frame in windowed]
    assert_same(got, f32(*expected))


def test_mfcc():
    def mel(hertz):
        return 1127 * math.log(1 + hertz / 700)

    power, width, spacing = np.square(normal(2, 33)) * [[1], [0]], 125, (mel(3000) - mel(200)) / 6
    attributes = {"sample_rate": 8000.0, "lower_frequency_limit": 200.0, "upper_frequency_limit": 3000.0}
    (got,) = run("MFCC", [f32(*power)], attributes | {"filterbank_channel_count": 5, "dct_coefficient_count": 3})
    for frame, coefficients in zip(power, got, strict=True):
        weights = [
            [max(0, 1 - abs((mel(k * width) - mel(200)) / spacing - m - 1)) for k in range(3, 25)] for m in range(5)
        ]
        logs = [math.log(energy or 1.17549435e-38) for energy in weights @ np.sqrt(frame[3:25])]
        sums = [sum(e * math.cos(math.pi * c * (m + 0.5) / 5) for m, e in enumerate(logs)) for c in range(3)]
        assert_same(coefficients, f32(*sums) * math.sqrt(2 / 5))


BAD_VALUES = {
    "an index beyond the table": ("SparseLengthsSum", [TABLE, i64(3), i32(1)], {}),
    "a negative index": ("FusedRowwiseQuantizedSparseLengthsSum", [FUSED, i64(-1), i32(1)], {}),
    "a negative length": ("SparseLengthsSum", [TABLE, i64(0, 0), i32(2, -1)], {}),
    "lengths beyond the indices": ("SparseLengthsSum", [TABLE, i64(0), i32(1, 1)], {}),
    "lengths whose sum wraps": ("SparseLengthsSum", [TABLE, i64(0), i32(2**31 - 1, 2**31 - 1, 3)], {}),
    "an offset beyond the indices": ("EmbeddingBag", [TABLE, f32(1), i64(0), i64(0, 2)], {}),
    "lengths short of the rows": ("LengthsSum", [TABLE, i32(2)], {}),
    "starts beyond int32": ("LengthsToRanges", [i32(2**31 - 1, 1, 1)], {}),
    "a fill that overflows": ("LengthsRangeFill", [i32(2, 2)], {"size": 3}),
    "a range beyond the data": ("GatherRanges", [f32(1, 2), i32([[1, 2]])], {"maxOutputSize": 9}),
    "ranges that overflow": ("GatherRanges", [f32(1, 2), i32([[0, 2]])], {"maxOutputSize": 1}),
    "features without values": ("BatchOneHot", [f32([1]), i32(2), f32(1)], {}),
    "a row beyond the dense tensor": ("SparseToDense", [i64(1), f32(1), f32(0)], {}),
    "a mask's lengths": ("SparseToDenseMask", [i64(1), f32([1]), f32(0), i32(2)], {"mask": [1]}),
    "a scattered index": ("ScatterData", [f32(0), i64([-1]), f32(3)], {}),
    "a label": ("CrossEntropyLoss", [f32([1]), i64(1)], {}),
    "a divisor of zero": ("Modulo", [i64(1)], {"divisor": 0}),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes"), BAD_VALUES.values(), ids=BAD_VALUES)
def test_bad_values(backend, op_type, inputs, attributes):
    with refused(Status.INVALID_VALUE, "'node'"):
        run(op_type, inputs, attributes, backend=backend)


def test_indices_of_the_wrong_type(backend):
    with refused(Status.MISMATCHING_DATATYPE, "Indices", "float32"):
        run("SparseLengthsSum", [TABLE, f32(0), i32(1)], backend=backend)


def test_a_later_version_of_the_domain():
    with refused(Status.UNSUPPORTED_VERSION, "ai.foxfire"):
        run("Flip", [TABLE], opset=2)


def test_the_example(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/recommendation.py"))
    printed = capsys.readouterr().out
    assert printed.startswith("One device: ")
    assert all(f"on cpu{index}, native" in printed for index in range(3))
