"""How fast a sweep of a CTF file is read: reading.py [TOOLKIT [MEGABYTES]]

TOOLKIT is graphkit or cntk, so this file stays valid Python 3.6. Times are CPU time.
"""

import importlib
import os
import sys
import tempfile
import time

import numpy as np

MINIBATCH_SIZE = 256
ROWS = 2000
SIZES = {"pixels": 784, "floats": 100, "bags": 50000, "words": 50000}


def lines(kind: str) -> str:
    """A few thousand lines of one kind of data."""
    rng = np.random.RandomState(0)
    if kind == "pixels":
        rows = rng.randint(256, size=(ROWS, 784)) * (rng.rand(ROWS, 784) < 0.2)
    elif kind == "floats":
        rows = [[f"{x:.6f}" for x in rng.randn(100)] for _ in range(ROWS)]
    elif kind == "bags":
        rows = [[f"{i}:{rng.rand():.3f}" for i in rng.randint(50000, size=30)] for _ in range(ROWS)]
    else:
        rows = [[f"{rng.randint(50000)}:1"] for _ in range(ROWS)]
    steps = 20 if kind == "words" else 1
    return "".join(
        f"{n // steps} |x {' '.join(map(str, row))} |y {n % 10}:1\n" for n, row in enumerate(rows)
    )


def sweep(toolkit: str, path: str, kind: str, randomize: bool) -> float:
    """The seconds that it takes to open the file and read all of it in minibatches."""
    io = importlib.import_module(toolkit).io
    began = time.process_time()
    streams = io.StreamDefs(
        x=io.StreamDef("x", SIZES[kind], is_sparse=kind in ("bags", "words")),
        y=io.StreamDef("y", 10, is_sparse=True),
    )
    source = io.MinibatchSource(
        io.CTFDeserializer(path, streams), randomize=randomize, max_sweeps=1
    )
    while source.next_minibatch(MINIBATCH_SIZE):
        pass
    return time.process_time() - began


def main(toolkit: str = "graphkit", megabytes: str = "100") -> None:
    """Print the speed for each kind of data, in order and shuffled."""
    print("data    MB/s in order  MB/s shuffled")
    for kind in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            path, text = os.path.join(folder, "data.ctf"), lines(kind)
            with open(path, "w") as file:
                file.write(text)
                file.flush()
                sweep(toolkit, path, kind, False)  # loads the parser
                file.writelines([text] * int(float(megabytes) * 1e6 / len(text)))
            size = os.path.getsize(path) / 1e6
            speeds = [size / sweep(toolkit, path, kind, shuffle) for shuffle in (False, True)]
        print(f"{kind:7} {speeds[0]:13.0f} {speeds[1]:14.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
