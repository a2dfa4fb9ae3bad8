"""Recurrent layers: one product for the inputs of all steps, and then a kernel that runs through time."""

import numpy as np

from foxfire.backends.cpu.codegen.recurrent import GATES, Layer, recur
from foxfire.backends.cpu.codegen.tile import TILE_ROWS, WORD
from foxfire.backends.cpu.lowering.emitter import Scratch
from foxfire.backends.cpu.lowering.products import emit_product, matrix_rows, packed_factor
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.backends.cpu.lowering.weights import Matrices
from foxfire.compiler.ir.constants import constant_view, reader
from foxfire.compiler.ir.terms import constant, load, source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Standalone, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import ceil_div, maximum, minimum

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = ("forward", "reverse", "bidirectional")
_MAX_BLOCK_ROWS = 8 * TILE_ROWS


class _Lowering:
    def __init__(self, site: CpuSite) -> None:
        self.site, self.emitter, self.cell = site, site.emitter, site.node.op_type
        self.directions, _, self.size = map(int, site.shape(2))  # type: ignore[arg-type]
        self.gates, self.width = GATES[self.cell], self.size + -self.size % site.emitter.target.lanes
        self.resets_late = self.cell == "GRU" and bool(site.attribute("linear_before_reset", 0))

    def _by_gate(self, array: Array) -> Array:
        """From [direction, gate * size, depth] to [direction, depth, gate, width]."""
        gated = array.reshape(self.directions, -1, self.size, array.shape[-1]).transpose(0, 3, 1, 2)
        return np.pad(gated, [(0, 0)] * 3 + [(0, self.width - self.size)])

    def _biases(self) -> tuple[View, View]:
        """Those that join the input's share of the gates, and the one that a late reset scales."""
        shape = self.directions, 2 * self.gates * self.size
        read = reader(self.site.view(3)) if self.site.has(3) else lambda: np.zeros(shape, np.float32)
        gates, width, directions = self.gates, self.width, self.directions

        def joined() -> Array:
            given, own = np.split(self._by_gate(read()[..., None])[:, 0], 2, 1)
            own[:, 2:] = 0 if self.resets_late else own[:, 2:]
            return given + own

        carried = constant_view("float32", (directions, width), lambda: self._by_gate(read()[..., None])[:, 0, -1])
        return constant_view("float32", (directions * gates * width,), joined), carried

    def _project(self, x: View, bias: View) -> View:
        read, (steps, batch, _), (columns,) = reader(self.site.view(1)), x.shape, bias.shape
        depth = self.site.shape(1)[2]
        right = constant_view("float32", (1, depth, columns), lambda: self._by_gate(read()).swapaxes(0, 1))
        out, rows = View.fresh("float32", (steps, batch, columns)), matrix_rows(self.emitter.along(x, -1, "float32"), 0)
        sweep = self.site.sweep(source("float32") + load(bias), out)
        emit_product(self.emitter, rows, steps * batch, depth, Matrices(right), (), sweep, out)
        return out

    def _recurrent_weights(self, gates: range) -> Matrices:
        read, shape = reader(self.site.view(2)), (self.directions, self.size, len(gates) * self.width)
        return Matrices(constant_view("float32", shape, lambda: self._by_gate(read())[:, :, gates]))

    def emit(self) -> list[View]:
        site, emitter, directions, width = self.site, self.emitter, self.directions, self.width
        is_batch_first = bool(site.attribute("layout", 0))
        swap = (1, 0, 2) if is_batch_first else (0, 1, 2)
        x, (bias, carried_bias) = site.view().permute(swap), self._biases()
        projected, (steps, batch, _) = self._project(x, bias), x.shape

        y = View.fresh("float32", (steps, batch, directions, width))
        states = View.fresh("float32", (1 + (self.cell == "LSTM"), directions, batch, width))
        emitter.store(constant(0, "float32"), states)
        finals = [
            states.slice(0, which, 1).permute((1, 2, 3)).slice(2, 0, self.size).permute(swap)
            for which in range(1 + (self.cell == "LSTM"))
        ]
        for index, final in enumerate(finals, 5):
            if site.has(index):
                emitter.store(load(site.view(index)), final)

        scratch, rows = Scratch(), maximum(1, minimum(_MAX_BLOCK_ROWS, ceil_div(batch * directions, emitter.threads)))
        parts = (range(2), range(2, 3)) if self.cell == "GRU" and not self.resets_late else (range(self.gates),)
        lengths = emitter.along(site.view(4), 0, "int32").address if site.has(4) else None
        carried = carried_bias.address if self.resets_late else None
        factors = tuple(packed_factor(emitter, scratch, self._recurrent_weights(each), 1, self.size) for each in parts)
        offsets = tuple(scratch.take(rows * size) for size in (8, 8, width * WORD, self.gates * width * WORD))
        emitter.step(
            recur,
            states,
            directions * ceil_div(batch, rows),
            scratch.size,
            cell=self.cell,
            layer=Layer(
                projected.address, y.address, states.address, lengths, carried, steps, batch, directions, width
            ),
            factors=factors,
            is_reversed=int(site.attribute("direction") == "reverse"),
            block_rows=rows,
            offsets=offsets,
        )
        emitter.also_writes(y)
        return [y.slice(3, 0, self.size).permute((1, 0, 2, 3) if is_batch_first else (0, 2, 1, 3)), *finals]


@lowers("RNN GRU LSTM", "float32; constant weights; the default activations, without clipping or peepholes")
def recurrent(site: CpuSite) -> Standalone:
    site.require_types(("float32",))
    weights = [site.input(index).const_value for index in filter(site.has, (1, 2, 3))]
    require(all(each is not None and each.size for each in weights), "constant weights")
    usual = _ACTIVATIONS[site.node.op_type] * 2
    given = [name.lower() for name in site.attribute("activations", usual)]
    require(given in (usual, usual[: len(usual) // 2 * site.shape(2)[0]]), "the default activations")  # type: ignore[index]
    require(site.attribute("direction", "forward") in _DIRECTIONS, "a known direction")
    is_plain = site.attribute("clip") is None and not site.attribute("input_forget", 0) and not site.has(7)
    require(is_plain, "no clip, input_forget or peepholes")
    return Standalone(_Lowering(site).emit)
