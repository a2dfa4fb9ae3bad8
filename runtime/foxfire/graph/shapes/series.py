"""Rules for operators on series: recurrent layers, attention and signal processing."""

import onnx_ir as ir

from foxfire.graph.shapes.elementwise import require_scalars
from foxfire.graph.shapes.facts import Shape
from foxfire.graph.shapes.site import Site, UnknownError, replaced, rule
from foxfire.graph.symbolic import Dim, if_zero, maximum

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4, "DynamicQuantizeLSTM": 4}


@rule("RNN GRU LSTM")
@rule("DynamicQuantizeLSTM", "com.microsoft")
def recurrent(site: Site) -> None:
    turn = -1 if site.node.domain else 1  # The quantized one has its weights transposed.
    order = -1 if site.attribute("layout", 0) else 1
    (steps, batch), features = site.shape(0, 3)[:2][::order], site.shape(0)[2]
    directions, hidden = 1 + (site.attribute("direction") == "bidirectional"), site.shape(2, 3)[1:][::turn][1]
    hidden = site.equal(site.attribute("hidden_size", hidden), hidden, "hidden_size and the weights' size")
    gates, state = _GATES[site.node.op_type] * hidden, (*(directions, batch)[::order], hidden)
    site.expect(1, directions, *(gates, features)[::turn])
    site.expect(2, directions, *(gates, hidden)[::turn])
    site.expect(3, directions, 2 * gates)
    site.expect(4, batch)
    site.expect(5, *state)
    site.expect(6, *state)
    site.expect(7, directions, 3 * hidden)
    y = (steps, directions, batch, hidden) if order > 0 else (batch, steps, directions, hidden)
    for shape in y, state, state:
        site.output(shape, dtype=site.info(0).dtype)


def by_head(site: Site, index: int, heads: int | None) -> Shape:
    """An input of attention as (batch, heads, sequence, head size)."""
    if len(site.shape(index)) != 3:
        return site.shape(index, 4)
    batch, length, hidden = site.shape(index)
    return batch, heads or 0, length, site.divide(hidden, heads or 0, "the hidden size")


def cached_length(site: Site, key: Shape, value: Shape, past_at: int) -> Dim:
    """The number of keys, with those of the past keys and values in two inputs from `past_at`."""
    site.equal_shapes(key[:3], value[:3], "the key's and the value's shapes")
    if site.has(past_at) != site.has(past_at + 1):
        raise UnknownError
    past = site.shape(past_at, 4)[2] if site.has(past_at) else 0
    site.expect(past_at, *replaced(key, 2, None))
    site.expect(past_at + 1, *replaced(value, 2, past))
    return past + key[2]


@rule("Attention")
def attention(site: Site) -> None:
    batch, heads, length, size = by_head(site, 0, site.attribute("q_num_heads"))
    key, value = (by_head(site, index, site.attribute("kv_num_heads")) for index in (1, 2))
    site.equal(size, key[3], "the query's and the key's head sizes")
    site.equal(batch, key[0], "the batch sizes")
    site.require_zero(if_zero(key[1], 1, heads % key[1]), "{} query heads cannot share {} key heads", heads, key[1])
    total = cached_length(site, key, value, 4)
    if site.has(3) and (mask := site.shape(3)):  # A short mask hides the last keys.
        site.broadcast_to((*mask[:-1], maximum(mask[-1], total)), (batch, heads, length, total))
    site.expect(6, batch)
    site.output([batch, length, heads * value[3]] if len(site.shape(0)) == 3 else [batch, heads, length, value[3]])
    site.output(replaced(key, 2, total))
    site.output(replaced(value, 2, total))
    site.output([batch, heads, length, total])


@rule("RotaryEmbedding")
def rotary_embedding(site: Site) -> None:
    batch, _, length, size = by_head(site, 0, site.attribute("num_heads"))
    turned = site.attribute("rotary_embedding_dim") or size
    site.require_nonnegative(size // 2 - turned // 2, "cannot rotate {} of {} elements", turned, size)
    site.expect(1, *[None] * (1 if site.has(3) else 2), turned // 2)
    site.expect(2, *site.shape(1))
    site.broadcast_to(site.shape(3, 2) if site.has(3) else site.shape(1)[:2], (batch, length))
    site.output(site.shape(0), dtype=site.info(0).dtype)


@rule("HannWindow HammingWindow BlackmanWindow")
def window_function(site: Site) -> None:
    size = site.scalar(0)
    site.output([None if size is None else site.size(size)], dtype=ir.DataType(site.attribute("output_datatype", 1)))


def _require_signal(site: Site, parts: Dim) -> None:
    site.require_zero((parts - 1) * (parts - 2), "a signal has 1 part (real) or 2 (complex), got {}", parts)


@rule("DFT")
def fourier(site: Site) -> None:
    shape = site.shape(0, min_rank=2)
    given = site.attribute("axis", 1) if site.opset < 20 else site.scalar(2) if site.has(2) else -2
    if not isinstance(given, int) or (site.attribute("inverse") and site.attribute("onesided")):
        return site.output_of_rank(len(shape))
    (axis,) = site.axes([given], len(shape))
    _require_signal(site, shape[-1])
    length = site.scalar(1) if site.has(1) else shape[axis]
    if length is not None:
        site.assume_nonnegative(length - 1, "the signal is empty")
        length = site.size(length) // 2 + 1 if site.attribute("onesided") else site.size(length)
    site.output(replaced((*shape[:-1], 2), axis, length))


@rule("STFT")
def short_time_fourier(site: Site) -> None:
    require_scalars(site, 1, 3)
    (batch, samples, *parts), step = site.shape(0, min_rank=2), site.scalar(1)
    _require_signal(site, parts[-1] if parts else 1)
    length = site.scalar(3) if site.has(3) else site.shape(2, 1)[0]
    if length is None or not isinstance(step, int) or step < 1:
        return site.output([batch, None, None, 2])
    site.expect(2, length)
    site.assume_nonnegative(length - 1, "the frames are empty")
    site.assume_nonnegative(samples - length, "a frame of {} does not fit a signal of {}", length, samples)
    bins = length // 2 + 1 if site.attribute("onesided", 1) else length
    site.output([batch, site.size((samples - length) // step + 1), site.size(bins), 2])
