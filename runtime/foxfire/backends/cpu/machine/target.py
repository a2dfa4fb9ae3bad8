"""The processor that code is generated for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

# llvmlite takes this around every call, its finalizers' too. A fork waits for it, so the child gets LLVM whole.
LLVM_LOCK = llvm.ffi.lib._lock._lock
os.register_at_fork(before=LLVM_LOCK.acquire, after_in_parent=LLVM_LOCK.release, after_in_child=LLVM_LOCK.release)


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f",+{feature}," in f",{self.features},"

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")

    @property
    def has_masks(self) -> bool:
        return self.has("avx512bw")

    @property
    def permutes_bytes(self) -> bool:
        return self.has_masks and self.has("avx512vbmi")

    @property
    def lanes(self) -> int:
        """float32 elements in a vector register."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx") else 4

    @property
    def panel_vectors(self) -> int:
        """The width of the register tile, which has six rows: two vectors with 16 registers, four with 32."""
        return 2 if self.is_x86 and self.lanes < 16 else 4

    @property
    def panel_width(self) -> int:
        return self.panel_vectors * self.lanes

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        # For Intel's processors LLVM would split vpdpwssd in two, to shorten a wait that the tile does not have.
        features = self.features + ",+fast-dpwssd" * self.has_vnni
        return target.create_target_machine(self.cpu, features, opt=2, reloc="pic", codemodel="small", jit=True)


@functools.cache
def host_target() -> Target:
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
