"""The steps of If, Loop and Scan that no formula can be."""

from foxfire.backends.cpu.machine.builder import JUMP_WORD, Builder, Val


def jump(k: Builder, chunk: Val, scratch: Val, *, condition: Val, when: bool, distance: Val) -> None:
    holds = k.load(condition, "i8").ne(0)
    k.store(k.parameters[1] + JUMP_WORD * 8, k.select(holds if when else ~holds, distance, 0))


def stack_row(k: Builder, chunk: Val, scratch: Val, *, row: Val, size: Val, number: Val, stack: Val) -> None:
    k.call("memcpy", stack + k.load(number) * size, row, size, returns="ptr")
