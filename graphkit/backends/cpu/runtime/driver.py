"""The native code that walks a table of launches and shares their chunks among threads.

A table is a run of 64-bit words:

    pool, scratch, place of the first record, record, record, ..., 0
    record = kernel, chunks, is parallel, cycles, argument count, arguments...

The caller takes chunks from the front of a launch and the workers from its back. So nobody waits
for a thread that has not started, and a thread tends to meet the data it had in the last kernel.
"""

from typing import Any

from llvmlite import ir as llvm

from graphkit import system
from graphkit.backends.codegen.numbers import Number, Operand, Pointer, call
from graphkit.backends.cpu.codegen.code import Code, HostRoutine, Launch
from graphkit.ir import INT32, INT64

_KERNEL, _CHUNKS, _IS_PARALLEL, _CYCLES, _COUNT, _ARGUMENTS = range(6)
HEADER_WORDS = _ARGUMENTS
FIRST_RECORD = 3

#: The driver pauses after about this much work, inside a loop too, so that Ctrl-C is noticed.
_CYCLES_BETWEEN_PAUSES = 10**8
PAUSED = 2

#: The words of the pool, those that different threads write on cache lines of their own.
#: UNCLAIMED packs a range of chunks: its start in the low half, and its end in the high half.
SLEEPING_END, WAKING_END, TAKEN = 0, 1, 2
UNCLAIMED, RECORD = 8, 9
FINISHED, FAILED = 16, 17
SLEEPERS, THREADS = 24, 25
POOL_WORDS = 32

_HALF = 32
#: How often a thread looks for news before it gives up its core: about 0.2 ms.
_SPINS = 8_000


def record_of(launch: Launch, is_parallel: bool = False, cycles: int = 0) -> list[Any]:
    """A launch's words, with kernels and buffers for their addresses. No chunks, no words."""
    header = [launch.kernel, launch.chunks, is_parallel, cycles, len(launch.arguments)]
    return [*header, *launch.arguments] if launch.chunks else []


class Driver(HostRoutine):
    """Runs a table. It returns 0, or 1 with an index and its bound at the start of the scratch.

    Or it returns `PAUSED`, and the scratch is then a table that goes on with the next record.
    """

    def write(self, code: Code) -> None:
        table = code.parameters[0].pointer(INT64)
        pool, scratch = table.load().pointer(INT64), (table + 1).load()
        position, spent = code.variable((table + 2).load()), code.variable(0)
        with code.repeat() as only_while:
            record = table + position.get()
            only_while((record + _KERNEL).load().differs_from(0))
            chunks = (record + _CHUNKS).load()
            serial_chunks = code.variable(chunks)
            wants_help = (record + _IS_PARALLEL).load().differs_from(0)
            with code.when(wants_help), code.when((pool + TAKEN).replace_if(0, 1)):
                # After a failure, running again in order finds the same first error every time.
                failed = _run_with_workers(code, pool, record, scratch)
                serial_chunks.set(failed.select(chunks, 0))
                (pool + TAKEN).update_atomic("xchg", 0)
            position.set(position.get() + _run_alone(code, record, serial_chunks.get(), scratch))
            spent.set(spent.get() + (record + _CYCLES).load())
            with code.when(spent.get() > _CYCLES_BETWEEN_PAUSES, likely=False):
                place = ((table + position.get()).address() - scratch) >> 3  # in words
                for word, value in enumerate([pool.address(), scratch, place]):
                    (scratch.pointer(INT64) + word).store(value)
                code.leave(PAUSED)
        code.leave(0)


class Worker(HostRoutine):
    """Takes the pool, its own scratch and its number. Serves until the pool has no place for it."""

    arity = 3

    def write(self, code: Code) -> None:
        pool, scratch = code.parameters[0].pointer(INT64), code.parameters[1]
        spins = code.variable(0)
        with code.repeat() as only_while:
            only_while(code.parameters[2] < (pool + THREADS).load_atomic())
            spins.set(
                _claim_chunks(code, pool, scratch, from_front=False).select(0, spins.get() + 1)
            )
            _pause(code)
            with code.when(spins.get() > _SPINS):
                (pool + SLEEPERS).update_atomic("add", 1)
                sleep = system.sleep_call((pool + SLEEPING_END).load(), scratch)
                only_while(_call_system(code, *sleep).differs_from(system.ALARM_IS_CLOSED))
                spins.set(0)
        code.leave(0)


def walk_alone(code: Code, first: Pointer, scratch: Number) -> None:
    """Run the records from `first` on, in this thread and without a pause."""
    position = code.variable(0)
    with code.repeat() as only_while:
        record = first + position.get()
        only_while((record + _KERNEL).load().differs_from(0))
        position.set(position.get() + _run_alone(code, record, (record + _CHUNKS).load(), scratch))


def _run_alone(code: Code, record: Pointer, chunks: Number, scratch: Number) -> Number:
    """Run some chunks in order, and give the distance to the record that comes next."""
    advance = code.variable(_ARGUMENTS + (record + _COUNT).load())
    with code.loop(0, chunks) as chunk:
        status = _run_chunk(code, record, chunk, scratch)
        with code.when(status.equals(1)):
            code.leave(status)
        advance.set(status.equals(0).select(advance.get(), status))
    return advance.get()


def _run_chunk(code: Code, record: Pointer, chunk: Number, scratch: Number) -> Number:
    kernel = (record + _KERNEL).load()
    return code.call_address(kernel, (record + _ARGUMENTS).address(), chunk, scratch)


def _run_with_workers(code: Code, pool: Pointer, record: Pointer, scratch: Number) -> Number:
    """Run all chunks of a record, and say whether any failed."""
    chunks = (record + _CHUNKS).load()
    (pool + RECORD).store(record.address())
    (pool + FINISHED).store(0)
    (pool + FAILED).store(0)
    (pool + UNCLAIMED).update_atomic("xchg", chunks << _HALF)
    with code.when((pool + SLEEPERS).load_atomic() > 0):
        sleepers = (pool + SLEEPERS).update_atomic("xchg", 0)
        _call_system(code, *system.wake_call((pool + WAKING_END).load(), scratch, sleepers))
    _claim_chunks(code, pool, scratch, from_front=True)
    spins = code.variable(0)
    with code.repeat() as only_while:
        only_while((pool + FINISHED).load_atomic() < chunks)
        spins.set(spins.get() + 1)
        _pause(code)
        with code.when(spins.get() > _SPINS):
            _call_system(code, *system.YIELD_CALL)
    return (pool + FAILED).load_atomic().differs_from(0)


def _claim_chunks(code: Code, pool: Pointer, scratch: Number, from_front: bool) -> Number:
    """Run chunks until none is left, and say whether there were any."""
    attempts = code.variable(0)
    with code.repeat() as only_while:
        unclaimed = (pool + UNCLAIMED).load_atomic()
        start, stop = unclaimed & (2**_HALF - 1), unclaimed >> _HALF
        only_while(start < stop)
        attempts.set(1)
        rest = unclaimed + 1 if from_front else unclaimed - 2**_HALF
        with code.when((pool + UNCLAIMED).replace_if(unclaimed, rest)):
            # Read only now: the record cannot change until the claimed chunk has finished.
            record = (pool + RECORD).load_atomic().pointer(INT64)
            status = _run_chunk(code, record, start if from_front else stop - 1, scratch)
            (pool + FAILED).update_atomic("add", status)
            (pool + FINISHED).update_atomic("add", 1)
    return attempts.get() > 0


def _call_system(code: Code, name: str, *arguments: Operand) -> Number:
    # Each argument has a register to itself, so a word serves for a narrower integer too.
    return code.call_c(name, INT32, *map(code.number, arguments))


def _pause(code: Code) -> None:
    if code.machine.is_x86:
        call(code.builder, "llvm.x86.sse2.pause", llvm.VoidType())
    elif code.machine.triple.startswith(("aarch64", "arm64")):
        call(code.builder, "llvm.aarch64.isb", llvm.VoidType(), llvm.IntType(32)(15))
