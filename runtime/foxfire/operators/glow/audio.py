"""The front end of a speech model: a spectrogram, and its mel-frequency cepstral coefficients."""

import math

import numpy as np

from foxfire.dtypes import Array
from foxfire.limits import check_tensor_size
from foxfire.operators.kit.arrays import invalid_value, mismatch
from foxfire.operators.kit.checks import check_positive, check_rank, check_type
from foxfire.operators.numeric.linalg import matmul
from foxfire.operators.numeric.signal import cosine_window, frames, mel
from foxfire.operators.record import FOXFIRE, operator


def audio_spectrogram(x: Array, *, stride: int, window_size: int, magnitude_squared: int = 1) -> Array:
    check_type("the input", x, "float32")
    windowed = frames(x.ravel().astype(np.float64), window_size, stride) * cosine_window(window_size, (0.5, -0.5))
    magnitudes = np.abs(np.fft.rfft(windowed, 1 << (window_size - 1).bit_length()))
    return (np.square(magnitudes) if magnitude_squared else magnitudes).astype(np.float32)


operator("AudioSpectrogram", FOXFIRE, kernels={1: audio_spectrogram})


def mfcc(
    power: Array,
    *,
    dct_coefficient_count: int,
    filterbank_channel_count: int,
    lower_frequency_limit: float,
    sample_rate: float,
    upper_frequency_limit: float,
) -> Array:
    check_type("the spectrogram", power, "float32")
    check_rank("the spectrogram", power, 2)
    lower, upper, bins = lower_frequency_limit, upper_frequency_limit, power.shape[1]
    if bins < 2:
        raise mismatch(f"a spectrogram needs at least 2 bins, got {bins}")
    if not (0 <= lower < upper < np.inf and 0 < sample_rate < np.inf):
        raise invalid_value(f"cannot make filters from {lower} to {upper} Hz at a sample rate of {sample_rate}")
    channels = check_positive("filterbank_channel_count", filterbank_channel_count)
    check_tensor_size((max(bins, check_positive("dct_coefficient_count", dct_coefficient_count)), channels), 8)
    bin_width = sample_rate / (2 * (bins - 1))
    used = np.arange(bins)[math.floor(1.5 + lower / bin_width) : math.floor(upper / bin_width) + 1]
    places = (mel(used * bin_width) - mel(lower)) / ((mel(upper) - mel(lower)) / (channels + 1))
    filters = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(1, channels + 1)))
    energies = matmul(np.sqrt(power[:, used], dtype=np.float64), filters)
    logs = np.log(np.where(energies == 0, np.finfo(np.float32).tiny, energies))
    cosines = np.cos(np.pi / channels * np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)))
    return (math.sqrt(2 / channels) * matmul(logs, cosines)).astype(np.float32)


operator("MFCC", FOXFIRE, kernels={1: mfcc})
