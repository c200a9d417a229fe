"""`TopIndices`: each thread counts the elements that beat its own, which gives that its place."""

from collections.abc import Mapping

from graphkit.backends.cuda.kernels.launches import Chip, Launch, ceil_div
from graphkit.backends.cuda.kernels.source import Kernel
from graphkit.ir import INT64, Node, product
from graphkit.ir.sizes import evaluate

_SOURCE = """
def kernel(keys, places, rows, length, count):
    first = cuda.blockIdx.x * np.int64(cuda.blockDim.x) + cuda.threadIdx.x
    for item in range(first, rows * length, cuda.gridDim.x * cuda.blockDim.x):
        row, own = item // length, item % length
        key, place, other = keys[item], 0, 0
        while other < length and place < count:
            rival = keys[row * length + other]
            if rival == key or (rival != rival and key != key):
                place += 1 if other < own else 0
            elif rival > key or rival != rival:
                place += 1
            other += 1
        if place < count:
            places[row * count + place] = own
"""


def top_launch(keys: Node, places: Node, sizes: Mapping[str, int], chip: Chip) -> Launch:
    """The positions of the largest elements of each row, largest first."""
    shape = product(keys.shape[:-1]), keys.shape[-1], places.shape[-1]
    rows, length, count = [evaluate(size, sizes) for size in shape]
    grid = max(1, min(ceil_div(rows * length, chip.threads), chip.blocks)), chip.threads
    return Launch(
        Kernel(_SOURCE, (keys.dtype, INT64), 3), *grid, [keys, places], [rows, length, count]
    )
