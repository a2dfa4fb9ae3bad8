"""Fused rowwise tables. Each row of bytes holds codes, a scale and an offset, and means code * scale + offset."""

from dataclasses import dataclass

import numpy as np

from foxfire.dtypes import Array
from foxfire.operators.glow.quantized import round_away
from foxfire.operators.kit.arrays import DType, check_choice, invalid_value, mismatch
from foxfire.operators.kit.checks import check_rank, check_type
from foxfire.operators.record import FOXFIRE, operator

_LEAST_RANGE = 1e-10


@dataclass(frozen=True)
class TableKind:
    """`real` is the type of the scale and the offset. With 4 bits, the low half of a byte is the earlier column."""

    bits: int
    real: DType

    @property
    def trailer(self) -> int:
        return 2 * self.real.itemsize

    def columns(self, row_bytes: int) -> int:
        return (row_bytes - self.trailer) * 8 // self.bits

    def check(self, table: Array) -> None:
        check_type("a fused table", table, "uint8")
        if table.ndim != 2 or table.shape[1] < self.trailer:
            raise mismatch(f"a fused table needs rows of at least {self.trailer} bytes, got shape {list(table.shape)}")

    def split(self, rows: Array) -> tuple[Array, Array]:
        """The codes, a byte for each, and each row's scale and offset in float32."""
        codes, trailers = rows[:, : -self.trailer], np.ascontiguousarray(rows[:, -self.trailer :])
        if self.bits == 4:
            codes = np.stack([codes & 15, codes >> 4], -1).reshape(len(rows), 2 * codes.shape[1])
        return codes, trailers.view(self.real).astype(np.float32)

    def join(self, codes: Array, pairs: Array) -> Array:
        if self.bits == 4:
            if codes.shape[1] % 2:
                raise mismatch(f"a 4-bit table needs an even number of columns, got {codes.shape[1]}")
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        if not (np.abs(pairs) <= np.finfo(self.real).max).all():
            raise invalid_value(f"a row's scale or offset is not finite in {self.real}")
        return np.concatenate([codes, np.ascontiguousarray(pairs, self.real).view(np.uint8)], 1)


KINDS = {
    "ui8fused": TableKind(8, np.dtype("<f4")),
    "ui8fusedfp16": TableKind(8, np.dtype("<f2")),
    "ui4fused": TableKind(4, np.dtype("<f4")),
    "ui4fusedfp16": TableKind(4, np.dtype("<f2")),
}


def table_kind(name: str) -> TableKind:
    check_choice("kind", name, KINDS)
    return KINDS[name]


def fuse_table(table: Array, kind: str = "ui8fused") -> Array:
    """The fused form of a float matrix. The codes come from each row's float32 scale, before any rounding of it."""
    layout, values = table_kind(kind), table.astype(np.float32, copy=False)
    check_rank("a table", table, 2)
    if not np.isfinite(values).all():
        raise invalid_value("a table with NaN or infinity cannot be quantized")
    top, offsets = (1 << layout.bits) - 1, values.min(1, keepdims=True)
    ranges = values.max(1, keepdims=True) - offsets
    scales = np.where(ranges < _LEAST_RANGE, 1, ranges / top)
    codes = np.clip(round_away((values - offsets) / scales), 0, top).astype(np.uint8)
    return layout.join(codes, np.concatenate([scales, offsets], 1))


def unfuse_table(table: Array, kind: str = "ui8fused") -> Array:
    """The float32 values of a fused table."""
    layout = table_kind(kind)
    layout.check(table)
    codes, pairs = layout.split(table)
    return codes * pairs[:, :1] + pairs[:, 1:]


def convert_fused_table(table: Array, *, kind: str = "ui8fused", to: str = "ui8fusedfp16") -> Array:
    source, target = table_kind(kind), table_kind(to)
    source.check(table)
    return (
        target.join(*source.split(table)) if target.bits >= source.bits else fuse_table(unfuse_table(table, kind), to)
    )


operator("ConvertFusedTable", FOXFIRE, kernels={1: convert_fused_table})
