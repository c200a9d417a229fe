"""Runs a GPU kernel's own LLVM code on this processor.

Only the primitives of `machine.py` are replaced. Each thread of a block is a coroutine of the C
library. A warp runs as far ahead as it can before the next one starts, first to last in one block
and last to first in the next, so a barrier that is missing gives wrong numbers. Vector accesses
keep their alignment, which this processor checks too.
"""

import ctypes
import functools
import re

import numpy as np
from llvmlite import ir as llvm

from graphkit.backends.codegen.assembler import object_code
from graphkit.backends.cpu.codegen.cache import link
from graphkit.backends.cpu.codegen.code import Code
from graphkit.backends.cpu.codegen.machine import host
from graphkit.backends.cuda.kernels.thread import THREADS, WARP
from graphkit.ir import INT32, INT64

RUNNING, AT_SHUFFLE, AT_BARRIER, ENDED = range(4)
THREAD, BLOCK, BLOCKS, INSTANCE, ENTRY, WORDS = range(6)
CONTEXT_BYTES, STACK_BYTES = 8192, 2**16

registers = np.zeros(6, np.int64)
#: For each thread: its state, what it offers in a shuffle, how far apart, and what it gets.
threads = np.zeros((THREADS, 4), np.int64)
contexts = np.zeros((THREADS + 1, CONTEXT_BYTES), np.uint8)
stacks = np.zeros((THREADS, STACK_BYTES), np.uint8)


def at(address):
    return f"ptr inttoptr (i64 {address} to ptr)"


def reading(name, register):
    return f"""
define i32 @{name}() {{
  %word = load volatile i64, {at(registers.ctypes.data + 8 * register)}
  %number = trunc i64 %word to i32
  ret i32 %number
}}"""


PRIMITIVES = f"""
{reading("gpu_thread", THREAD)} {reading("gpu_block", BLOCK)}
{reading("gpu_blocks", BLOCKS)} {reading("gpu_instance", INSTANCE)}
declare i32 @swapcontext(ptr, ptr)
define i32 @wait(i64 %state, i32 %offer, i32 %apart) noinline {{
  %thread = call i32 @gpu_thread()
  %own = getelementptr [4 x i64], {at(threads.ctypes.data)}, i32 %thread
  %offered = getelementptr i64, ptr %own, i32 1
  %distance = getelementptr i64, ptr %own, i32 2
  %received = getelementptr i64, ptr %own, i32 3
  store i64 %state, ptr %own
  store i32 %offer, ptr %offered
  store i32 %apart, ptr %distance
  %context = getelementptr [{CONTEXT_BYTES} x i8], {at(contexts.ctypes.data)}, i32 %thread
  call i32 @swapcontext(ptr %context, {at(contexts[THREADS].ctypes.data)})
  %bits = load i32, ptr %received
  ret i32 %bits
}}
define void @gpu_barrier() {{
  call i32 @wait(i64 {AT_BARRIER}, i32 0, i32 0)
  ret void
}}
define i32 @gpu_shuffle(i32 %bits, i32 %apart) {{
  %other = call i32 @wait(i64 {AT_SHUFFLE}, i32 %bits, i32 %apart)
  ret i32 %other
}}
define void @gpu_exit() {{
  call i32 @wait(i64 {ENDED}, i32 0, i32 0)
  unreachable
}}
define void @gpu_add(ptr addrspace(1) %cell, float %x) {{
  atomicrmw fadd ptr addrspace(1) %cell, float %x monotonic
  ret void
}}
define void @gpu_add4(ptr addrspace(1) %cells, float %x, float %y, float %z, float %w) {{
  %one = insertelement <4 x float> poison, float %x, i32 0
  %two = insertelement <4 x float> %one, float %y, i32 1
  %three = insertelement <4 x float> %two, float %z, i32 2
  %four = insertelement <4 x float> %three, float %w, i32 3
  %old = load volatile <4 x float>, ptr addrspace(1) %cells, align 16
  %new = fadd <4 x float> %old, %four
  store volatile <4 x float> %new, ptr addrspace(1) %cells, align 16
  ret void
}}
"""


def write_thread(code):
    word = code.number(registers.ctypes.data).pointer(INT64)
    code.call_address((word + ENTRY).load(), (word + WORDS).load())
    code.leave(0)


def write_block(code):
    """Runs one block. It returns 1 if only some threads of a warp take part in a shuffle."""
    body, is_backwards = code.parameters
    own = code.number(threads.ctypes.data).pointer(INT64)
    scheduler = code.number(contexts[THREADS].ctypes.data)

    def context(thread):
        return thread * CONTEXT_BYTES + contexts.ctypes.data

    with code.loop(0, THREADS) as thread:
        code.call_c("getcontext", INT32, context(thread))
        fields = context(thread).pointer(INT64)
        (fields + 1).store(scheduler)
        (fields + 2).store(thread * STACK_BYTES + stacks.ctypes.data)
        (fields + 4).store(STACK_BYTES)
        code.call_c("makecontext", INT32, context(thread), body, code.number(0))
        (own + thread * 4).store(RUNNING)
    with code.repeat() as only_while:
        waiting = code.variable(0)
        with code.loop(0, THREADS, WARP) as number, code.repeat() as goes_on:
            first = is_backwards.equals(0).select(number, THREADS - WARP - number)
            states = code.variable(0)
            with code.loop(first, first + WARP) as thread:
                state = own + thread * 4
                with code.when(state.load() <= AT_SHUFFLE):
                    state.store(ENDED)  # unless it waits
                    code.number(registers.ctypes.data).pointer(INT64).store(thread)
                    code.call_c("swapcontext", INT32, scheduler, context(thread))
                states.set(states.get() | code.number(1) << state.load())
            waiting.set(waiting.get() | states.get() & 1 << AT_BARRIER)
            goes_on((states.get() & 1 << AT_SHUFFLE).differs_from(0))
            with code.when((states.get() & 1 << AT_BARRIER).differs_from(0)):
                code.leave(1)
            with code.loop(first, first + WARP) as thread:
                other = thread ^ (own + (thread * 4 + 2)).load()
                (own + (thread * 4 + 3)).store((own + (other * 4 + 1)).load())
        only_while(waiting.get().differs_from(0))
        with code.loop(0, THREADS) as thread, code.when((own + thread * 4).load() < ENDED):
            (own + thread * 4).store(RUNNING)
    code.leave(0)


@functools.cache
def block_runner():
    module = llvm.Module()
    write_thread(Code(module, "thread", 0, host()))
    write_block(Code(module, "block", 2, host()))
    find = link(object_code(str(module), *host()))
    return functools.partial(ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(find("block")), find("thread"))


@functools.cache
def load(text):
    """For each entry of a module, its address and how many words it takes."""
    entries = re.findall(r'define ptx_kernel void @"(\w+)"\([^(]*byval\(\[(\d+) x i64', text)
    text = re.sub(r"ptx_kernel|byval\([^)]*\)|(?<=@\")__nv_|!nvvm.annotations = .*", "", text)
    find = link(object_code(text, *host(), PRIMITIVES))
    return {name: (find(name), int(count)) for name, count in entries}


def run(entry, blocks, rows, words):
    registers[[BLOCKS, ENTRY, WORDS]] = blocks, entry, words.ctypes.data
    for number in reversed(range(rows * blocks)):
        registers[INSTANCE], registers[BLOCK] = divmod(number, blocks)
        assert not block_runner()(number % 2), "a warp has split at a shuffle"
