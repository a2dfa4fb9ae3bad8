"""The kernel that makes one of GroupQueryAttention's caches: each sequence's past, then its new tokens, then zeros."""

from foxfire.backends.cuda.codegen.blocks import Blocks, in_rows
from foxfire.backends.cuda.codegen.writer import Writer
from foxfire.backends.cuda.machine.calls import Call, Integer
from foxfire.compiler.ir.faults import Fault
from foxfire.compiler.ir.views import View
from foxfire.graph.symbolic import Dim

# A first prompt, which is as long as the total, has no past, whatever its padded sequences' lengths.
_HELD = """\
last = tl.load({last_keys}, mask={is_row}, other=0).to(tl.int64)
is_beyond = (last < 0) | (last >= total)
refuse({flag}, is_beyond & {is_row}, last + 1, total)
wanted = tl.where(length == total, 0, last + 1 - length)
is_lacking = (wanted < 0) | (wanted > capacity)
refuse({flag}, is_lacking & ~is_beyond & {is_row}, wanted, capacity)
held = tl.where(is_beyond | is_lacking, 0, wanted).to(tl.int32)"""


def append_to_past(past: View | None, new: View, last_keys: View, total: Dim, out: View) -> Call:
    """The tensors are [batch, head, token, size], and `last_keys` is [batch]."""
    k = Writer("append_to_past")
    blocks = Blocks(k, out.shape, in_rows(out.shape, [0, 1, 2], [3]))
    for name, dim in {"length": new.shape[2], "total": total, "capacity": past.shape[2] if past else 0}.items():
        k.argument(name, Integer(dim))
    token, is_row = blocks.coordinate(2), blocks.indices[0].mask or "(length >= 0)"
    lasts = f"{k.pointer(last_keys)} + {blocks.coordinate(0)} * {k.stride(last_keys, 0)}"
    k.line(_HELD.format(last_keys=lasts, is_row=is_row, flag=k.flag(Fault.TOKENS)))

    def read(view: View, place: str, is_wanted: str) -> str:
        address = f"{blocks.address(view.slice(2, 0, 1))} + {place} * {k.stride(view, 2)}"
        return k.let(f"tl.load({address}, mask={blocks.mask} & {is_wanted}, other=0.0)")

    place = k.let(f"{token} - held")
    value = read(new, place, f"({place} >= 0) & ({place} < length)")
    if past is not None:
        value = k.let(f"tl.where({place} < 0, {read(past, token, f'({place} < 0)')}, {value})")
    blocks.write(value, out)
    return blocks.call()
