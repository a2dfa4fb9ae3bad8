"""The operands of a product or convolution, in each of the ways that a model can write them.

Floats; weights stored narrow behind a Cast or DequantizeLinear; and 8-bit codes on both sides, as the Integer and
QLinear operators or behind two DequantizeLinear nodes. The last are multiplied exactly: as fours of bytes where
the processor and the weights allow it, and otherwise as pairs of int16 from which the zero points are taken.
Under `precision=fast`, floats may be rounded to such pairs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from foxfire.backends.cpu.lowering.rounding import is_worth_rounding, rounded_rows, rounded_weights
from foxfire.backends.cpu.lowering.site import CpuSite
from foxfire.backends.cpu.lowering.weights import Matrices, RoundedWeights, in_words
from foxfire.compiler.ir.buffers import Origin
from foxfire.compiler.ir.constants import constant_view, filled, reader, rearranged
from foxfire.compiler.ir.terms import Term, constant, load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.products import behind_cast, is_stored, producer_of
from foxfire.compiler.lower.rules.quantization import BYTES, saturated
from foxfire.compiler.lower.site import SINGLE, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import Dim, ceil_div, product
from foxfire.operators.kit.parameters import axes_of
from foxfire.operators.traits import QUANTIZED_DATA, QUANTIZED_RESULT, QUANTIZED_WEIGHTS, Role

# With more products than this, a sum could leave int32.
_MAX_EXACT_DEPTH = 2**31 // 255**2
# Two weights of this size in all, each times 255, still sum to an int16.
_MAX_PAIR = 128


class Quantized(NamedTuple):
    """The parameters run along `axis`, in blocks if `block` is not 0."""

    codes: ir.Value
    scale: ir.Value | None
    zero: ir.Value | None
    axis: int | None = None
    block: int = 0


def scalar(site: CpuSite, value: ir.Value | None) -> Term:
    """Read when it runs, so that layers with other scales share a kernel."""
    return constant(0, "int32") if value is None else load(site.values.view(value).permute(()))


def _behind_dequantize(site: CpuSite, index: int) -> Quantized | None:
    node = producer_of(site, index, "DequantizeLinear")
    if node is None or site.shapes.guards(node):
        return None
    codes, scale, zero = (*node.inputs, None)[:3]
    assert codes and scale
    if {site.values.dtype(scale), site.dtype(index)} != {"float32"}:
        return None
    axis = next(iter(axes_of(node, site.shapes)), None)
    return Quantized(codes, scale, zero, axis, node.attributes.get_int("block_size", 0))


def _quantized_input(site: CpuSite, roles: Sequence[Role]) -> Quantized:
    codes, scale, zero = map(site.input_for, roles)
    assert codes is not None
    return Quantized(codes, scale, zero)


@dataclass
class Operands:
    """`column_axis` is the weights' axis of outputs, and `trailing` counts the output's axes after the columns'."""

    site: CpuSite
    column_axis: int
    trailing: int = 0
    left: Quantized | None = None
    right: Quantized | None = None
    # The sum of each column of weights, once `matrices` has chosen to multiply bytes.
    _column_sums: View | None = None
    # The weights and the depth of one tap, once `rounded` has chosen to multiply floats as integers.
    _rounded: tuple[RoundedWeights, int] | None = None

    def __post_init__(self) -> None:
        site = self.site
        if Role.DATA_ZERO in site.roles:
            self.left, self.right = _quantized_input(site, QUANTIZED_DATA), _quantized_input(site, QUANTIZED_WEIGHTS)
            self._require_integers(self.left.scale, *map(site.input_for, QUANTIZED_RESULT))
        else:
            site.require_types(SINGLE)

    def _size(self, value: ir.Value | None) -> Dim:
        return 1 if value is None else product(self.site.values.shape(value))

    def _require_integers(self, *scalars: ir.Value | None) -> None:
        assert self.left and self.right
        values = self.site.values
        dtypes = (values.dtype(self.left.codes), values.dtype(self.right.codes))
        require(set(dtypes) <= set(BYTES) and self.site.out_dtype in (*BYTES, "int32"), "8-bit integers")
        require(is_stored(self.right.codes, self.right.zero), "constant weights and zero points")
        require(
            all(self._size(each) == 1 for each in (self.left.zero, *scalars)), "one zero point and scale for its input"
        )
        columns = values.shape(self.right.codes)[self.column_axis]
        require({self._size(self.right.zero), self._size(self.right.scale)} <= {1, columns}, "parameters by column")

    def look_behind(self, depth_axis: int | None = None) -> None:
        """Take constant weights, and then the input, as they are before they are widened."""
        site, values = self.site, self.site.values
        if self.right:
            return
        if narrow := behind_cast(site, 1):
            self.right = Quantized(narrow, None, None)
            site.read_instead(1, narrow)
            return
        right = _behind_dequantize(site, 1)
        if not right or not is_stored(*right[:3]) or values.dtype(right.codes) not in (*BYTES, "int4", "uint4"):
            return
        if right.axis != depth_axis if right.block else right.axis not in (None, self.column_axis):
            return
        self.right, left = right, _behind_dequantize(site, 0)
        site.read_instead(1)
        depth = product(dim for axis, dim in enumerate(site.shape(1)) if axis != self.column_axis)
        is_exact = not right.block and isinstance(depth, int) and depth <= _MAX_EXACT_DEPTH
        if (
            left
            and left.axis is None
            and is_exact
            and {values.dtype(left.codes), values.dtype(right.codes)} <= set(BYTES)
        ):
            self.left = left
            site.read_instead(0, *left[:3])

    def input(self) -> View:
        return self.site.view_of(self.left.codes) if self.left else self.site.view(0)

    @property
    def packing(self) -> int:
        """The steps of depth in a word."""
        return 4 if self._column_sums else 2 if self.left or self._rounded else 1

    @property
    def dtype(self) -> str:
        return {1: "float32", 2: "int16", 4: "uint8"}[self.packing]

    def words(self, depth: Dim) -> Dim:
        return ceil_div(depth, self.packing)

    def _hold(self, codes: Term) -> Term:
        if self.left is None:
            return codes.cast("float32")
        if self.packing == 2:
            return (codes.cast("int32") - scalar(self.site, self.left.zero).cast("int32")).cast("int16")
        is_signed = self.site.values.dtype(self.left.codes) == "int8"
        return (codes.cast("int32") + 128 if is_signed else codes).cast("uint8")

    def held(self, view: View) -> Term:
        """A view of the input as it is multiplied."""
        return self._hold(load(view))

    def zero(self) -> Term:
        """What stands for zero among the numbers that `held` gives."""
        return (
            self._hold(scalar(self.site, self.left.zero))
            if self.left and self.packing == 4
            else constant(0, self.dtype)
        )

    def filler(self, words: Dim) -> View:
        shape = (words * self.packing,)
        return self.site.emitter.compute(self.zero(), shape) if self.packing == 4 else filled(self.dtype, shape, 0)

    def widened(self, view: View) -> View:
        """A view of the input, [..., depth], in whole words along its last axis."""
        if self._rounded:
            return rounded_rows(self.site.emitter, view, self._rounded[1])
        depth = view.shape[-1]
        if self.left is None or (view.dtype == self.dtype and depth % self.packing == 0):
            return self.site.emitter.along(view, -1, self.dtype)
        words = View.fresh(self.dtype, (*view.shape[:-1], self.words(depth) * self.packing))
        self.site.emitter.store(self.held(view), words.slice(view.rank - 1, 0, depth))
        return words

    def _as_bytes(self, codes: View, zeros: View) -> Matrices | None:
        """The weights less their zero points, if those fit a byte and no sum that the processor forms can saturate."""
        emitter, read_codes, read_zeros = self.site.emitter, reader(codes), reader(zeros)
        if not emitter.may_read_weights or not emitter.target.has("avx2"):
            return None
        shape = (codes.shape[0], *[1] * (codes.rank - 2), -1)

        def centred() -> Array:
            return read_codes().astype(np.int16) - read_zeros().reshape(shape)  # type: ignore[arg-type]

        pairs = in_words(centred(), np.zeros_like(read_zeros()), 2)
        if pairs.min() < -128 or pairs.max() > 127:
            return None
        if not emitter.target.has_vnni and np.abs(pairs).sum(2, np.int16).max() > _MAX_PAIR:
            return None
        sums = pairs.sum((1, 2), np.int32)
        self._column_sums = emitter.once(
            ("column sums", codes, zeros), lambda: constant_view("int32", (sums.size,), lambda: sums)
        )
        points, sizes = read_zeros().reshape(shape).copy(), codes.shape  # type: ignore[arg-type]
        origins = rearranged(codes, lambda stored: stored.reshape(sizes) + points)  # type: ignore[arg-type]
        stored = emitter.once(("centred", codes, zeros), lambda: constant_view("int8", sizes, centred, origins=origins))
        return Matrices(stored, "int8x4")

    def _codes(self, value: ir.Value | None, dtype: str) -> View:
        return self.site.emitter.once(("codes", value, dtype), lambda: self._unsigned_codes(value, dtype))

    def _unsigned_codes(self, value: ir.Value | None, dtype: str) -> View:
        """4-bit codes are held unsigned."""
        shift = 8 if dtype == "int4" else 0
        if value is None:
            return filled("uint8" if dtype.endswith("4") else dtype, (), shift)
        if not dtype.endswith("4"):
            return self.site.values.view(value)
        assert value.const_value is not None
        read = value.const_value.numpy
        origins = [Origin(value.const_value, lambda stored: (stored.view(np.int8) - shift).astype(dtype))]
        shape = self.site.values.shape(value)
        return constant_view("uint8", shape, lambda: read().astype(np.int8) + shift, origins=origins)

    def matrices(self, arrange: Callable[[View], View]) -> Matrices:
        """`arrange` turns a view of the weights into [matrix, *taps, depth, column]."""
        right, values = self.right, self.site.values
        if right is None or values.dtype(right.codes) == "float16":
            return Matrices(arrange(values.view(right.codes) if right else self.site.view(1)))
        dtype = values.dtype(right.codes)
        codes = arrange(self._codes(right.codes, dtype))
        count, columns = codes.shape[0], codes.shape[-1]

        def by_column(view: View) -> View:
            if right.block and view.rank:
                return arrange(view)
            if product(view.shape) != 1:
                return self.site.emitter.reshape(view, (count, 1, columns))
            blocks = -(-codes.shape[-2] // right.block) if right.block else 1
            return view.permute(()).broadcast_to((count, blocks, columns))

        zeros = by_column(self._codes(right.zero, dtype))
        if self.left:
            return self._as_bytes(codes, zeros) or Matrices(codes, dtype + "x2", zeros)
        assert right.scale
        form = "uint4" if dtype.endswith("4") else dtype
        return Matrices(codes, form, zeros, by_column(values.view(right.scale)), right.block)

    def rounded(self, right: Matrices, batch_rank: int) -> RoundedWeights | None:
        """The weights in 16-bit integers, if the device allows it and it pays. The input is then rounded too."""
        emitter, depth = self.site.emitter, right.codes.shape[-2]
        if not emitter.may_round or right.form is not None or not is_worth_rounding(right.codes):
            return None
        assert isinstance(depth, int)
        arguments = right.codes, emitter.target.panel_width, batch_rank
        self._rounded = emitter.once((rounded_weights, *arguments), lambda: rounded_weights(*arguments)), depth
        emitter.rounded_nodes.append(self.site.node)
        return self._rounded[0]

    def stored_floats(self) -> Callable[[], Array]:
        """Gives the weights that `right` holds, less their zero points, and scaled unless the input is codes too."""
        assert self.right
        codes, scale, zero = (None if each is None else each.const_value for each in self.right[:3])
        assert codes is not None
        shape = [-1 if axis == self.column_axis else 1 for axis in range(len(codes.shape))]
        scale = None if self.left else scale

        def make() -> Array:
            floats = codes.numpy().astype(np.float32)
            floats -= 0 if zero is None else zero.numpy().astype(np.float32).reshape(shape)
            return floats if scale is None else floats * scale.numpy().reshape(shape)

        return make

    def by_column(self, value: ir.Value) -> Term:
        """One number, or one for each column of the output."""
        view = self.site.values.view(value)
        return load(self.site.emitter.reshape(view, (product(view.shape),)).pad_rank(after=self.trailing))

    def result(self, sums: Term | None = None, *, adds_bias: bool = True) -> Term:
        """The operator's result, from the kernel's sums. A bias has a number for each column."""
        site, left, right = self.site, self.left, self.right
        y = sums or source("int32" if left else "float32")
        if self._rounded:
            y *= load(self._rounded[0].scales.pad_rank(after=self.trailing))
        if self._column_sums:
            y -= self.zero().cast("int32") * load(self._column_sums.pad_rank(after=self.trailing))
        given = site.input_for(Role.BIAS) if adds_bias else None
        bias = None if given is None else self.by_column(given)
        if left and right and left.scale and right.scale:
            scale = scalar(site, left.scale).widened() * self.by_column(right.scale).widened()
            result_scale, result_zero = map(site.input_for, QUANTIZED_RESULT)
            if result_scale is not None:
                y = (y if bias is None else y + bias).cast("float32") * (scale / scalar(site, result_scale).widened())
                return saturated(y, scalar(site, result_zero), site.out_dtype)
            y = y.cast("float32") * scale
        return y if bias is None else y + bias.widened()
