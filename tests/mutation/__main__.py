"""The long run: python -m tests.mutation [--files N] [--first SEED] [--backend cpu] [READER ...]"""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

root = Path(tempfile.mkdtemp(prefix="graphkit-mutation-"))
# The parsers are compiled afresh, so that reading past an array's end is an error.
os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(root / "numba"))
os.environ.update(GRAPHKIT_GUARD="1", GRAPHKIT_CACHE_DIR=str(root / "kernels"))

import graphkit as C  # noqa: E402
from tests.mutation.campaign import campaign  # noqa: E402
from tests.mutation.readers import READERS  # noqa: E402

parser = argparse.ArgumentParser(description="Feed damaged files to graphkit's readers.")
parser.add_argument("readers", nargs="*", default=READERS, help=", ".join(READERS))
parser.add_argument("--files", type=int, default=10_000, help="how many for each reader")
parser.add_argument("--first", type=int, default=0, help="the first file's seed")
parser.add_argument("--backend", default="reference", help="what runs the models that load")
options = parser.parse_args()

is_sound = True
for name in options.readers:
    (root / name).mkdir()
    seeds = range(options.first, options.first + options.files)
    with C.debugging.use_backend(options.backend):
        counts, faults = campaign(READERS[name], seeds, root / name, is_long=True)
    print(f"{name}: {dict(counts)}", flush=True)
    for seed, fault in faults.items():
        print(f"  {root / name / str(seed)}.ckp: {fault!r}", flush=True)
    is_sound &= not faults
if is_sound:
    shutil.rmtree(root)
sys.exit(not is_sound)
