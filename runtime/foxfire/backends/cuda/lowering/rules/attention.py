"""The attention primitive, and the cache that GroupQueryAttention extends."""

from foxfire.backends.cuda.codegen.attention import MAX_HEAD_SIZE, attend
from foxfire.backends.cuda.codegen.caches import append_to_past
from foxfire.backends.cuda.lowering.emitter import CudaEmitter
from foxfire.backends.cuda.lowering.site import CUDA_LOWERINGS, CudaSite, lowers
from foxfire.compiler.ir.attention import Attention
from foxfire.compiler.ir.terms import source
from foxfire.compiler.ir.views import View
from foxfire.compiler.lower.attention import Abilities, emits_attention
from foxfire.compiler.lower.site import SINGLE, Standalone
from foxfire.operators.record import PRIVATE

# Pages are in the host's memory, where what a kernel wrote to its own copy would never arrive.
_ABILITIES = Abilities(has_pages=False, keeps_float16=True, rounds=True, max_head_size=MAX_HEAD_SIZE)


@emits_attention(CUDA_LOWERINGS, _ABILITIES)
def emit_attention(emitter: CudaEmitter, attention: Attention) -> None:
    out = attention.out
    emitter.launch(attend(attention, source("float32").cast(out.dtype), may_round=emitter.may_round), out)


@lowers("AppendCache", domain=PRIVATE)
def append_cache(site: CudaSite) -> Standalone:
    site.require_types(SINGLE, 1)
    site.require_types((site.dtype(1),), 0)
    site.require_types(("int32", "int64"), 2)
    (total,) = site.shapes[site.input(3)].contents or ()

    def emit() -> list[View]:
        out = View.fresh(site.out_dtype, site.out_shape)
        past, last_keys = site.view(0) if site.has(0) else None, site.emitter.reshape(site.view(2), out.shape[:1])
        return [site.emitter.launch(append_to_past(past, site.view(1), last_keys, total, out), out)]

    return Standalone(emit)
