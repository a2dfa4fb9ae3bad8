"""Table lookups: those of ai.foxfire, and ReduceSum over the rows that a Gather takes."""

from typing import Any

from foxfire.backends.cpu.codegen.bags import Column, Lookup, Table, edges_of_lengths, edges_of_offsets, sum_bags
from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.backends.cpu.lowering.site import CpuSite, lowers, shortcut
from foxfire.backends.cpu.machine.calls import Fixed
from foxfire.compiler.ir.buffers import Address, typical
from foxfire.compiler.ir.steps import Label
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import FLOATS, SINGLE, DeclinedError, Standalone, require
from foxfire.graph.function import origins
from foxfire.graph.symbolic import Dim, ceil_div, maximum, product
from foxfire.operators.glow.tables import KINDS
from foxfire.operators.kit.parameters import axes_of
from foxfire.operators.record import FOXFIRE
from foxfire.operators.traits import Role

_INDICES = ("int32", "int64")
# Some microseconds of work. Each chunk starts with nothing fetched ahead.
_CHUNK_ELEMENTS = 1 << 16
_SMALL_TABLE_BYTES = 8 << 20


def _made(kind: Any, *fields: Any) -> Any:
    """A kernel's tuple, holding the addresses and sizes that become its Vals."""
    return kind(*fields)


def _column(emitter: CpuEmitter, view: View) -> Column:
    flat = emitter.reshape(view, (product(view.shape),))
    return _made(Column, flat.address, flat.strides[0], flat.dtype)


def _matrix(emitter: CpuEmitter, view: View) -> View:
    return emitter.along(emitter.reshape(view, (view.shape[0], product(view.shape[1:]))), 1, view.dtype)


def _table(rows: View, columns: Dim, element: str, *coding: Column) -> Table:
    is_small = typical(rows.buffer.size) <= _SMALL_TABLE_BYTES
    return _made(Table, rows.address, rows.shape[0], rows.strides[0], Fixed(columns), element, is_small, *coding)


def _require_fixed_rows(columns: Dim) -> None:
    require(isinstance(columns, int) and columns > 0, "rows of a fixed length")


def _sum(site: CpuSite, lookup: Lookup, edges: Address | None, bags: Dim, count: Dim, columns: Dim) -> list[View]:
    out = View.fresh(site.out_dtype, site.out_shape)
    bags_in_chunk = 1 + _CHUNK_ELEMENTS // (columns * (1 + count // maximum(bags, 1)))
    parameters = {"lookup": lookup, "edges": edges, "bags": bags, "bags_in_chunk": bags_in_chunk}
    site.emitter.step(sum_bags, out, ceil_div(bags, bags_in_chunk), 0, out=out.address, dtype=out.dtype, **parameters)
    return [out]


def _weights(site: CpuSite) -> int | None:
    """The position of the rows' weights, if there are any: the only data but the table."""
    return next((index for index in site.given(Role.DATA) if index), None)


def _check_lookup(site: CpuSite) -> Dim:
    """The number of columns."""
    last, columns = len(site.node.inputs) - 1, product(site.out_shape[1:])
    site.require_types(_INDICES, last - 1, last)
    _require_fixed_rows(columns)
    return columns


def _look_up(site: CpuSite, table: Table, rounds: bool) -> list[View]:
    emitter, last, weights = site.emitter, len(site.node.inputs) - 1, _weights(site)
    (count,), (bags, *entry) = site.shape(last - 1), site.out_shape
    edges = View.fresh("int64", [bags + 1])
    parameters = {"given": _column(emitter, site.view(last)), "bags": bags, "count": count, "out": edges.address}
    if site.node.op_type.startswith("EmbeddingBag"):
        emitter.step(edges_of_offsets, edges, 1, 0, has_end=bool(site.attribute("has_end_offset")), **parameters)
    else:
        emitter.step(edges_of_lengths, edges, 1, 0, **parameters)
    factors = None if weights is None else _column(emitter, site.view(weights))
    lookup = _made(Lookup, table, _column(emitter, site.view(last - 1)), count, factors, False, rounds)
    return _sum(site, lookup, edges.address, bags, count, product(entry))


@lowers("SparseLengthsSum SparseLengthsWeightedSum EmbeddingBag", "floats; rows of a fixed length", FOXFIRE)
def float_lookup(site: CpuSite) -> Standalone:
    site.require_types(FLOATS)
    site.require_types([site.dtype()], _weights(site) or 0)
    require(site.node.attributes.keys() <= {"has_end_offset"}, "a table that is not quantized")
    columns, dtype = _check_lookup(site), site.dtype()
    return Standalone(lambda: _look_up(site, _table(_matrix(site.emitter, site.view()), columns, dtype), rounds=False))


def _check_coded_lookup(site: CpuSite) -> tuple[Dim, bool]:
    """The number of columns, and whether sums are rounded after every term."""
    site.require_types(["uint8"])
    require(site.out_dtype in SINGLE, "float32 or float16 weights")
    return _check_lookup(site), site.out_dtype == "float16" and bool(site.attribute("use_fp16_accumulation"))


@lowers("RowwiseQuantizedSparseLengthsWeightedSum", "rows of a fixed length", FOXFIRE)
def rowwise_lookup(site: CpuSite) -> Standalone:
    def emit() -> list[View]:
        coding = (_column(site.emitter, site.view(index)) for index in (1, 2))
        return _look_up(site, _table(_matrix(site.emitter, site.view()), columns, "uint8", *coding), rounds)

    site.require_types(SINGLE, 1, 2)
    columns, rounds = _check_coded_lookup(site)
    return Standalone(emit)


@lowers(
    "FusedRowwiseQuantizedSparseLengthsSum FusedRowwiseQuantizedSparseLengthsWeightedSum",
    "rows of a fixed length",
    FOXFIRE,
)
@lowers("EmbeddingBagByteRowwiseOffsets", "rows of a fixed length", FOXFIRE)
def fused_lookup(site: CpuSite) -> Standalone:
    def emit() -> list[View]:
        rows = _matrix(site.emitter, site.view())
        places = (rows.shape[1] - kind.trailer, rows.shape[1] - kind.real.itemsize)
        coding = (
            _made(Column, Address(rows.buffer, rows.offset + at), rows.strides[0], kind.real.name) for at in places
        )
        return _look_up(site, _table(rows, columns, f"uint{kind.bits}", *coding), rounds)

    kind = KINDS[site.attribute("kind", "ui8fused")]
    require(kind.real.itemsize == 4 or site.emitter.target.converts_float16, "a processor that converts float16")
    columns, rounds = _check_coded_lookup(site)
    return Standalone(emit)


@shortcut("ReduceSum")
def gather_and_sum(site: CpuSite) -> Standalone:
    """ReduceSum(Gather(table, indices)) over the last axes of the indices, without the gathered rows in between."""
    gather, shapes, values = site.input(0).producer(), site.shapes, site.values
    if gather is None or (gather.domain, gather.op_type) != ("", "Gather") or gather.graph is not site.node.graph:
        raise DeclinedError
    table, indices = gather.inputs
    assert table and indices
    require(shapes.has_rule(gather) and axes_of(gather, shapes) == (0,), "whole rows")
    require(values.dtype(indices) in _INDICES and site.dtype() in FLOATS, "a table of floats")
    axes, shape, columns = sorted(axes_of(site.node, shapes)), values.shape(indices), product(values.shape(table)[1:])
    require(axes and axes == list(range(axes[0], len(shape))), "a sum over each bag")
    _require_fixed_rows(columns)
    site.read_instead(0, table, indices)
    site.read_instead(1)

    def emit() -> list[View]:
        emitter, count = site.emitter, product(shape)
        emitter.label = Label((*emitter.label.nodes, *((name, "Gather") for name in origins(gather))))
        rows = _table(_matrix(emitter, values.view(table)), columns, site.dtype())
        lookup = _made(Lookup, rows, _column(emitter, values.view(indices)), count, None, True)
        return _sum(site, lookup, None, product(shape[: axes[0]]), count, columns)

    return Standalone(emit)
