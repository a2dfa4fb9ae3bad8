"""Fourier transforms, window functions and the mel filter bank."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from foxfire.dtypes import Array, numpy_type
from foxfire.graph.symbolic import Dim
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import in_float32, invalid_value, mismatch, normalize_axis, scalar
from foxfire.operators.kit.axes import first_axis
from foxfire.operators.kit.checks import check_positive, check_rank, check_shape
from foxfire.operators.kit.shapes import ShapeSite, replaced, require_scalars
from foxfire.operators.record import operator


def _as_numbers(x: Array) -> Array:
    """Real or complex numbers, from a last axis of one or two parts."""
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise mismatch(f"a signal's last dimension must be 1 (real) or 2 (complex), got shape {list(x.shape)}")
    return x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]


def _transform(signal: Array, length: int, axis: int, inverse: int, onesided: int) -> Array:
    check_positive("the length of a transform", length)
    check_tensor_size((*signal.shape[:axis], length, *signal.shape[axis + 1 :], 2), signal.real.itemsize)
    if onesided and inverse:
        return np.fft.irfft(signal, length, axis)[..., None]
    if onesided and np.iscomplexobj(signal):
        raise invalid_value("a one-sided transform needs a real signal")
    y = (np.fft.rfft if onesided else np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    return np.stack([y.real, y.imag], -1)


@in_float32
def dft(x: Array, length: Array | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0) -> Array:
    signal, axis = _as_numbers(x), normalize_axis(axis, x.ndim)
    if axis == signal.ndim:
        raise invalid_value("the last axis holds the real and imaginary parts, and cannot be transformed")
    default = 2 * (x.shape[axis] - 1) if onesided and inverse else x.shape[axis]
    return _transform(signal, default if length is None else scalar(length, "dft_length"), axis, inverse, onesided)


def dft_with_axis_input(
    x: Array, length: Array | None = None, axis: Array | None = None, *, inverse: int = 0, onesided: int = 0
) -> Array:
    return dft(x, length, axis=-2 if axis is None else scalar(axis, "axis"), inverse=inverse, onesided=onesided)


def _require_signal(site: ShapeSite, parts: Dim) -> None:
    site.require_zero((parts - 1) * (parts - 2), "a signal has 1 part (real) or 2 (complex), got {}", parts)


def _fourier_shape(site: ShapeSite) -> None:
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


operator("DFT", kernels={17: dft, 20: dft_with_axis_input}, shape=_fourier_shape)


def frames(signal: Array, length: int, step: int) -> Array:
    """A view [..., frame, sample] of the whole frames along the last axis."""
    if check_positive("the frame length", length) > signal.shape[-1]:
        raise mismatch(f"a frame of {length} does not fit a signal of {signal.shape[-1]} samples")
    view = np.lib.stride_tricks.sliding_window_view(signal, length, -1)[..., :: check_positive("the step", step), :]
    check_tensor_size(view.shape, signal.itemsize)
    return view


@in_float32
def stft(
    x: Array, step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int = 1
) -> Array:
    check_rank("signal", x, 2, 3)  # PyTorch's exporter leaves out the last axis of a real signal.
    signal = x if x.ndim == 2 else _as_numbers(x)
    default = signal.shape[1] if window is None else window.size
    length = default if frame_length is None else scalar(frame_length, "frame_length")
    check_shape("window", window, length)
    framed = frames(signal, length, scalar(step, "frame_step"))
    # In float32 a steady signal cancels to exact zeros, of which the phase that vocoders take is NaN.
    precise = np.ones(length) if window is None else window.astype(np.float64)
    return _transform(framed * precise, length, 2, 0, onesided).astype(x.dtype)


def _short_time_fourier_shape(site: ShapeSite) -> None:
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


operator("STFT", kernels={17: stft}, shape=_short_time_fourier_shape, batch_axes=first_axis)


def cosine_window(size: int, coefficients: Sequence[float], periodic: int = 1, datatype: int = 1) -> Array:
    """The sum of coefficients[k] cos(2 pi k n / period)."""
    check_tensor_size([size], 8)
    angles = np.arange(size) * (2 * np.pi / max(size if periodic else size - 1, 1))
    return np.sum([each * np.cos(k * angles) for k, each in enumerate(coefficients)], 0).astype(numpy_type(datatype))


def hann_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return cosine_window(scalar(size, "size"), (0.5, -0.5), periodic, output_datatype)


def blackman_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return cosine_window(scalar(size, "size"), (0.42, -0.5, 0.08), periodic, output_datatype)


def hamming_window(
    size: Array, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1
) -> Array:
    return cosine_window(scalar(size, "size"), (alpha, -beta), periodic, output_datatype)


def exact_hamming_window(size: Array, *, output_datatype: int = 1, periodic: int = 1) -> Array:
    return hamming_window(size, alpha=25 / 46, beta=21 / 46, output_datatype=output_datatype, periodic=periodic)


def _window_function_shape(site: ShapeSite) -> None:
    size = site.scalar(0)
    site.output([None if size is None else site.size(size)], dtype=ir.DataType(site.attribute("output_datatype", 1)))


operator("HannWindow", kernels={17: hann_window}, shape=_window_function_shape)
operator("BlackmanWindow", kernels={17: blackman_window}, shape=_window_function_shape)
operator("HammingWindow", kernels={17: exact_hamming_window, 29: hamming_window}, shape=_window_function_shape)


def mel(hertz: Array | float) -> Array:
    return 1127 * np.log1p(np.asarray(hertz, np.float64) / 700)


def mel_weight_matrix(
    mel_bins: Array, dft_length: Array, sample_rate: Array, lower: Array, upper: Array, *, output_datatype: int = 1
) -> Array:
    count, length = scalar(mel_bins, "num_mel_bins"), scalar(dft_length, "dft_length")
    rate = check_positive("sample_rate", scalar(sample_rate, "sample_rate"))
    low, high = scalar(lower, "lower_edge_hertz"), scalar(upper, "upper_edge_hertz")
    if not 0 <= low <= high <= rate:
        raise invalid_value(f"the edges must rise from 0 to at most the sample rate {rate}, got {low} and {high}")
    check_tensor_size((length // 2 + 1, count), 8)
    # The standard's example leaves out the upper edge, and rounds each corner down to a bin.
    corners = 700 * np.expm1(np.linspace(mel(low), mel(high), count + 2, endpoint=False) / 1127) * (length + 1) // rate
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(numpy_type(output_datatype))


operator("MelWeightMatrix", kernels={17: mel_weight_matrix})
