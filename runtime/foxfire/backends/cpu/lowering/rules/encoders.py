"""Encoders of numbered categories."""

import numpy as np

from foxfire.backends.cpu.codegen.keys import ELEMENTS_IN_CHUNK, translate
from foxfire.backends.cpu.lowering.emitter import CpuEmitter
from foxfire.backends.cpu.lowering.site import CpuSite, lowers
from foxfire.compiler.ir.constants import view_of_array
from foxfire.compiler.ir.terms import Term, apply, load, position
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.site import Fusible, Standalone, require
from foxfire.dtypes import Array
from foxfire.graph.symbolic import ceil_div, product
from foxfire.operators.calling import prepare
from foxfire.operators.ml.features import Translation
from foxfire.operators.record import ML


def _translated(emitter: CpuEmitter, x: View, keys: Array, values: Array, *, must_find: bool = False) -> View:
    """As the interpreter's Translation. `x` is converted to the type of the `keys`."""
    if not x.is_dense or x.dtype != keys.dtype:
        x = emitter.copy(x, range(x.rank), keys.dtype.name)
    ordered, from_end = np.unique(keys[::-1], return_index=True)  # NaN comes last, and once.
    is_number, places = ordered == ordered, len(keys) - 1 - from_end
    for_nan = -1 if is_number.all() else places[-1]
    out, size = View.fresh(values.dtype.name, x.shape), product(x.shape)
    emitter.step(
        translate,
        out,
        ceil_div(size, ELEMENTS_IN_CHUNK),
        0,
        x=x.address,
        size=size,
        keys=view_of_array(ordered).address,
        count=int(is_number.sum()),
        key_type=x.dtype,
        values=view_of_array(values[[*places[is_number], for_nan, -1]]).address,
        value_type=out.dtype,
        must_find=must_find,
        out=out.address,
    )
    return out


@lowers("LabelEncoder", "from numbers to numbers", ML)
def label_encoder(site: CpuSite) -> Standalone:
    site.require_native_types()
    table = prepare(site.node, site.opset, {})
    require(isinstance(table, Translation) and table.keys.size, "keys that are numbers")
    assert isinstance(table, Translation)
    require((site.dtype(), site.out_dtype) == (table.keys.dtype, table.values.dtype), "keys of the input's type")
    return Standalone(lambda: [_translated(site.emitter, site.view(), table.keys, table.values)])


@lowers("OneHotEncoder", "numbers", ML)
def one_hot_encoder(site: CpuSite) -> Fusible:
    site.require_types(("float32", "float64", "int32", "int64"))
    categories, must_find = np.array(site.attribute("cats_int64s", ()), np.int64), not site.attribute("zeros", 1)
    require(categories.size, "categories that are numbers")

    def build() -> Term:
        numbers = np.append(np.arange(len(categories)), -1)
        places = _translated(site.emitter, site.view(), categories, numbers, must_find=must_find)
        return apply("equal", load(places.pad_rank(after=1)), position((len(categories),), (1,))).cast("float32")

    return Fusible(build, inlines=())
