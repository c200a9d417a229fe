import os
import subprocess
import sys

import pytest

from graphkit.backends.cpu.codegen.machine import host
from tests.compiler.random_programs import assert_backends_agree


@pytest.mark.parametrize("seed", range(60))
def test_kernels_agree_with_numpy(seed):
    assert_backends_agree(seed)


@pytest.mark.skipif(not host().has("avx2"), reason="needs a processor that can stand in for these")
@pytest.mark.parametrize(
    ("cpu", "features"), [("haswell", "+avx,+avx2,+fma,+f16c"), ("x86-64", "+sse2")]
)
def test_narrower_vectors_agree_with_numpy(cpu, features):
    script = (
        "from tests.compiler.random_programs import assert_backends_agree as check\n"
        "for seed in range(100, 110): check(seed)"
    )
    settings = {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)
