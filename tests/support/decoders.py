"""Tiny decoders with random weights, in the forms that exporters write, and their greedy text by ONNX Runtime."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tests.support.graphs import oracle_session

VOCABULARY, CONTEXT, LAYERS = 97, 400, 2
_WIDTH, _HEADS, _KV_HEADS, _SIZE = 64, 4, 2, 16

_INTEGERS = {
    "zero": 0, "one": 1, "two": 2, "axis0": [0], "axis1": [1], "axis2": [2], "axes12": [1, 2], "far": [2**62],
    "last_two": [-2], "last": [-1], "by_head": [0, 0, -1, _SIZE], "merged": [0, 0, _WIDTH],
    "twice": [1, 1, _HEADS // _KV_HEADS, 1, 1], "repeated": [0, _HEADS, -1, _SIZE],
}  # fmt: skip

_PLACES = """
    past_shape = Shape(past_key_values.0.key)  past = Gather(past_shape, two)
    ids_shape = Shape(input_ids)  new = Gather(ids_shape, one)  total = Add(past, new)
    places = Range(past, total, one)  keys = Range(zero, total, one)
    column = Unsqueeze(places, axis1)  behind = Sub(column, keys)
    causal = GreaterOrEqual(behind, zero)  NEAR  band = And(causal, near)
    real = Cast<to=9>(attention_mask)  real4 = Unsqueeze(real, axes12)  seen = And(band, real4)
    distance = Cast<to=1>(behind)  bias = Mul(distance, slopes)  mask = Where(seen, bias, lowest)
"""
_NEAR = {
    "sliding": "near = Less(behind, window)",
    "chunked": "chunk = Div(column, window)  chunks = Div(keys, window)  near = Equal(chunk, chunks)",
    # As Gemma 2's first exports do, it counts from the step's first token.
    "within a step": "ahead = Sub(behind, past)  near = Less(ahead, window)",
}
_LENGTHS = """
    mask_shape = Shape(attention_mask)  total = Gather(mask_shape, one)  total32 = Cast<to=6>(total)
    count = ReduceSum<keepdims=0>(attention_mask, axis1)  last_key = Sub(count, one)  last32 = Cast<to=6>(last_key)
"""
_POSITIONS = {
    "input": "placed = Gather(wpe, position_ids)",
    "past": "placed = Gather(wpe, places)",
    "mask": """counted = CumSum(attention_mask, one)  every = Sub(counted, one)  past1 = Unsqueeze(past, axis0)
        own = Slice(every, past1, far, axis1)  placed = Gather(wpe, own)""",
    "sliced table": """total1 = Unsqueeze(total, axis0)  used = Slice(wpe, axis0, total1, axis0)
        placed = Gather(used, position_ids)""",
    # As long-rope does, it codes all positions differently once one is beyond 20.
    "recoded": """greatest = ReduceMax<keepdims=0>(position_ids)  is_long = GreaterOrEqual(greatest, short)
        plain = Gather(wpe, position_ids)  other = Neg(plain)  placed = Where(is_long, other, plain)""",
    "recoded under an If": """is_long = Greater(total, short)  table = If(is_long) <
        then_branch = long_graph () => (float[?,?] other) { other = Neg(wpe) },
        else_branch = short_graph () => (float[?,?] plain) { plain = Identity(wpe) }>
        placed = Gather(table, position_ids)""",
}
_SPLIT = """
    q_# = Reshape(q#, by_head)  qh# = Transpose<perm=[0,2,1,3]>(q_#)
    k_# = Reshape(k#, by_head)  kh# = Transpose<perm=[0,2,1,3]>(k_#)
    v_# = Reshape(v#, by_head)  vh# = Transpose<perm=[0,2,1,3]>(v_#)
"""
_EXTEND = """
    present.#.key = Concat<axis=2>(past_key_values.#.key, kh#)
    present.#.value = Concat<axis=2>(past_key_values.#.value, vh#)
    ku# = Unsqueeze(present.#.key, axis2)  ke# = Expand(ku#, twice)  kr# = Reshape(ke#, repeated)
    vu# = Unsqueeze(present.#.value, axis2)  ve# = Expand(vu#, twice)  vr# = Reshape(ve#, repeated)
"""
_MERGE = "yt# = Transpose<perm=[0,2,1,3]>(yh#)  y# = Reshape(yt#, merged)"
_ATTENTIONS = {
    "spelled": f"""{_SPLIT} {_EXTEND}
        kt# = Transpose<perm=[0,1,3,2]>(kr#)  dots# = MatMul(qh#, kt#)  scaled# = Mul(dots#, scale)
        scores# = Add(scaled#, mask)  weights# = Softmax(scores#)  yh# = MatMul(weights#, vr#) {_MERGE}""",
    "standard": f"""{_SPLIT} yh#, present.#.key, present.#.value =
        Attention(qh#, kh#, vh#, mask, past_key_values.#.key, past_key_values.#.value) {_MERGE}""",
    "standard after Concat": f"{_SPLIT} {_EXTEND} yh# = Attention(qh#, kr#, vr#, mask) {_MERGE}",
    "group query": f"""y#, present.#.key, present.#.value = com.microsoft.GroupQueryAttention
        <num_heads={_HEADS}, kv_num_heads={_KV_HEADS}, do_rotary=1, local_window_size=WINDOW>
        (q#, k#, v#, past_key_values.#.key, past_key_values.#.value, last32, total32, cos, sin)""",
}
# Each token is mixed with the one before it, which the state keeps.
_CONVOLUTION = """
    joined = Concat<axis=1>(past_conv.0, embedded)  before = Slice(joined, axis0, last, axis1)
    present_conv.0 = Slice(joined, last, far, axis1)  h0 = Add(embedded, before)
"""


def tiny_decoder(
    attention="spelled",
    *,
    positions="input",
    window=None,
    near="sliding",
    alibi=False,
    convolution=False,
    merged=False,
    last_only=False,
    vocabulary=VOCABULARY,
):
    """`positions` says where they come from. A `merged` model is under an If, as Optimum's."""
    is_fused = attention == "group query"
    body = _LENGTHS + "embedded = Gather(wte, input_ids)"
    if not is_fused:
        body = f"{_PLACES} {_POSITIONS[positions]} looked = Gather(wte, input_ids)  embedded = Add(looked, placed)"
        body = body.replace("NEAR", _NEAR[near])
    body += _CONVOLUTION if convolution else " h0 = Identity(embedded)"
    for layer in range(LAYERS):
        body += f"""
            q# = MatMul(h#, wq#)  k# = MatMul(h#, wk#)  v# = MatMul(h#, wv#)
            {_ATTENTIONS[attention].replace("WINDOW", str(window or -1))}
            o# = MatMul(y#, wo#)  sum# = Add(h#, o#)  h{layer + 1} = LayerNormalization(sum#, gain)
        """.replace("#", str(layer))
    body += f"final = Slice(h{LAYERS}, last, far, axis1)" if last_only else f"final = Identity(h{LAYERS})"
    body += " logits = MatMul(final, head)"

    entries = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    inputs = ["int64[B,new] input_ids", "int64[B,total] attention_mask"]
    inputs += ["int64[B,new] position_ids"] * ("position_ids" in body)
    inputs += [f"float[B,{_KV_HEADS},past,{_SIZE}] past_key_values.{entry}" for entry in entries]
    inputs += [f"float[B,1,{_WIDTH}] past_conv.0"] * convolution
    outputs = [f"float[B,?,{vocabulary}] logits", *(f"float[B,{_KV_HEADS},total,{_SIZE}] present.{e}" for e in entries)]
    outputs += [f"float[B,1,{_WIDTH}] present_conv.0"] * convolution
    if merged:
        inputs.append("bool[1] use_cache_branch")
        body = _under_if(body, outputs)
    header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(
        _dotless(f"{header} tiny ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}")
    )
    _restore_dots(model.graph)
    weights = _weights(vocabulary, window, alibi)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(each), name) for name, each in weights.items())
    return model


def _under_if(body, outputs):
    """The branch for a past was traced with one token, and so lacks the causal mask."""
    results = ", ".join(each.split()[-1] for each in outputs)
    bodies = {"then": body.replace("And(causal, near)", "Identity(near)"), "else": body}
    branches = [
        f"{name}_branch = {name}_graph () => ({', '.join(outputs)}) {{ {text} }}" for name, text in bodies.items()
    ]
    inner = ", ".join(branches).replace("logits", "inner_logits").replace("present", "inner")
    return f"{results} = If(use_cache_branch) <{inner}>"


def _dotless(text):
    """The text syntax has no dots in names."""
    for layer in range(LAYERS):
        text = text.replace(f".{layer}.", f"__{layer}__").replace(f"_conv.{layer}", f"_conv__{layer}")
    return text


def _restore_dots(graph):
    for value in (*graph.input, *graph.output):
        value.name = value.name.replace("__", ".")
    for node in graph.node:
        node.input[:] = [name.replace("__", ".") for name in node.input]
        node.output[:] = [name.replace("__", ".") for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _restore_dots(attribute.g)


def _weights(vocabulary, window, alibi):
    random = np.random.default_rng(0)
    shapes = {"wte": (vocabulary, _WIDTH), "wpe": (CONTEXT, _WIDTH), "head": (_WIDTH, vocabulary)}
    for layer in range(LAYERS):
        shapes |= {f"w{part}{layer}": (_WIDTH, _WIDTH) for part in "qo"}
        shapes |= {f"w{part}{layer}": (_WIDTH, _KV_HEADS * _SIZE) for part in "kv"}
    floats = {name: random.standard_normal(shape) * 0.3 for name, shape in shapes.items()}
    angles = np.arange(CONTEXT)[:, None] * 0.3 ** np.arange(_SIZE // 2)
    floats |= {"cos": np.cos(angles), "sin": np.sin(angles), "gain": np.ones(_WIDTH), "scale": _SIZE**-0.5}
    floats |= {"lowest": np.finfo(np.float32).min, "slopes": -alibi * 0.5 ** np.arange(_HEADS).reshape(-1, 1, 1)}
    integers = _INTEGERS | {"window": window or CONTEXT, "short": 20}
    return {name: np.float32(each) for name, each in floats.items()} | {n: np.int64(v) for n, v in integers.items()}


def prompt_of(length, seed=0):
    return np.random.default_rng([seed, length]).integers(VOCABULARY, size=length).tolist()


class Oracle:
    """Runs the whole text again for each token, so that it needs no cache."""

    def __init__(self, model):
        self._session = oracle_session(model)

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            given = {
                "input_ids": np.array([tokens]),
                "attention_mask": np.ones((1, len(tokens)), np.int64),
                "position_ids": np.arange(len(tokens))[None],
                "use_cache_branch": np.array([False]),
                "past_conv.0": np.zeros((1, 1, _WIDTH), np.float32),
            }
            empty = np.zeros((1, _KV_HEADS, 0, _SIZE), np.float32)
            feed = {each.name: given.get(each.name, empty) for each in self._session.get_inputs()}
            tokens.append(int(self._session.run(["logits"], feed)[0][0, -1].argmax()))
        return tokens[len(prompt) :]
