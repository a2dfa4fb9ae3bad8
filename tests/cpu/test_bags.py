"""The native table lookups, against the interpreter."""

import numpy as np
import pytest
from onnx import helper

from foxfire import Status
from foxfire.operators.glow.tables import KINDS, fuse_table
from tests.support.cpu import Compiled, codes, normal, spoiled
from tests.support.graphs import make_model, node_model, refused

ROWS = 23


def lookup(target, op_type, tables, weights, index_type=np.int64, **attributes):
    """The compiled node, and the function from indices and bags to its feed. `weights` is a type or None."""
    examples = [*tables, *[np.zeros(1, each) if each else None for each in weights], *[np.zeros(1, index_type)] * 2]
    model, feed = node_model(
        op_type, examples, attributes, domain="ai.foxfire", constants=range(len(tables)), dynamic=True
    )

    def make_feed(rng, indices, bags):
        factors = [normal(rng, len(indices), dtype=each) for each in weights if each]
        return dict(zip(feed, [*factors, np.array(indices, index_type), np.array(bags, index_type)], strict=True))

    return Compiled(model, target), make_feed


def check_random_bags(rng, compiled, make_feed, by_offsets=False):
    """Empty bags, no bags, an unread tail of bad indices, and enough work for several chunks."""
    for count in (0, 1, 7, 400):
        lengths = rng.integers(0, 9, count)
        indices = [*rng.integers(0, ROWS, lengths.sum()), *[-5] * (not by_offsets)]
        compiled.check(make_feed(rng, indices, np.append(0, lengths.cumsum()) if by_offsets else lengths))


def skip_without_float16(target, *dtypes):
    if np.float16 in dtypes and not target.converts_float16:
        pytest.skip("this processor emulates float16")


@pytest.mark.parametrize(
    ("op_type", "dtype", "entry"),
    [
        ("SparseLengthsSum", np.float32, ()),
        ("SparseLengthsSum", np.float32, (7, 77)),
        ("SparseLengthsWeightedSum", np.float16, (19,)),
        ("SparseLengthsWeightedSum", np.float64, (131,)),
        ("EmbeddingBag", np.float32, (64,)),
    ],
)
def test_float_tables(target, rng, op_type, dtype, entry):
    skip_without_float16(target, dtype)
    table, weights = spoiled(rng, normal(rng, ROWS, *entry, dtype=dtype)), [dtype] * (op_type != "SparseLengthsSum")
    check_random_bags(rng, *lookup(target, op_type, [table], weights), by_offsets=op_type == "EmbeddingBag")


@pytest.mark.parametrize(("kind", "columns"), list(zip(KINDS, (33, 1, 2, 278), strict=True)))
def test_fused_tables(target, rng, kind, columns):
    skip_without_float16(target, KINDS[kind].real)
    tables, options = [fuse_table(normal(rng, ROWS, columns), kind)], {"kind": kind, "use_fp16_accumulation": 1}
    check_random_bags(rng, *lookup(target, "FusedRowwiseQuantizedSparseLengthsSum", tables, [], np.int32, **options))
    bags = lookup(target, "EmbeddingBagByteRowwiseOffsets", tables, [np.float32], kind=kind, has_end_offset=1)
    check_random_bags(rng, *bags, by_offsets=True)


@pytest.mark.parametrize(("real", "weights"), [(np.float32, None), (np.float16, np.float16)])
def test_rowwise_tables(target, rng, real, weights):
    skip_without_float16(target, real)
    tables = [codes(rng, np.uint8, ROWS, 3, 7), normal(rng, ROWS, dtype=real) / 99, normal(rng, ROWS, dtype=real)]
    check_random_bags(rng, *lookup(target, "RowwiseQuantizedSparseLengthsWeightedSum", tables, [weights]))


@pytest.mark.parametrize("has_end_offset", [0, 1])
def test_any_offsets(target, rng, has_end_offset):
    compiled, make_feed = lookup(target, "EmbeddingBag", [normal(rng, ROWS, 5)], [None], has_end_offset=has_end_offset)
    for _ in range(30):
        offsets = [*np.sort(rng.integers(0, 10, 3)), *rng.integers(0, 10, rng.integers(3))]
        compiled.check(make_feed(rng, rng.integers(0, ROWS, 9), offsets))


@pytest.mark.parametrize("op_type", ["SparseLengthsWeightedSum", "EmbeddingBag"])
def test_bad_indices_and_bags(target, rng, op_type):
    compiled, make_feed = lookup(target, op_type, [normal(rng, ROWS, 5)], [None])
    bags = [0, 1] if op_type == "EmbeddingBag" else [1, 1]
    for index in (ROWS, -1, 2**62, -(2**63)):
        with refused(Status.INVALID_VALUE, "'node'", f"index {index} "):
            compiled.run(make_feed(rng, [0, index], bags))
    for bags in ([3], [1, -1], [2**63 - 1, 2**63 - 1, 3]):
        with refused(Status.INVALID_VALUE, "'node'"):
            compiled.run(make_feed(rng, [0, 1], bags))


def gather_and_sum(table, rank, axes, keepdims=0):
    nodes = [
        helper.make_node("Gather", ["table", "indices"], ["rows"], "gather"),
        helper.make_node("ReduceSum", ["rows", "axes"], ["y"], "sum", keepdims=keepdims),
    ]
    indices = np.zeros([1] * rank, np.int64)
    return make_model(nodes, {"indices": indices}, ["y"], {"table": table, "axes": np.array(axes)}, dynamic=True)


@pytest.mark.parametrize(
    ("entry", "rank", "axes", "keepdims"),
    [((37,), 2, [1], 0), ((3, 5), 3, [-3, 1], 1), ((), 1, [0], 0), ((4,), 2, [0], 0), ((4,), 2, [1, 2], 0)],
)
def test_gather_and_sum(target, rng, entry, rank, axes, keepdims):
    compiled = Compiled(gather_and_sum(spoiled(rng, normal(rng, ROWS, *entry)), rank, axes, keepdims), target)
    for shape in ((300, 11, 2), (1, 1, 1), (0, 3, 2), (3, 0, 2)):
        compiled.check({"indices": rng.integers(-ROWS, ROWS, shape[:rank])})
    for index in (ROWS, -ROWS - 1):
        with refused(Status.INVALID_VALUE, "'gather'", f"index {index} "):
            compiled.run({"indices": np.full([2] * rank, index)})


def test_a_long_bag_does_not_drift(target):
    compiled = Compiled(gather_and_sum(np.full((ROWS, 5), 0.1, np.float32), 2, [1], 0), target)
    (sums,) = compiled.run({"indices": np.zeros((2, 300_001), np.int64)})
    np.testing.assert_allclose(sums, np.full((2, 5), 30_000.1), rtol=2e-5)
