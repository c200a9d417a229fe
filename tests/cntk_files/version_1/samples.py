"""The files, data and results that `record.py` wrote."""

import json
import lzma
import math
from pathlib import Path

import numpy as np


def _arrays(filename):
    index, _, data = lzma.decompress(Path(__file__).with_name(filename).read_bytes()).partition(
        b"\n"
    )
    start = 0
    for key, (dtype, shape) in json.loads(index).items():
        array = np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape)
        start += array.nbytes
        yield key, array


RECORDED = dict([*_arrays("saved.xz"), *_arrays("old.xz")])


def recorded_file(name):
    return RECORDED[f"{name}/file"].tobytes()
