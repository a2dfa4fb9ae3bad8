import io

import numpy as np
import pytest
from PIL import Image

from foxfire import Status
from tests.support.graphs import parse_model, refused, run_model, run_node
from tests.support.oracle import assert_node_matches, integers

COUNT = 40_000
ONES = np.ones(COUNT, np.float32)
# The operator, its inputs and attributes, and the mean and standard deviation of its output.
DISTRIBUTIONS = {
    "RandomNormal": ([], {"shape": [COUNT], "mean": 3.0, "scale": 2.0}, 3, 2),
    "RandomNormalLike": ([ONES], {}, 0, 1),
    "RandomUniform": ([], {"shape": [COUNT], "low": -1.0, "high": 5.0}, 2, 3**0.5),
    "RandomUniformLike": ([ONES], {}, 0.5, 12**-0.5),
    "Bernoulli": ([ONES * 0.2], {}, 0.2, 0.4),
    "Multinomial": ([np.array([[0, -np.inf, np.log(4)]] * 4, np.float32)], {"sample_size": COUNT // 4}, 1.6, 0.8),
}


@pytest.mark.parametrize("op_type", DISTRIBUTIONS)
def test_distributions(backend, op_type):
    inputs, attributes, mean, deviation = DISTRIBUTIONS[op_type]
    first, again, other = (
        run_node(op_type, inputs, attributes | {"seed": seed}, backend=backend)[0] for seed in (1.0, 1.0, 1.5)
    )
    assert first.size == COUNT
    assert first.dtype == (np.int32 if op_type == "Multinomial" else np.float32)
    np.testing.assert_allclose([first.mean(), first.std()], [mean, deviation], atol=0.03 * deviation)
    assert (first == again).all()
    assert (first != other).any()


def test_unseeded_twins_are_independent(backend):
    model = parse_model("g (float[N] p) => (a, b) { a = Bernoulli(p) \n b = Bernoulli(p) }")
    a, b = run_model(model, {"p": ONES / 2}, backend)
    assert (a != b).any()


def test_a_narrow_uniform_stays_below_its_upper_end():
    (y,) = run_node("RandomUniform", [], {"shape": [COUNT], "dtype": 10, "seed": 0.0})
    assert y.max() < 1


@pytest.mark.parametrize(("opset", "mask_type"), [(6, np.float32), (7, np.float32), (10, bool), (13, bool)])
def test_dropout_at_inference(backend, opset, mask_type):
    y, mask = run_node("Dropout", [ONES[:3]], opset=opset, outputs=2, backend=backend)
    np.testing.assert_array_equal(y, ONES[:3], strict=True)
    np.testing.assert_array_equal(mask, np.ones(3, mask_type), strict=True)


def strings(*values):
    return np.array(values, object)


def test_strings_keep_their_bytes(backend):
    (joined,) = run_node("StringConcat", [strings("abc\0", "ž", ""), np.array("\0", object)], backend=backend)
    assert joined.tolist() == ["abc\0\0", "ž\0", "\0"]
    parts, counts = run_node("StringSplit", [strings("a\0,ž", "")], {"delimiter": ","}, outputs=2, backend=backend)
    assert (parts.tolist(), counts.tolist()) == ([["a\0", "ž"], ["", ""]], [2, 1])


def test_a_pattern_that_backtracks_elsewhere():
    (y,) = run_node("RegexFullMatch", [strings("a" * 5000 + "b", "aa")], {"pattern": "(a+)+"})
    assert y.tolist() == [False, True]


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_skipping_grams(mode):
    pool = [0, 2, 3, 0, 1, 1, 0, 2, 2, 0, 1, 2, 3, 3, 3]
    attributes = {"mode": mode, "min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 3, "pool_int64s": pool}
    attributes |= {"ngram_counts": [0, 3, 9], "ngram_indexes": [7, 0, 3, 1, 2, 6, 5, 4], "weights": np.arange(1.0, 9)}
    assert_node_matches("TfIdfVectorizer", [integers(5, 6, 40)], attributes)


def test_a_damaged_image_is_empty():
    file = io.BytesIO()
    Image.fromarray(integers(256, 20, 30, 3, dtype=np.uint8)).save(file, "PNG")
    encoded = np.frombuffer(file.getvalue(), np.uint8)
    assert [run_node("ImageDecoder", [each])[0].shape for each in (encoded, encoded[:200], encoded[:0])] == [
        (20, 30, 3),
        (0, 0, 3),
        (0, 0, 3),
    ]


REFUSALS = {
    "a bad pattern": ("RegexFullMatch", [strings("a")], {"pattern": "(?<=a"}, Status.INVALID_MODEL),
    "a vast sample": ("RandomNormal", [], {"shape": [2**15, 2**15]}, Status.NO_SYSTEM_MEMORY),
    "no possible class": ("Multinomial", [np.full((1, 2), -np.inf, np.float32)], {}, Status.INVALID_VALUE),
    "dropping everything": ("Dropout", [ONES, np.array(1, np.float32), np.array(True)], {}, Status.INVALID_VALUE),
    "rows of words": ("StringNormalizer", [strings(["a"], ["b"])], {}, Status.MISMATCHING_SHAPE),
    "a header that promises a vast image": (
        *("ImageDecoder", [np.frombuffer(b"P6 100000 100000 255 ", np.uint8)], {}),
        Status.NO_SYSTEM_MEMORY,
    ),
}


@pytest.mark.parametrize(("op_type", "inputs", "attributes", "status"), REFUSALS.values(), ids=REFUSALS)
def test_refusals(op_type, inputs, attributes, status):
    with refused(status, "'node'"):
        run_node(op_type, inputs, attributes)


@pytest.mark.parametrize("pattern", ["[a-zA-Z0-9_]+", r"\b\w\w+\b", r"\w+", "[^ ,]+", r"\d", r"\.", " "])
@pytest.mark.parametrize("attribute", ["tokenexp", "separators"])
def test_a_plain_pattern_gives_the_tokens_that_it_does_in_a_group(pattern, attribute):
    texts = np.array(["It's 4.5 km_h,\n  žlutý kůň ٣ a", "", "..x"], object)

    def tokens(expression):
        attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"}
        attributes[attribute] = expression if attribute == "tokenexp" else [expression]
        return run_node("Tokenizer", [texts], attributes, domain="com.microsoft")[0].tolist()

    assert tokens(pattern) == tokens(f"(?:{pattern})")
