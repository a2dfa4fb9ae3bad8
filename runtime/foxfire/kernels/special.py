"""The error function."""

import numpy as np

from foxfire.dtypes import Array
from foxfire.kernels.common import in_float32
from foxfire.kernels.registry import kernel


@kernel("Erf", since=9)
@in_float32
def erf(x: Array) -> Array:
    import scipy.special

    return np.asarray(scipy.special.erf(x)).astype(x.dtype, copy=False)
