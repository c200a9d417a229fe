"""A loop nest as CUDA kernels.

Neighbouring threads take neighbouring turns of the loop along which most addresses are consecutive,
so their loads coalesce. A reduction is folded by each thread, then by its block in shared memory,
then, if several blocks shared it, by a second kernel. A scatter adds atomically.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from graphkit.backends.cuda.kernels.launches import (
    CULPRIT,
    FAILED,
    Area,
    Chip,
    Clear,
    Launch,
    ceil_div,
)
from graphkit.backends.cuda.kernels.source import (
    Source,
    cast,
    constant,
    element,
    formula,
    type_name,
)
from graphkit.compiler.memory import Temporary
from graphkit.compiler.nest import (
    Address,
    Check,
    Compute,
    Constant,
    Index,
    Load,
    Nest,
    Write,
    loop_name,
    operands_of,
)
from graphkit.ir import FLOAT64, INT64, identity_of, product, symbol
from graphkit.ir.sizes import evaluate

#: A thread folds at most about this many elements, which keeps float32 sums accurate.
_MAX_TURNS = 512
#: Further blocks share a reduction only if each thread still has this many.
_MIN_TURNS = 8
_WARP = 32


def nest_launches(
    nest: Nest, buffers: Sequence[Area], sizes: Mapping[str, int], chip: Chip
) -> list[Launch | Clear]:
    """All that it takes to run a nest."""
    scattered = {x.address.buffer for x in nest.writes if x.address.lookup is not None}
    return [
        *[Clear([buffers[number]]) for number in sorted(scattered)],
        *[x for part in _parts(nest, chip) for x in part.launches(buffers, sizes)],
    ]


def merge_launches(
    combine: str, dtype: np.dtype, partial: Temporary, result: Area, parts: int, chip: Chip
) -> list[Launch | Clear]:
    """Fold the `parts` arrays that lie one after another in `partial`."""
    part, position, length = symbol(loop_name(0)), symbol(loop_name(1)), symbol("length")
    load = Load(Address(0, part * length + position), None, dtype)
    nest = Nest(
        (symbol("parts"), length), (load,), (Write(Address(1, position), 0, combine, length),)
    )
    sizes = {"parts": parts, "length": partial.size // dtype.itemsize // parts}
    return nest_launches(nest, (partial, result), sizes, chip)


def _is_reduction(write: Write) -> bool:
    return write.combine is not None and write.address.lookup is None


@functools.lru_cache(maxsize=1024)
def _parts(nest: Nest, chip: Chip) -> list[_Part]:
    """A kernel for each set of loops that is reduced over. The other writes join the last."""
    groups: dict[tuple[int, ...], list[Write]] = {}
    for write in filter(_is_reduction, nest.writes):
        folded = tuple(x for x in range(len(nest.extents)) if write.address.step(x) == 0)
        groups.setdefault(folded, []).append(write)
    others = [write for write in nest.writes if not _is_reduction(write)]
    groups.setdefault([(), *groups][-1], []).extend(others)
    return [_Part(nest._replace(writes=(*x,)), folded, chip) for folded, x in groups.items()]


class _Part:
    """One kernel. A block works on `rows` results at a time, with `lanes` threads for each."""

    def __init__(self, nest: Nest, folded: tuple[int, ...], chip: Chip) -> None:
        self._nest, self._chip, self._symbols = nest, chip, nest.size_symbols()
        self._reductions = list(filter(_is_reduction, nest.writes))
        needed = {x for write in nest.writes for x in (write.value, write.address.lookup)}
        for number, item in reversed(list(enumerate(nest.body))):
            if number in needed or isinstance(item, Check):
                needed.update([number, *operands_of(item)])
        self._body = {number: item for number, item in enumerate(nest.body) if number in needed}
        loads = [item for item in self._body.values() if isinstance(item, Load)]
        self._dtypes = {x.address.buffer: x.dtype for x in loads}
        self._dtypes |= {x.address.buffer: nest.body[x.value].dtype for x in nest.writes}
        # There is no atomic addition of narrow integers.
        self._is_serial = any(
            x.address.lookup is not None and nest.body[x.value].dtype.itemsize < 4
            for x in nest.writes
        )
        addresses = [x.address for x in loads] + [x.address for x in nest.writes]
        fastest_first = sorted(
            reversed(range(len(nest.extents))),
            key=lambda loop: -sum(address.step(loop) == 1 for address in addresses),
        )
        self._kept = [loop for loop in fastest_first if loop not in folded]
        self._folded = [loop for loop in fastest_first if loop in folded]
        self._are_lanes_neighbours = bool(folded) and fastest_first[0] in folded
        self._results, self._turns = [
            product(nest.extents[loop] for loop in loops) for loops in (self._kept, self._folded)
        ]
        arrays = {"failed": INT64, "culprit": FLOAT64}
        arrays |= {f"buffer{number}": dtype for number, dtype in self._dtypes.items()}
        self._source = Source(arrays, ["rows", "parts"] * bool(self._reductions), self._symbols)
        if self._reductions:
            self._write_block_loop()
        else:
            self._write_grid_loop()
        self._kernel = self._source.kernel()

    def launches(self, buffers: Sequence[Area], sizes: Mapping[str, int]) -> list[Launch | Clear]:
        chip = self._chip._replace(threads=1, blocks=1) if self._is_serial else self._chip
        results, turns = evaluate(self._results, sizes), evaluate(self._turns, sizes)
        own, numbers = {k: buffers[k] for k in self._dtypes}, [sizes[x] for x in self._symbols]
        blocks, merges = ceil_div(results, chip.threads), []
        if self._reductions:
            rows, parts = self._shares(results, turns, chip)
            blocks, numbers = ceil_div(results, rows) * parts, [rows, parts, *numbers]
            for write in self._reductions if parts > 1 else ():
                number, combine = write.address.buffer, str(write.combine)
                dtype = self._dtypes[number]
                own[number] = partial = Temporary(parts * results * dtype.itemsize)
                merges += merge_launches(combine, dtype, partial, buffers[number], parts, chip)
        arrays = [FAILED, CULPRIT, *own.values()]
        grid = max(1, min(blocks, chip.blocks)), chip.threads
        return [Launch(self._kernel, *grid, arrays, numbers), *merges]

    def _shares(self, results: int, turns: int, chip: Chip) -> tuple[int, int]:
        """How many results a block takes at a time, and how many blocks share each."""
        if self._are_lanes_neighbours:
            rows = chip.threads // min(chip.threads, _power_of_two(ceil_div(turns, 4)))
        else:
            rows = chip.threads // min(chip.threads, _power_of_two(ceil_div(turns, _MIN_TURNS)))
            rows = min(max(rows, _WARP), chip.threads, _power_of_two(results))
        each = ceil_div(turns, chip.threads // rows)
        busy = min(chip.blocks // ceil_div(results, rows), each // _MIN_TURNS)
        return rows, max(1, busy, each // _MAX_TURNS)

    def _write_grid_loop(self) -> None:
        source = self._source
        source.add(f"count = {source.size(self._results)} if failed[0] == 0 else 0")
        source.add("first = cuda.blockIdx.x * np.int64(cuda.blockDim.x) + cuda.threadIdx.x")
        with source.block("for result in range(first, count, cuda.gridDim.x * cuda.blockDim.x)"):
            self._split("result", self._kept)
            self._write_turn()

    def _write_block_loop(self) -> None:
        source, results = self._source, self._source.size(self._results)
        folds = [(x, self._nest.body[x.value].dtype) for x in self._reductions]
        for k, (_, dtype) in enumerate(folds):
            source.add(f"shared{k} = cuda.shared.array({self._chip.threads}, {type_name(dtype)})")
        source.add("thread, lanes = np.int64(cuda.threadIdx.x), cuda.blockDim.x // rows")
        if self._are_lanes_neighbours:
            source.add("row, lane, apart = thread // lanes, thread % lanes, 1")
        else:
            source.add("row, lane, apart = thread % rows, thread // rows, rows")
        source.add(f"tiles = ({results} + rows - 1) // rows")
        with source.block("for tile in range(cuda.blockIdx.x, tiles * parts, cuda.gridDim.x)"):
            source.add("part, result = tile // tiles, tile % tiles * rows + row")
            # Idle threads must reach the barriers too.
            source.add(f"is_busy = result < {results} and failed[0] == 0")
            self._split("result", self._kept)
            for k, (write, dtype) in enumerate(folds):
                source.add(f"total{k} = {constant(identity_of(str(write.combine), dtype), dtype)}")
            source.add(f"count = {source.size(self._turns)} if is_busy else 0")
            with source.block("for turn in range(part * lanes + lane, count, parts * lanes)"):
                self._split("turn", self._folded)
                self._write_turn()
            source.add("width = lanes // 2")
            with source.block("while width > 0"):
                source.add(*[f"shared{k}[thread] = total{k}" for k in range(len(folds))])
                source.add("cuda.syncthreads()")
                with source.block("if lane < width"):
                    for k, write in enumerate(self._reductions):
                        source.add(f"other{k} = shared{k}[thread + width * apart]")
                        self._fold(write, f"other{k}")
                source.add("cuda.syncthreads()", "width //= 2")
            with source.block("if is_busy and lane == 0"):
                for k, write in enumerate(self._reductions):
                    place = f"part * {results} + {source.size(write.address.offset)}"
                    source.add(f"{element(f'buffer{write.address.buffer}', place)} = total{k}")

    def _split(self, number: str, loops: list[int]) -> None:
        self._source.split(number, [(loop_name(x), self._nest.extents[x]) for x in loops])

    def _fold(self, write: Write, value: str) -> None:
        total, dtype = f"total{self._reductions.index(write)}", self._nest.body[write.value].dtype
        self._source.add(f"{total} = {formula(str(write.combine), (total, value), dtype)}")

    def _write_turn(self) -> None:
        source = self._source
        for number, item in self._body.items():
            if isinstance(item, Check):
                self._write_check(f"v{number}", item)
            else:
                source.add(f"v{number} = {self._value(item)}")
        for write in self._nest.writes:
            buffer, place = f"buffer{write.address.buffer}", self._position(write.address)
            if _is_reduction(write):
                self._fold(write, f"v{write.value}")
            elif write.combine and not self._is_serial:
                source.add(f"cuda.atomic.add({buffer}, np.uint64({place}), v{write.value})")
            else:
                source.add(f"{element(buffer, place)} {'+' * bool(write.combine)}= v{write.value}")

    def _value(self, item: Constant | Index | Load | Compute) -> str:
        if isinstance(item, Constant):
            return constant(item.value, item.dtype)
        if isinstance(item, Index):
            return f"np.int64{self._source.size(item.expression)}"
        if isinstance(item, Load):
            loaded = element(f"buffer{item.address.buffer}", self._position(item.address))
            otherwise = f" if v{item.guard} else {constant(0, item.dtype)}"
            return loaded if item.guard is None else loaded + otherwise
        operands = [f"v{operand}" for operand in item.operands]
        if item.function == "cast":
            return cast(operands[0], self._nest.body[item.operands[0]].dtype, item.dtype)
        return formula(item.function, operands, item.dtype)

    def _position(self, address: Address) -> str:
        offset, stride = map(self._source.size, (address.offset, address.stride))
        if address.lookup is None:
            return offset
        return f"{offset} + np.int64(v{address.lookup}) * {stride}"

    def _write_check(self, name: str, item: Check) -> None:
        source, value, dtype = self._source, f"v{item.value}", self._nest.body[item.value].dtype
        bound = source.size(item.bound)
        if dtype.kind == "f":
            is_whole = f"abs({value}) < {constant(2.0**62, dtype)}"
        else:
            is_whole = f"{value} < np.uint64({2**62})" if dtype == np.uint64 else "True"
        source.add(f"index = np.int64({value}) if {is_whole} else np.int64({-(2**62)})")
        is_fail = isinstance(item.bound, int) and item.bound < 0
        is_wrong = "index != 0" if is_fail else f"not -{bound} <= index < {bound}"
        with source.block(f"if {is_wrong}" + f" and v{item.guard}" * (item.guard is not None)):
            with source.block("if cuda.atomic.add(failed, 0, 1) == 0"):
                source.add(f"failed[1], culprit[0] = {bound}, np.float64({value})")
            source.add("break")
        source.add(f"{name} = {type_name(item.dtype)}(index + {bound} if index < 0 else index)")


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
