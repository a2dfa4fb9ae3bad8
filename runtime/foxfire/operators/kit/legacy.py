"""The forms that many operators had in early opsets. Each function gives a record's kernels, by opset."""

from collections.abc import Callable
from typing import Any

from foxfire.dtypes import Array
from foxfire.operators.kit.arrays import broadcast_shape, mismatch, normalize_axis


def with_memory_hint(kernel: Callable[..., Any]) -> dict[int, Callable[..., Any]]:
    """Before opset 6 there is `consumed_inputs`, a hint about memory that changes no result."""

    def hinted(*inputs: Array, consumed_inputs: object = None, **attributes: Any) -> Any:
        return kernel(*inputs, **attributes)

    return {1: hinted, 6: kernel}


def with_explicit_broadcast(kernel: Callable[[Array, Array], Array]) -> dict[int, Callable[..., Any]]:
    """Before opset 7 only the second input broadcasts, when asked to, and its dimensions start at `axis`."""

    def explicit(
        a: Array, b: Array, *, axis: int | None = None, broadcast: int = 0, consumed_inputs: object = None
    ) -> Array:
        if broadcast and b.size == 1:
            b = b.reshape(())
        elif broadcast and axis is not None:
            b = b.reshape(b.shape + (1,) * (a.ndim - normalize_axis(axis, a.ndim) - b.ndim))
        if (broadcast_shape(a.shape, b.shape) if broadcast else b.shape) != a.shape:
            raise mismatch(f"shape {list(b.shape)} does not fit {list(a.shape)} with broadcast={broadcast}")
        return kernel(a, b)

    return {1: explicit, 7: kernel}
