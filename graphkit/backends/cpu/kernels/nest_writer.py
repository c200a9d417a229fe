"""Writing the loops and the body of a fused kernel."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack

from graphkit.backends.codegen.functions import FUNCTIONS, cast, to_index
from graphkit.backends.codegen.numbers import Number, Pointer
from graphkit.backends.codegen.statements import Mutable, ceil_div
from graphkit.backends.cpu.codegen.code import Code, sweep
from graphkit.backends.cpu.kernels.tiling import Tiling, folded_loops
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
from graphkit.ir import FLOAT16, FLOAT64, INT64, Size, identity_of
from graphkit.ir.sizes import coefficient, estimate, evaluate

_STRIP = "strip"
#: Elements this close together are picked from whole vectors.
_SHUFFLED_STEPS = (2, 3, 4, 5, 6, 7, 8)


class NestWriter:
    """Writes each instruction in the outermost place where its operands are known."""

    def __init__(
        self,
        code: Code,
        nest: Nest,
        tiling: Tiling,
        buffers: Sequence[Pointer],
        sizes: Mapping[str, Number],
        scratch: Number,
    ) -> None:
        self._code, self._nest, self._tiling = code, nest, tiling
        self._buffers, self._scratch = buffers, scratch
        self._symbols = dict(sizes)
        self._values: dict[int, Number] = {}
        self._before_loops: list[int] = []
        self._per_strip: list[int] = []
        self._per_vector: list[int] = []
        for number, loops in enumerate(nest.dependences()):
            varying = self._per_vector if tiling.vector in loops else self._per_strip
            (varying if loops else self._before_loops).append(number)

    def write_items(self, start: Number, stop: Number) -> None:
        """Write the loops over a range of items."""
        code, tiling = self._code, self._tiling
        self._run(self._before_loops, lanes=1)
        with ExitStack() as loops:
            strip = self._enter_items(loops, start, stop)
            for loop in tiling.inner:
                counter = loops.enter_context(code.loop(0, self._size(self._nest.extents[loop])))
                self._symbols[loop_name(loop)] = counter
            self._run(self._per_strip, lanes=1)
            self._write_strip(strip * tiling.strip)

    def _enter_items(self, loops: ExitStack, start: Number, stop: Number) -> Number:
        """Set the outer counters, and give the strip.

        They are the digits of the item's number. The last one gets a loop of its own, so that the
        divisions are made once for a whole run of items.
        """
        code, tiling = self._code, self._tiling
        radices = {loop_name(loop): self._size(self._nest.extents[loop]) for loop in tiling.outer}
        if tiling.strips != 1 or not radices:
            radices[_STRIP] = self._size(tiling.strips)
        last, length = radices.popitem()
        run = item = loops.enter_context(code.loop(start // length, ceil_div(stop, length)))
        for name, radix in reversed(radices.items()):
            self._symbols[name] = item if name == next(iter(radices)) else item % radix
            item = item // radix
        own = (start - run * length).at_least(0), (stop - run * length).at_most(length)
        self._symbols[last] = loops.enter_context(code.loop(*own))
        return self._symbols.get(_STRIP, code.number(0))

    def _write_strip(self, start: Number) -> None:
        nest, tiling = self._nest, self._tiling
        # Sums along the vector loop stay in registers: one total for each width that is written.
        totals: dict[Write, dict[int, Mutable]] = {
            write: {} for write in nest.writes if tiling.vector in folded_loops(nest, write)
        }
        for write, by_lanes in totals.items():
            dtype = nest.body[write.value].dtype
            for lanes in self._widths():
                first = self._code.number(identity_of(str(write.combine), dtype), dtype, lanes)
                by_lanes[lanes] = self._code.variable(first)
        for lanes, position in self._turns(start):
            self._symbols[loop_name(tiling.vector)] = position
            self._run(self._per_vector, lanes)
            for write in nest.writes:
                value = self._values[write.value].spread(lanes)
                if write in totals:
                    total = totals[write][lanes]
                    total.set(FUNCTIONS[str(write.combine)](total.get(), value))
                else:
                    self._write(write, value)
        for write, by_lanes in totals.items():
            combine = FUNCTIONS[str(write.combine)]
            first, *others = [total.get().fold(combine) for total in by_lanes.values()]
            self._write(write, combine(first, *others) if others else first)

    def _widths(self) -> list[int]:
        """The lanes of the main loop and of its remainder, where those exist."""
        extent, lanes = self._nest.extents[self._tiling.vector], self._tiling.lanes
        if not isinstance(extent, int):
            return [lanes, 1]
        return [width for width in (lanes * (extent >= lanes), extent % lanes) if width]

    def _turns(self, start: Number) -> Iterator[tuple[int, Number]]:
        code, lanes = self._code, self._tiling.lanes
        extent, stop = self._nest.extents[self._tiling.vector], start + self._tiling.strip
        if not isinstance(extent, int):
            yield from sweep(code, start, stop.at_most(self._size(extent)), lanes)
            return
        whole = extent - extent % lanes
        if whole:
            with code.loop(start, stop.at_most(whole), lanes) as position:
                yield lanes, position
        if whole < extent:  # a known remainder is one narrower vector
            with code.when(stop > whole):
                yield extent - whole, code.number(whole)

    def _size(self, size: Size) -> Number:
        return self._code.number(evaluate(size, self._symbols))

    def _run(self, numbers: list[int], lanes: int) -> None:
        for number in numbers:
            self._values[number] = self._instruction(self._nest.body[number], lanes)

    def _instruction(self, item: Instruction, lanes: int) -> Number:
        machine = self._code.machine
        if item.dtype == FLOAT16 and machine.is_x86 and not machine.has("f16c"):
            raise RuntimeError("this processor cannot convert float16; use float32.")
        if isinstance(item, Constant):
            return self._code.number(item.value, item.dtype)
        if isinstance(item, Index):
            first = self._size(item.expression)
            step = coefficient(item.expression, loop_name(self._tiling.vector))
            return first + self._code.ramp(lanes) * self._size(step) if lanes > 1 else first
        if isinstance(item, Compute):
            operands = [self._values[operand] for operand in item.operands]
            if item.function == "cast":
                return cast(operands[0], item.dtype)
            return FUNCTIONS[item.function](*operands)
        guard = None if item.guard is None else self._values[item.guard]
        if isinstance(item, Load):
            return self._load(item, guard, lanes)
        return self._check(item, guard, lanes)

    def _place(self, address: Address, lanes: int) -> Pointer:
        """A pointer to consecutive elements if the lanes are that, or else one for each lane."""
        pointer = self._buffers[address.buffer] + self._size(address.offset)
        step, offsets = address.step(self._tiling.vector), None
        if address.lookup is not None:
            found = self._values[address.lookup]
            if address.stride != 1 or step != 0:  # otherwise 32 bits do, and gather faster
                found = found.to(INT64) * self._size(address.stride)
            if found.lanes == 1:
                pointer += found
            else:
                offsets = found
        if lanes == 1 or (step == 1 and offsets is None):
            return pointer
        if step == 0 and offsets is not None:
            return pointer + offsets
        along = self._code.ramp(lanes) * self._size(step)
        return pointer + (along if offsets is None else along + offsets)

    def _load(self, item: Load, guard: Number | None, lanes: int) -> Number:
        step, is_plain = item.address.step(self._tiling.vector), guard is None and lanes > 1
        if is_plain and item.address.lookup is None and step in _SHUFFLED_STEPS:
            return _every_nth(self._place(item.address, lanes=1), estimate(step), lanes)
        if is_plain and self._loads_by_lane(item.address):
            vector = self._code.number(0, item.dtype, lanes)
            for lane, cell in enumerate(self._cells(item.address, lanes)):
                vector = vector.with_lane(lane, cell.load())
            return vector
        pointer = self._place(item.address, lanes)
        if guard is not None and lanes == 1:
            return guard.select(pointer.address(), self._scratch).pointer(item.dtype).load()
        return pointer.load(lanes, guard)

    def _loads_by_lane(self, address: Address) -> bool:
        if address.lookup in self._per_vector:
            return not self._code.machine.gathers_quickly
        return address.step(self._tiling.vector) != 1

    def _check(self, item: Check, guard: Number | None, lanes: int) -> Number:
        code, bound = self._code, self._size(item.bound)
        value = self._values[item.value].spread(lanes)
        index, is_wrong = to_index(value, bound, item)
        wrong_lanes = (is_wrong if guard is None else is_wrong & guard).lane_bits()
        with code.when(wrong_lanes.differs_from(0), likely=False):
            first = ((wrong_lanes & -wrong_lanes) - 1).intrinsic("ctpop")
            report = self._scratch.pointer(FLOAT64)
            report.store(value.lane(first))
            (report + 1).store(bound)
            code.leave(1)
        return index

    def _write(self, write: Write, value: Number) -> None:
        address, lanes = write.address, value.lanes
        if write.combine is None and address.step(self._tiling.vector) != 1:
            for lane, cell in enumerate(self._cells(address, lanes)):
                cell.store(value.lane(lane))
            return
        if write.combine is None:
            self._place(address, lanes).store(value)
            return
        combine = FUNCTIONS[write.combine]
        value = value.to(self._buffers[address.buffer].dtype)
        if address.lookup is not None and lanes > 1 and self._may_collide(address):
            for lane, cell in enumerate(self._cells(address, lanes)):
                cell.store(cell.load() + value.lane(lane))
            return
        pointer = self._place(address, lanes)
        if address.buffer in self._tiling.private:
            pointer.store(combine(pointer.load(lanes), value))
            return
        # This item completes the element, so its first visit starts the sum.
        folded = [loop for loop in folded_loops(self._nest, write) if loop != self._tiling.vector]
        if folded:
            visits = sum((self._symbols[loop_name(loop)] for loop in folded), self._code.number(0))
            value = visits.equals(0).select(value, combine(pointer.load(lanes), value))
        pointer.store(value)

    def _may_collide(self, address: Address) -> bool:
        return address.lookup in self._per_vector or address.step(self._tiling.vector) == 0

    def _cells(self, address: Address, lanes: int) -> Iterator[Pointer]:
        """The element of each lane in turn."""
        first = self._buffers[address.buffer] + self._size(address.offset)
        step, stride = self._size(address.step(self._tiling.vector)), self._size(address.stride)
        found = self._code.number(0) if address.lookup is None else self._values[address.lookup]
        for lane in range(lanes):
            yield first + (found.lane(lane).to(INT64) * stride + step * lane)


def _every_nth(first: Pointer, step: int, lanes: int) -> Number:
    """Elements that are `step` apart. Nothing past the last of them is read."""
    span = (lanes - 1) * step + 1
    picked = first.load(lanes).shuffle(min(lane * step, lanes - 1) for lane in range(lanes))
    for start in range(lanes, span, lanes):
        start = min(start, span - lanes)
        places = [lane * step - start for lane in range(lanes)]
        choice = [lanes + at if 0 <= at < lanes else lane for lane, at in enumerate(places)]
        picked = picked.shuffle(choice, (first + start).load(lanes))
    return picked
