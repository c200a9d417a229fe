"""A user's numba function as a kernel. It is imported only for programs that have one.

The arguments are the counts of samples and of chunks, then for each array its address, the bytes
from one sample to the next, and its shape.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from graphkit import ir
from graphkit.backends.compiling import undisturbed
from graphkit.backends.cpu.codegen.code import Kernel, Launch, chunk_count
from graphkit.ir import Node
from graphkit.ir.sizes import evaluate

#: The work is unknown; this guess for each element decides whether samples are shared out.
_CYCLES_PER_ELEMENT = 100


def launches(
    call: ir.NativeCall, buffers: Sequence[Node], sizes: Mapping[str, int]
) -> list[Launch]:
    """For the call's operands, then its results."""
    leading = (*call.leading, *[call.dynamic] * len(call.results))
    shapes = [[evaluate(size, sizes) for size in buffer.shape] for buffer in buffers]
    samples, arguments, kinds = math.prod(shapes[-1][: call.dynamic]), list[Any](), []
    for number, (buffer, shape, skipped) in enumerate(zip(buffers, shapes, leading, strict=True)):
        arguments += [
            buffer,
            bool(skipped) * math.prod(shape[skipped:]) * buffer.dtype.itemsize,
            *shape[skipped:],
        ]
        is_input = number < len(call.leading)
        kinds.append(
            types.Array(numba.from_dtype(buffer.dtype), len(shape) - skipped, "C", is_input)
        )
    cycles = _CYCLES_PER_ELEMENT * sum(map(math.prod, shapes))
    chunks = chunk_count(cycles, samples)
    return [
        Launch(
            _compiled(call.function, tuple(kinds)), [samples, chunks, *arguments], chunks, cycles
        )
    ]


@functools.lru_cache(maxsize=256)
def _compiled(function: Any, kinds: tuple[Any, ...]) -> Kernel:
    problem = -ir.NUMBA_FAILED

    @intrinsic
    def arrays_of(typing_context: Any, words: Any, sample: Any) -> Any:
        return types.Tuple(kinds)(words, sample), functools.partial(_write_arrays, kinds)

    def run_chunk(words: Any, chunk: int, scratch: Any) -> int:
        try:
            for sample in range(chunk * words[0] // words[1], (chunk + 1) * words[0] // words[1]):
                returned = function(*arrays_of(words, sample))
                if returned is not None:
                    raise ValueError
        except Exception:
            scratch[1] = problem
            return 1
        return 0

    signature = types.int64(types.CPointer(types.int64), types.int64, types.CPointer(types.float64))
    kernel = Kernel()
    with undisturbed():
        kernel.compiled = numba.cfunc(signature)(run_chunk)
    return kernel


def _write_arrays(
    kinds: Sequence[Any], context: Any, builder: Any, signature: Any, arguments: Any
) -> Any:
    words, sample = arguments
    constant = functools.partial(context.get_constant, types.int64)
    loaded = (
        builder.load(builder.gep(words, [constant(position)])) for position in range(2, 2**31)
    )
    arrays = []
    for kind in kinds:
        address = builder.add(next(loaded), builder.mul(next(loaded), sample))
        shape, strides = (
            [next(loaded) for _ in range(kind.ndim)],
            [constant(kind.dtype.bitwidth // 8)],
        )
        for length in reversed(shape):
            strides.insert(0, builder.mul(strides[0], length))
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(address, array.data.type)
        populate_array(array, data, shape, strides[1:], strides[-1], meminfo=None)
        arrays.append(array._getvalue())
    return context.make_tuple(builder, signature.return_type, arrays)
