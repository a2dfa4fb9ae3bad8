"""Tiny encoders of text, written in the ways that exporters write them, and masks of every kind."""

import numpy as np

from foxfire import Trace
from tests.support.graphs import parse_model

VOCABULARY, POSITIONS, WIDTH = 20, 24, 8
_KEYS = "keys = Unsqueeze(real, middle)"
_ADDED = _KEYS + " gone = Sub(one, keys) added = Mul(gone, {})"
_SEEN = _KEYS + " seen = Cast<to=9>(keys)"
_DISTANCES = """column = Unsqueeze(steps, at1) signed = Sub(column, steps) apart = Abs(signed)"""
# What is computed once, and how a layer gets from its scores to their masked form.
MASKINGS = {
    "lowest": (_ADDED.format("lowest"), "masked@ = Add(scores@, added)"),
    "-10000": (_ADDED.format("low"), "masked@ = Add(added, scores@)"),
    "-inf": (_SEEN + " added = Where(seen, zero, minus_infinity)", "masked@ = Add(scores@, added)"),
    "filled": (_KEYS + " gone = Equal(keys, zero)", "masked@ = Where(gone, lowest, scores@)"),
    "filled with -10000": (_KEYS + " gone = Equal(keys, zero)", "masked@ = Where(gone, low, scores@)"),
    "relative": (
        f"{_ADDED.format('lowest')} {_DISTANCES} bias = Gather<axis=1>(biases, apart)",
        "biased@ = Add(scores@, bias) masked@ = Add(biased@, added)",
    ),
    "window": (
        f"{_SEEN} {_DISTANCES} near = Less(apart, three) both = And(seen, near)",
        "masked@ = Where(both, scores@, lowest)",
    ),
    "both ways": (
        _SEEN
        + " asks = Transpose<perm=[0,1,3,2]>(seen) both = And(seen, asks) added = Where(both, zero, minus_infinity)",
        "masked@ = Add(scores@, added)",
    ),
    "weak": (_ADDED.format("slightly"), "masked@ = Add(scores@, added)"),
    "inverted": (_KEYS + " added = Mul(keys, lowest)", "masked@ = Add(scores@, added)"),
    "none": ("", "masked@ = Identity(scores@)"),
}
_WEIGHTS = "weights = Unsqueeze(real, at2) "
# From `hidden` to `y`.
HEADS = {
    "first": "token = Gather<axis=1>(hidden, index0) y = MatMul(token, last)",
    "sliced": "token = Slice(hidden, at0, at1, at1) y = Squeeze(token, at1)",
    "final": "y = Gather<axis=1>(hidden, minus_one)",
    "mean": _WEIGHTS
    + """weighed = Mul(hidden, weights) total = ReduceSum<keepdims=0>(weighed, at1)
        count = ReduceSum<keepdims=0>(weights, at1) safe = Max(count, one) y = Div(total, safe)""",
    "max": _WEIGHTS
    + """counts = Cast<to=9>(weights) shown = Where(counts, hidden, low)
        y = ReduceMax<keepdims=0>(shown, at1)""",
    "product": "across = Unsqueeze(real, at1) total = MatMul(across, hidden) y = Squeeze(total, at1)",
    "unmasked mean": "y = ReduceMean<keepdims=0>(hidden, at1)",
    "leaky mean": _WEIGHTS
    + """raised = Add(weights, one) weighed = Mul(hidden, raised)
        y = ReduceSum<keepdims=0>(weighed, at1)""",
    "running sum": "sums = CumSum<reverse=1>(hidden, index1) y = Gather<axis=1>(sums, index0)",
}
# From `mixed@` to `fed@`.
FEEDS = {
    "plain": "fed@ = MatMul(mixed@, f@)",
    "flattened": """flat@ = Reshape(mixed@, as_rows) wide@ = Gemm(flat@, f@) sizes@ = Shape(mixed@)
        fed@ = Reshape(wide@, sizes@)""",
    "by row and position": """summary@ = ReduceMax(embedded, at1) shifted@ = Add(mixed@, summary@)
        turned@ = Mul(shifted@, placed) fed@ = MatMul(turned@, f@)""",
    "dynamically quantized": """codes@, scale@, offset@ = DynamicQuantizeLinear(mixed@)
        rounded@ = DequantizeLinear(codes@, scale@, offset@) fed@ = MatMul(rounded@, f@)""",
}
_LAYER = """
    q@ = MatMul(x@, wq@) qs@ = Reshape(q@, split) qh@ = Transpose<perm=[0,2,1,3]>(qs@)
    k@ = MatMul(x@, wk@) ks@ = Reshape(k@, split) kh@ = Transpose<perm=[0,2,3,1]>(ks@)
    v@ = MatMul(x@, wv@) vs@ = Reshape(v@, split) vh@ = Transpose<perm=[0,2,1,3]>(vs@)
    scores@ = MatMul(qh@, kh@) {masking} shares@ = Softmax(masked@) heads@ = MatMul(shares@, vh@)
    back@ = Transpose<perm=[0,2,1,3]>(heads@) mixed@ = Reshape(back@, joined) {feed}
    sum@ = Add(fed@, x@) {result} = LayerNormalization(sum@, gain)
"""
_NUMBERS = {"zero": 0, "one": 1, "slightly": -2, "low": -10000, "lowest": np.finfo(np.float32).min}
_INTEGERS = {
    "index0": 0,
    "index1": 1,
    "three": 3,
    "minus_one": -1,
    "at0": [0],
    "at1": [1],
    "at2": [2],
    "middle": [1, 2],
}


def encoder(masking="lowest", head="first", feed="plain", *, hidden=False, shape="N,L", width=WIDTH):
    """From `a` (ids) and `b` (a mask) to `y`, and with `hidden` to every position's vector too."""
    prepared, masked = MASKINGS[masking]
    layers = [_LAYER.format(masking=masked, feed=FEEDS[feed], result=each) for each in ("x1", "hidden")]
    text = f"""g (int64[{shape}] a, int64[{shape}] b) => (float[?,?] y{", float[?,?,?] hidden" * hidden}) {{
        real = Cast<to=1>(b) sizes = Shape(a) length = Gather(sizes, index1) steps = Range(index0, length, index1)
        words = Gather(table, a) placed = Gather(places, steps) embedded = Add(words, placed) x0 = Identity(embedded)
        {prepared} {layers[0].replace("@", "0")} {layers[1].replace("@", "1")} {HEADS[head]}
    }}"""
    return _with_weights(text, width)


def fused_encoder(mask):
    """As ONNX Runtime's optimiser writes BERT. Its attention takes the `mask` "raw", or "counted" for each row."""
    layer = """mixed@ = com.microsoft.Attention<num_heads=2>(x@, qkv@, qkv_bias, {mask}) fed@ = MatMul(mixed@, f@)
        bent@ = com.microsoft.BiasGelu(fed@, gain)
        {result} = com.microsoft.SkipLayerNormalization(bent@, x@, gain, gain)"""
    layers = [layer.format(mask=mask, result=each) for each in ("x1", "hidden")]
    text = f"""g (int64[N,L] a, int64[N,L] b) => (float[?,?] y) {{
        ids = Cast<to=6>(a) raw = Cast<to=6>(b) real = Cast<to=1>(b)
        x0, counted = com.microsoft.EmbedLayerNormalization(ids, "", table, places, "", gain, gain, raw)
        {layers[0].replace("@", "0")} {layers[1].replace("@", "1")} {HEADS["first"]}
    }}"""
    return _with_weights(text, WIDTH)


def _with_weights(text, width):
    shapes = {"table": (VOCABULARY, width), "places": (POSITIONS, width), "biases": (2, POSITIONS), "gain": (width,)}
    shapes |= dict.fromkeys(("last", "wq0", "wk0", "wv0", "f0", "wq1", "wk1", "wv1", "f1"), (width, width))
    shapes |= {"qkv0": (width, 3 * width), "qkv1": (width, 3 * width), "qkv_bias": (3 * width,)}
    rng = np.random.default_rng(0)
    weights = {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}
    weights |= {name: np.array(each, np.float32) for name, each in (_NUMBERS | {"minus_infinity": -np.inf}).items()}
    targets = {"split": [0, 0, 2, width // 2], "joined": [0, 0, width], "as_rows": [-1, width]}
    weights |= {name: np.array(each, np.int64) for name, each in (_INTEGERS | targets).items()}
    return parse_model(text, 18, **{name: each for name, each in weights.items() if name in text})


def right_padded(lengths, seed=0, length=None):
    mask = (np.arange(length or max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"a": np.random.default_rng(seed).integers(2, VOCABULARY, mask.shape), "b": mask}


def random_batch(rng):
    """Padded on the right or the left, perhaps with holes, an empty row or other numbers than 0 and 1."""
    length = rng.integers(1, POSITIONS - 4)
    feed = right_padded(rng.integers(1, length + 1, rng.integers(1, 5)), rng.integers(99), length)
    mask = feed["b"]
    if rng.random() < 0.4:
        mask[:, 1:] *= rng.random(mask[:, 1:].shape) < 0.7
    if rng.random() < 0.3:
        mask[:] = mask[:, ::-1].copy()
    if rng.random() < 0.1:
        mask[-1] = 0
    if rng.random() < 0.15:
        mask[0, rng.integers(length)] = rng.choice([2, -1])
    if rng.random() < 0.5:  # RoBERTa counts its positions by this id.
        feed["a"][mask == 0] = 1
    return feed


def run_and_count(session, outputs, feed):
    """The results, and how many tokens were computed if the run was packed."""
    trace = Trace()
    results = session.run(outputs, feed, trace=trace)
    return results, next((int(span.args["tokens"]) for span in trace.spans if span.name == "pack"), None)
