"""Codes a matrix in short blocks of its rows, in the layout of com.microsoft's MatMulNBits."""

from typing import NamedTuple

import numpy as np

from foxfire.dtypes import Array

BLOCK_SIZES = (16, 32, 64, 128, 256)
# With 4 bits, finer steps for most of a block are often worth clipping its ends.
_RANGE_SHARES = {4: (1.0, 0.95, 0.9, 0.85), 8: (1.0,)}


class Blocks(NamedTuple):
    """In the order of the operator's inputs."""

    codes: Array
    scales: Array
    zero_points: Array


def in_blocks(matrix: Array, bits: int, size: int) -> Blocks:
    """`matrix` is [channels, depth]. Each block gets the scale and zero point that lose least."""
    channels, depth = matrix.shape
    blocks = np.pad(matrix, ((0, 0), (0, -depth % size))).reshape(channels, -1, size)
    low, high = blocks.min(2, keepdims=True, initial=0), blocks.max(2, keepdims=True, initial=0)
    top = 2**bits - 1

    def coded(share: Array | float) -> Blocks:
        scales = np.maximum((high / top - low / top) * share, np.finfo(np.float32).tiny)
        zero_points = np.clip(np.rint(-low * share / scales), 0, top)
        return Blocks(np.clip(np.rint(blocks / scales) + zero_points, 0, top), scales, zero_points)

    def loss(each: Blocks) -> Array:
        return np.square((each.codes - each.zero_points) * each.scales - blocks, dtype=np.float64).sum(2, keepdims=True)

    shares = np.array(_RANGE_SHARES[bits], np.float32)
    best = coded(shares[np.argmin([loss(coded(share)) for share in shares], axis=0)])
    return Blocks(_packed(best.codes, bits), best.scales.ravel(), _packed(best.zero_points[..., 0], bits).ravel())


def _packed(codes: Array, bits: int) -> Array:
    """Along the last axis, with the first of two 4-bit codes in a byte's low half."""
    codes = codes.astype(np.uint8)
    if bits == 8:
        return codes
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return codes[..., 0::2] | codes[..., 1::2] << 4
