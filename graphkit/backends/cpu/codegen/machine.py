"""The processor that kernels are written for."""

import functools
import os
from typing import NamedTuple

import numpy as np
from llvmlite import binding


class Machine(NamedTuple):
    """A processor, by LLVM's names for it and its features."""

    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        """Whether it runs x86-64 code. Anything else is taken to have 128-bit vectors, like Arm."""
        return self.triple.startswith("x86")

    def has(self, feature: str) -> bool:
        """Whether it has an extension of the instruction set."""
        return f"+{feature}" in self.features.split(",")

    @property
    def vector_bytes(self) -> int:
        """The width of a vector register."""
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @property
    def vector_registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.has("avx512f") or not self.is_x86 else 16

    @property
    def gathers_quickly(self) -> bool:
        """Whether its gather instruction beats a load for each lane. AMD's does not."""
        return not self.cpu.startswith("znver")

    def lanes(self, dtype: np.dtype) -> int:
        """How many elements of `dtype` fill a vector."""
        return self.vector_bytes // dtype.itemsize


@functools.cache
def host() -> Machine:
    """The processor that numba compiles for: this one, unless its settings name another."""
    cpu = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
    found = "" if cpu == "generic" else binding.get_host_cpu_features().flatten()
    return Machine(binding.get_process_triple(), cpu, os.environ.get("NUMBA_CPU_FEATURES", found))
