"""The kernel for a loop nest, or for several that work on the same rows.

The loops of a nest are kept or folded. A turn of the kept ones is a result, and has a group of
threads. Those share the turns of the folded loops, and then combine their totals. Neighbouring
threads take neighbouring elements, up to four each, so that their loads join into wide ones.

In a softmax or a normalisation, a row's total is needed all along that row. So those nests are
stages of one kernel. A thread has the same elements in each stage, and keeps them in registers.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphkit.backends.codegen.functions import cast, to_index
from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import ceil_div
from graphkit.backends.cuda.kernels.thread import (
    FUNCTIONS,
    THREADS,
    Grid,
    Kernel,
    gathered,
    vector_at,
)
from graphkit.compiler.nest import (
    Address,
    Check,
    Compute,
    Constant,
    Index,
    Instruction,
    Load,
    Nest,
    Write,
    loop_name,
)
from graphkit.ir import FLOAT32, INT64, Size, identity_of, product, symbol
from graphkit.ir.sizes import coefficient, divides, evaluate, symbols_of

#: A row stays in registers if a thread has at most this many turns of it, and this many vectors
#: of all the buffers together.
HELD_TURNS, _HELD_VECTORS = 8, 36


class Stage(NamedTuple):
    """A nest whose buffers are the kernel's. Its loops are listed with the fastest last."""

    nest: Nest
    kept: tuple[int, ...]
    folded: tuple[int, ...]
    #: The loop along which a thread takes several elements.
    vector: int | None

    def turns(self, loops: Sequence[int], lanes: int = 1) -> Size:
        """How many turns these loops have together."""
        return product(self.nest.extents[x] // (lanes if x == self.vector else 1) for x in loops)


class Shape(NamedTuple):
    """How threads share the work."""

    lanes: int
    group: int
    #: Whether blocks write to copies of the sums, which are merged later. The first number that the
    #: kernel takes is then how many parts a fold has, and the second how many copies a scatter.
    has_copies: bool
    #: Which buffers start at a multiple of `lanes` elements.
    aligned: tuple[bool, ...]


def is_fold(write: Write) -> bool:
    """Whether it is a reduction, and not a plain store or a scatter."""
    return write.combine is not None and write.address.lookup is None


def symbols_in(stages: Sequence[Stage]) -> list[str]:
    """The sizes that the kernel takes."""
    return sorted({name for stage in stages for name in stage.nest.size_symbols()})


class Nests(Kernel):
    """Stages with equally many results."""

    def __init__(self, stages: tuple[Stage, ...], shape: Shape, is_narrow: bool) -> None:
        dtypes = {k: dtype for stage in stages for k, dtype in stage.nest.dtypes().items()}
        super().__init__([dtypes[k] for k in range(len(dtypes))], is_narrow, stages, shape)
        self._stages, self._shape = stages, shape
        self.can_fail = any(x.nest.can_fail for x in stages)

    def write(self, code: Grid, buffers: list[Pointer], numbers: list[Number]) -> None:
        first, (lanes, group, has_copies, _) = self._stages[0], self._shape
        parts, copies = [x.to(code.index) for x in numbers[:2]] if has_copies else (1, 1)
        sizes = dict(zip(symbols_in(self._stages), numbers[2 * has_copies :], strict=True))
        along = {
            address.buffer
            for x in self._stages
            for address in x.nest.addresses()
            if x.vector is not None and address.step(x.vector) != 0
        }
        held = 0 if has_copies else min(HELD_TURNS, _HELD_VECTORS // max(1, len(along)))
        writer, slots = _Writer(code, self._shape, buffers, sizes, held), THREADS // group
        if first.vector in first.folded:
            slot, member, apart = code.place // group, code.place % group, 1
        else:
            slot, member, apart = code.place % slots, code.place // slots, slots
        results = writer.size(first.turns(first.kept, lanes))
        tiles = ceil_div(results, slots)
        with code.loop(code.block, tiles * parts, code.blocks) as tile:
            part, tile = (tile // tiles, tile % tiles) if has_copies else (code.number(0), tile)
            writer.counters |= {"part": part, "copy": code.block % copies}
            # A thread without a result repeats the last, since it must take part in each shuffle.
            result = tile * slots + slot
            share = _Share(result < results, member, part * group + member, parts * group, apart)
            for stage in self._stages:
                writer.write_stage(stage, result.at_most(results - 1), share)


class _Share(NamedTuple):
    """A thread's place in its group, and its turns of the folded loops."""

    is_busy: Number
    member: Number
    start: Number
    step: Number | int
    apart: int


class _Writer:
    """Writes one stage after another."""

    def __init__(
        self, code: Grid, shape: Shape, buffers: list[Pointer], sizes: dict[str, Number], held: int
    ) -> None:
        self._code, self._shape, self._buffers, self._sizes = code, shape, buffers, sizes
        self._held_turns = held
        self.counters = {name: size.to(code.index) for name, size in sizes.items()}
        #: What earlier stages wrote to a buffer: for the whole row, or in one of a thread's turns.
        self._held: dict[tuple[int, int | None], Number] = {}

    def size(self, size: Size) -> Number:
        return self._code.number(evaluate(size, self.counters))

    def write_stage(self, stage: Stage, result: Number, share: _Share) -> None:
        code, nest, self._stage, self._is_busy = self._code, stage.nest, stage, share.is_busy
        self._lanes = 1 if stage.vector is None else self._shape.lanes
        self._split(result, stage.kept)
        is_first = share.is_busy & share.member.equals(0)
        if not stage.folded:
            self._write_turn(None, is_first)
            return
        totals = {x: code.variable(self._identity(x)) for x in nest.writes if is_fold(x)}
        for number, turn, is_real in self._turns(share):
            self._split(turn, stage.folded)
            values = self._write_turn(number, share.is_busy & is_real)
            for write, total in totals.items():
                term = is_real.select(values[write.value], self._identity(write))
                total.set(FUNCTIONS[str(write.combine)](total.get(), term))
        self._split(code.number(0), stage.folded)
        for write, total in totals.items():
            value, combine = total.get(), str(write.combine)
            value = value.fold(FUNCTIONS[combine]) if stage.vector in stage.folded else value
            value = code.fold_across(value, combine, self._shape.group, share.apart)
            self._held[write.address.buffer, None] = value
            with code.when(is_first):
                self._store(self._in_copy(write, "part"), value, values)

    def _turns(self, share: _Share) -> Iterator[tuple[int | None, Number, Number]]:
        """This thread's turns: the number of each if they are written out, and if it exists."""
        code, count = self._code, self._stage.turns(self._stage.folded, self._lanes)
        group, always = self._shape.group, code.number(0).equals(0)
        if not isinstance(count, int) or count > self._held_turns * group:
            with code.loop(share.start, self.size(count), share.step) as turn:
                yield None, turn, always
            return
        for number, first in enumerate(range(0, count, group)):
            turn = share.member + first
            is_whole = first + group <= count
            yield number, turn.at_most(count - 1), always if is_whole else turn < count

    def _identity(self, write: Write) -> Number:
        dtype = self._stage.nest.body[write.value].dtype
        return self._code.number(identity_of(str(write.combine), dtype), dtype, self._lanes)

    def _split(self, number: Number, loops: Sequence[int]) -> None:
        """Set the counters to the digits of a number."""
        for loop in reversed(loops):
            radix = self.size(self._stage.turns([loop], self._lanes))
            digit, number = (
                (number, number) if loop == loops[0] else (number % radix, number // radix)
            )
            self.counters[loop_name(loop)] = digit * (
                self._lanes if loop == self._stage.vector else 1
            )

    def _write_turn(self, turn: int | None, is_wanted: Number) -> list[Number]:
        values: list[Number] = []
        for item in self._stage.nest.body:
            values.append(self._instruction(item, values, turn))
        writes = [x for x in self._stage.nest.writes if not is_fold(x)]
        if turn is not None or not self._stage.folded:
            self._held |= {(x.address.buffer, turn): values[x.value] for x in writes}
        with self._code.when(is_wanted):
            for write in writes:
                value = values[write.value].spread(self._lanes)
                if write.combine:
                    self._scatter(self._in_copy(write, "copy"), value, values)
                else:
                    self._store(write.address, value, values)
        return values

    def _instruction(self, item: Instruction, values: list[Number], turn: int | None) -> Number:
        if isinstance(item, Constant):
            return self._code.number(item.value, item.dtype)
        if isinstance(item, Index):
            first, step = map(self._wide, (item.expression, self._step(item.expression)))
            is_same = self._lanes == 1 or self._step(item.expression) == 0
            return first if is_same else first + self._code.ramp(self._lanes) * step
        if isinstance(item, Compute):
            operands = [values[operand] for operand in item.operands]
            if item.function == "cast":
                return cast(operands[0], item.dtype)
            return FUNCTIONS[item.function](*operands)
        guard = None if item.guard is None else values[item.guard]
        if isinstance(item, Check) or item.address.lookup is not None:
            # An idle thread may have read the last row before its owner wrote it.
            guard = self._is_busy if guard is None else guard & self._is_busy
        if isinstance(item, Check):
            return self._check(item, values[item.value], guard)
        for key in ((item.address.buffer, None), (item.address.buffer, turn)):
            if key in self._held:
                return self._held[key]
        return self._load(item, guard, values)

    def _wide(self, size: Size) -> Number:
        counters = {
            name: x.to(INT64) for name, x in self.counters.items() if name in symbols_of(size)
        }
        return self._code.number(evaluate(size, counters | self._sizes), INT64)

    def _check(self, item: Check, value: Number, guard: Number | None) -> Number:
        index, is_wrong = to_index(value, bound := self._wide(item.bound), item)
        is_wrong = is_wrong if guard is None else is_wrong & guard
        for lane in range(is_wrong.lanes):
            with self._code.when(is_wrong.lane(lane), likely=False):
                self._code.fail(value.lane(lane), bound)
        return index

    # ---- Memory

    def _step(self, size: Size) -> Size:
        vector = self._stage.vector
        return 0 if vector is None else coefficient(size, loop_name(vector))

    def _in_copy(self, write: Write, counter: str) -> Address:
        shift = symbol(counter) * write.size if self._shape.has_copies else 0
        return write.address._replace(offset=write.address.offset + shift)

    def _cell(
        self, address: Address, values: list[Number], lane: int = 0, guard: Number | None = None
    ) -> Pointer:
        offset = self.size(address.offset + lane * self._step(address.offset))
        if address.lookup is not None:
            found = values[address.lookup].lane(lane).to(self._code.index)
            offset += found * self.size(address.stride)
        # On padding it reads the first element, which no result depends on.
        offset = offset if guard is None else guard.lane(lane).select(offset, 0)
        return self._buffers[address.buffer] + offset

    def _is_one_place(self, address: Address, values: list[Number]) -> bool:
        return address.lookup is None or values[address.lookup].lanes == 1

    def _is_aligned(self, address: Address, values: list[Number]) -> bool:
        """Whether the lanes are neighbours that one instruction can take."""
        if self._step(address.offset) != 1 or not self._is_one_place(address, values):
            return False
        rest = evaluate(address.offset, {loop_name(self._stage.vector or 0): 0})
        is_even = divides(self._lanes, rest) and divides(self._lanes, address.stride)
        return is_even and self._shape.aligned[address.buffer]

    def _load(self, item: Load, guard: Number | None, values: list[Number]) -> Number:
        address, lanes = item.address, self._lanes
        if guard is None or guard.lanes == 1:
            if self._is_aligned(address, values):
                return vector_at(self._cell(address, values, 0, guard), lanes).load(lanes)
            if self._step(address.offset) == 0 and self._is_one_place(address, values):
                lanes = 1
        return gathered([self._cell(address, values, k, guard).load() for k in range(lanes)])

    def _store(self, address: Address, value: Number, values: list[Number]) -> None:
        if self._is_aligned(address, values):
            vector_at(self._cell(address, values), value.lanes).store(value)
            return
        for lane in range(value.lanes):
            self._cell(address, values, lane).store(value.lane(lane))

    def _scatter(self, address: Address, value: Number, values: list[Number]) -> None:
        if (value.dtype, value.lanes) == (FLOAT32, 4) and self._is_aligned(address, values):
            self._code.add_atomically(self._cell(address, values), value)
            return
        for lane in range(value.lanes):
            self._code.add_atomically(self._cell(address, values, lane), value.lane(lane))
