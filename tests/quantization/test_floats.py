import numpy as np
import onnx
import pytest

from foxfire.quantization import convert
from foxfire_server.checking.comparison import relative_error
from foxfire_server.demo import MODEL, load_digits
from tests.support.graphs import parse_model, run_model

IMAGES = load_digits("held_out")[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("float16", 2e-3), ("bfloat16", 2e-2)])
def test_the_demo_classifier_at_half_the_size(backend, precision, tolerance):
    half, feed = convert(MODEL, precision), {"image": IMAGES}
    onnx.checker.check_model(half, full_check=True)
    assert half.ByteSize() < 0.55 * MODEL.stat().st_size
    assert 0 < relative_error(run_model(half, feed, backend), run_model(MODEL, feed)) < tolerance


def test_inputs_and_outputs_change_type_on_request(backend):
    (logits,) = run_model(convert(MODEL, convert_io=True), {"image": IMAGES.astype(np.float16)}, backend)
    assert logits.dtype == np.float16
    assert np.array_equal(logits.argmax(1), run_model(MODEL, {"image": IMAGES})[0].argmax(1))


CASES = {
    "rounds to nearest even": ("y = Abs(x)", {"precision": "bfloat16"}, 1 + 3 / 256, 1 + 4 / 256),
    "overflows": ("y = Mul(x, x)", {}, 300, np.inf),
    "is clipped": ("y = Mul(x, x)", {"clip": True}, 300, 65504),
    "an excluded node": ("y = Mul(x, x)", {"exclude": ["Mul"]}, 300, 90000),
    "a mask stays finite": ("y = Mul(x, mask)", {}, 0, 0),
    "an epsilon stays above zero": ("d = Add(x, epsilon) y = Div(x, d)", {}, 0, 0),
    "dimensions are counted exactly": ("n = Size(x) f = Cast<to = 1>(n) y = Add(f, large)", {}, 0, 4097),
}


@pytest.mark.parametrize(("body", "options", "x", "y"), CASES.values(), ids=CASES)
def test_what_sixteen_bits_do(backend, body, options, x, y):
    constants = {"mask": np.float32(-1e30), "epsilon": np.float32(1e-12), "large": np.float32([4096])}
    model = parse_model(f"g (float[N] x) => (float[M] y) {{ {body} }}", **constants)
    assert run_model(convert(model, **options), {"x": np.float32([x])}, backend)[0].tolist() == [y]
