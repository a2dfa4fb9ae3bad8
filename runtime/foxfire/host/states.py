"""What a run must know of a state that its model carries."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from foxfire.dtypes import Array, ValueType
from foxfire.host.binder import conform


@dataclass(frozen=True, eq=False)
class StateSpec:
    """A pair that has been checked against its model. `output` replaces the state, or is appended along `axis`.

    If the model has the state's rows on `rows_axis`, it is kept with that axis first, and `declared` says so.
    """

    input: str
    output: str
    declared: ValueType
    initial: Array
    axis: int | None
    rows_axis: int = 0

    def as_kept(self, value: Any) -> Any:
        """Check a value that is in the model's own form."""
        if not self.rows_axis:
            return conform(value, self.declared)
        shape = list(self.declared.shape or ())
        shape.insert(self.rows_axis, shape.pop(0))
        return np.moveaxis(conform(value, replace(self.declared, shape=tuple(shape))), self.rows_axis, 0)

    def as_in_model(self, kept: Array) -> Array:
        return np.moveaxis(kept, 0, self.rows_axis).copy() if self.rows_axis else kept
