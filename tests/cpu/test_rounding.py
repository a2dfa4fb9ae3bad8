"""precision=fast: products and convolutions in scaled 16-bit integers."""

import numpy as np
import pytest

import foxfire
from foxfire import Status
from foxfire.report import ROUNDED
from tests.support.cpu import OTHER_TARGETS, Compiled, assert_compiles, normal
from tests.support.graphs import node_model, parse_model, refused, run_model

# Of the largest result. bfloat16 would be off by about 3e-3.
ERROR = 5e-4

# The operator, the shapes of its inputs, and its attributes.
PRODUCTS = {
    "one block": ("MatMul", [(13, 64), (64, 64)], {}),
    "odd sizes": ("MatMul", [(2, 7, 33), (33, 35)], {}),
    "a short last block": ("MatMul", [(5, 771), (771, 130)], {}),
    "many rows": ("MatMul", [(301, 272), (272, 40)], {}),
    "one row": ("MatMul", [(530,), (530, 97)], {}),
    "transposed": ("Gemm", [(38, 9), (45, 38), (9, 45)], {"transA": 1, "transB": 1, "alpha": 0.5}),
    "pointwise": ("Conv", [(2, 37, 7, 5), (70, 37, 1, 1), (70,)], {"strides": [2, 1]}),
    "padded": ("Conv", [(2, 35, 6, 7), (33, 35, 3, 2)], {"pads": [2, 1, 0, 3], "dilations": [2, 1]}),
    "deep taps": ("Conv", [(1, 290, 4, 3), (32, 290, 3, 3)], {"pads": [1, 1, 1, 1]}),
    "grouped": ("Conv", [(3, 66, 11), (70, 33, 4), (70,)], {"group": 2, "pads": [1, 2], "strides": [2]}),
}


def rounded(model, target):
    compiled = Compiled(model, target, precision="fast")
    assert any(verdict.reason == ROUNDED for verdict in compiled.assessment.verdicts.values())
    return compiled


def product(rng, op_type, shapes, attributes, dtype=np.float32):
    inputs = [normal(rng, *shape, dtype=dtype) for shape in shapes]
    return node_model(op_type, inputs, attributes, constants=(1, 2))


def by_weights(weights):
    return parse_model(f"g (float[N,{len(weights)}] x) => (y) {{ y = MatMul(x, w) }}", w=np.float32(weights))


@pytest.mark.parametrize("case", PRODUCTS.values(), ids=PRODUCTS)
def test_products_are_close(target, rng, case):
    model, feed = product(rng, *case)
    rounded(model, target).check(feed, ERROR)


def test_images_of_any_size(target, rng):
    model, feed = product(rng, *PRODUCTS["padded"])
    for axis in (0, 2, 3):
        model.graph.input[0].type.tensor_type.shape.dim[axis].dim_param = f"d{axis}"
    compiled, channels = rounded(model, target), feed["in0"].shape[1]
    for batch, height, width in ((1, 3, 3), (3, 30, 17), (0, 9, 9)):
        compiled.check({"in0": normal(rng, batch, channels, height, width)}, ERROR)


def test_a_residual_is_added_to_many_rows(target, rng):
    text = "g (float[N,40] x, float[N,70] r) => (y) { p = MatMul(x, w) s = Add(p, r) y = Relu(s) }"
    compiled = rounded(parse_model(text, w=normal(rng, 40, 70)), target)
    for rows in (1, 19, 301):
        compiled.check({"x": normal(rng, rows, 40), "r": normal(rng, rows, 70)}, ERROR)


def test_float16_weights_are_rounded_too(target, rng):
    weights = normal(rng, 70, 33, dtype=np.float16)
    model = parse_model("g (float[3,70] x) => (y) { f = Cast<to=1>(w) y = MatMul(x, f) }", w=weights)
    if target.converts_float16:
        rounded(model, target).check({"x": normal(rng, 3, 70)}, ERROR)


@pytest.mark.parametrize("depth", [32, 256, 1023])
def test_no_sum_overflows_at_any_magnitude(target, rng, depth):
    """A row that is parallel to a column makes the largest sum that there can be."""
    one_large, two_large = np.eye(depth)[3], np.eye(depth)[4] - np.eye(depth)[5]
    directions = np.stack([np.ones(depth), -np.ones(depth), one_large, two_large, *normal(rng, 28, depth)])
    compiled = rounded(by_weights(directions.T), target)
    for magnitude in (0, 1e-30, 1e-20, 1e-14, 1, 1e14, 1e20, 1e30):
        compiled.check({"x": np.float32(directions * magnitude)}, ERROR)


@pytest.mark.parametrize("case", ["odd sizes", "pointwise", "padded", "grouped"])
@pytest.mark.parametrize("other", [1e9, np.nan, np.inf])
def test_a_row_does_not_depend_on_the_others(target, rng, case, other):
    model, feed = product(rng, *PRODUCTS[case])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "N"
    compiled, x = rounded(model, target), feed["in0"]
    (alone,) = compiled.run({"in0": x[:1]})
    (together,) = compiled.run({"in0": np.concatenate([x * np.float32(other), x[:1]])})
    np.testing.assert_array_equal(together[-1:], alone)


@pytest.mark.parametrize("case", ["a short last block", "odd sizes", "padded"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_what_is_not_finite_reaches_just_the_outputs_that_read_it(target, rng, case, bad):
    model, feed = product(rng, *PRODUCTS[case])
    feed["in0"].flat[[0, -1]] = bad
    compiled = rounded(model, target)
    np.testing.assert_array_equal(np.isfinite(compiled.run(feed)), np.isfinite(compiled.expected(feed)))


def test_a_column_of_weights_does_not_depend_on_the_others(target, rng):
    weights, x = normal(rng, 40, 33), normal(rng, 3, 40)
    weights[:, :3] *= np.float32([0, 1e-20, 1e20])
    weights[7, 3], weights[8, 4] = np.nan, np.inf
    compiled = rounded(by_weights(weights), target)
    (got,), (expected,) = compiled.run({"x": x}), compiled.expected({"x": x})
    assert not np.isfinite(got[:, 3:5]).any()
    got, expected = (np.delete(each, [3, 4], 1) for each in (got, expected))
    assert (np.abs(got - expected) <= 10 * ERROR * np.abs(expected).max(0)).all()


@pytest.mark.slow
@pytest.mark.parametrize("other", OTHER_TARGETS, ids=lambda each: each.cpu)
def test_it_compiles_for_other_processors(other, rng):
    assert_compiles(product(rng, *PRODUCTS["padded"])[0], other, precision="fast")


def layers(rng):
    text = """g (float[N,256] x, bool c) => (y, z) {
        [wide] h = MatMul(x, w) [narrow] y = MatMul(h, v)
        [branch] z = If(c) <then_branch = t () => (float[] a) { a = MatMul(x, w) },
                            else_branch = e () => (float[] b) { b = Neg(x) }> }"""
    return parse_model(text, w=normal(rng, 256, 256), v=normal(rng, 256, 2))


def test_it_is_asked_for_and_reported(rng):
    model, feed = layers(rng), {"x": normal(rng, 3, 256), "c": np.array(True)}
    assert foxfire.check(model).rounded_nodes == ()
    assert foxfire.check(model, devices=["cpu:precision=exact"], precision="fast").rounded_nodes == ()
    expected = run_model(model, feed)[0]
    for asked in (
        {"precision": "fast"},
        {"devices": ["cpu:precision=Fast"]},
        {"devices": ["cpu:"], "precision": "fast"},
    ):
        with foxfire.Session(model, **asked) as session:
            assert session.report == foxfire.check(model, **asked)
            assert session.report.rounded_nodes == ("wide", "branch")
            assert 1e-5 < np.abs(session.run(None, feed)[0] - expected).max() / np.abs(expected).max() < ERROR


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"precision": "int8"}, "exact or fast"),
        ({"devices": ["cpu:precision=half"]}, "exact or fast"),
        ({"devices": ["interpreter:precision=fast"]}, "no option 'precision'"),
        ({"backend": "interpreter", "precision": "fast"}, "needs a cpu or cuda device"),
    ],
)
def test_a_precision_that_cannot_be_had_is_refused(rng, asked, words):
    with refused(Status.INVALID_PROPERTY, words):
        foxfire.Session(layers(rng), **asked)


@pytest.mark.parametrize(("also", "weights_kept"), [("z = Neg(r)", 0.5), ("i = Cast<to=7>(r) z = Gather(w, i)", 1.5)])
def test_an_input_without_a_plan_needs_no_copy_of_the_weights(rng, also, weights_kept):
    """The analysis assumes that the last entry of the new shape is not -1."""
    text = f"""g (float[L] x, float[M] n) => (y, z) <int64[1] two={{2}}> {{
        s = Shape(n) last = Sub(s, two) to = Concat<axis=0>(two, last) r = Reshape(x, to) y = MatMul(r, w) {also} }}"""
    weights = normal(rng, 301, 256)
    model, feed = parse_model(text, w=weights), {"x": np.abs(normal(rng, 602)), "n": normal(rng, 1)}
    with foxfire.Session(model, precision="fast") as session:
        (y, z), expected = session.run(None, feed), run_model(model, feed)
        assert session.report.memory_bytes == pytest.approx(weights_kept * weights.nbytes, rel=0.1)
    np.testing.assert_allclose(y, expected[0], atol=ERROR * np.abs(y).max())
    np.testing.assert_array_equal(z, expected[1])
