"""What kernels are compiled for. LLVM writes PTX, which NVIDIA's driver finishes for its GPU."""

from typing import NamedTuple

from cuda import pathfinder

#: PTX for one of these also runs on every later GPU.
_CAPABILITIES = (7, 5), (8, 0), (8, 6), (8, 9), (9, 0)

#: All that a kernel can do on a GPU and not on a CPU.
_PRIMITIVES = """
define i32 @gpu_thread() alwaysinline {
  %number = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %number
}
define i32 @gpu_block() alwaysinline {
  %number = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %number
}
define i32 @gpu_blocks() alwaysinline {
  %count = call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x()
  ret i32 %count
}
define i32 @gpu_instance() alwaysinline {
  %number = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.y()
  ret i32 %number
}
define void @gpu_barrier() alwaysinline convergent {
  call void @llvm.nvvm.barrier.sync(i32 0)
  ret void
}
define i32 @gpu_shuffle(i32 %bits, i32 %apart) alwaysinline convergent {
  %other = call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 %bits, i32 %apart, i32 31)
  ret i32 %other
}
define void @gpu_exit() alwaysinline convergent {
  call void @llvm.nvvm.membar.gl()
  call void @llvm.nvvm.exit()
  unreachable
}
define void @gpu_add(ptr addrspace(1) %cell, float %x) alwaysinline {
  call void asm sideeffect "red.global.add.f32 [$0], $1;", "l,f,~{memory}"
      (ptr addrspace(1) %cell, float %x)
  ret void
}
"""
_ADD_FOUR = """
define void @gpu_add4(ptr addrspace(1) %cells, float %x, float %y, float %z, float %w) {
  call void asm sideeffect "INSTRUCTIONS", "l,f,f,f,f,~{memory}"
      (ptr addrspace(1) %cells, float %x, float %y, float %z, float %w)
  ret void
}
"""
_AS_ONE = "red.global.add.v4.f32 [$0], {$1, $2, $3, $4};"
_AS_FOUR = " ".join(f"red.global.add.f32 [$0+{4 * k}], ${k + 1};" for k in range(4))


class Machine(NamedTuple):
    """A kind of GPU by LLVM's names, with the libraries that its kernels call."""

    triple: str
    cpu: str
    features: str
    primitives: str
    mathematics: str


def machine_for(capability: tuple[int, int]) -> Machine:
    """That for a GPU's compute capability."""
    major, minor = known = max(x for x in _CAPABILITIES if x <= capability)
    add_four = _ADD_FOUR.replace("INSTRUCTIONS", _AS_ONE if known >= (9, 0) else _AS_FOUR)
    libraries = _PRIMITIVES + add_four, str(pathfinder.find_bitcode_lib("device"))
    return Machine("nvptx64-nvidia-cuda", f"sm_{major}{minor}", "+ptx83", *libraries)
