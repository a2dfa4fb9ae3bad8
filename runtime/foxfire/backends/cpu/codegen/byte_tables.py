"""Reads tables of 256 bytes, which stand for formulas of one byte."""

from foxfire.backends.cpu.machine.builder import Builder, Val

ENTRIES = 256
_REGISTER = 64


class ByteTable:
    """Where the processor can permute bytes, the table is held in four registers."""

    def __init__(self, k: Builder, address: Val) -> None:
        self._address = address
        starts = range(0, ENTRIES, _REGISTER) if k.target.permutes_bytes else ()
        self._quarters = [k.load(address + start, "i8", _REGISTER) for start in starts]

    def at(self, index: Val) -> Val:
        """The entries that the low bytes of some int32 name."""
        k = index.k
        if not self._quarters or index.lanes != k.lanes:
            return k.load(self._address + (index & (ENTRIES - 1)).to("i64"), "i8")
        low, high = (
            k.call("llvm.x86.avx512.vpermi2var.qi.512", a, index.bits_as("i8"), b, returns="i8", lanes=_REGISTER)
            for a, b in (self._quarters[:2], self._quarters[2:])
        )
        return k.select((index & ENTRIES // 2).eq(0), low.bits_as("i32"), high.bits_as("i32")).to("i8")
