"""The core tests, on two threads: those that show whether graphkit works on this system.

They need only pytest and onnxruntime beside graphkit. `--short` runs a part, for an emulated
processor. Other arguments go to pytest.
"""

import os
import sys
from pathlib import Path

import pytest

BOTH = ["tests/systems", "tests/ops/test_special_values.py", "tests/compiler/test_threads.py"]
SHORT = [
    *BOTH,
    "tests/ops/test_table.py::test_value",
    "tests/formats/test_old_files.py",
    "-k=not reference",
]
WHOLE = [
    *BOTH,
    "tests/ops/test_table.py",
    "tests/formats",
    "tests/test_onnx.py",
    "tests/compiler/test_kernels.py",
    "tests/compiler/test_processes.py",
    "tests/io/test_ctf.py",
]

os.chdir(Path(__file__).parents[2])
os.environ["GRAPHKIT_NUM_THREADS"] = "2"
options = [x for x in sys.argv[1:] if x != "--short"]
sys.exit(pytest.main(["-q", *(SHORT if "--short" in sys.argv else WHOLE), *options]))
