"""Random IR programs that mix views, reductions, gathers and products, with their gradients."""

import numpy as np

from graphkit import ir
from graphkit.backends import named
from graphkit.ir.sizes import estimate, evaluate

BATCH = ir.symbol("batch")
LENGTHS = [1, 2, 3, 5, 8, 16, 17, 40, 70]
MAX_ELEMENTS = 2**22


class RandomProgram:
    def __init__(self, seed, steps=12, dtype=ir.FLOAT64):
        self.rng, self.dtype, self.inputs = np.random.default_rng(seed), dtype, []
        shape = [self.pick(LENGTHS) for _ in range(self.rng.integers(1, 4))]
        self.nodes = [self.new_input((BATCH, *shape) if self.rng.random() < 0.6 else tuple(shape))]
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        while len(self.nodes) <= steps:
            x = self.pick(self.nodes[-3:])
            node = self.pick(moves)(x, int(self.rng.integers(x.rank)))
            if node is not None and 0 < node.rank <= 5 and estimate(node.size) <= MAX_ELEMENTS:
                self.nodes.append(node)
        outputs = [self.nodes[-1], self.pick(self.nodes)]
        gradients = ir.gradients([ir.tanh(x) for x in outputs], self.inputs)
        self.program = ir.Program(tuple(self.inputs), (*outputs, *gradients))

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def new_input(self, shape):
        self.inputs.append(ir.Input(len(self.inputs), shape, self.dtype)())
        return self.inputs[-1]

    def run(self, backend, batch):
        sizes, rng = {"batch": batch}, np.random.default_rng(batch)
        shapes = [[evaluate(size, sizes) for size in x.shape] for x in self.inputs]
        arrays = [np.asarray(rng.uniform(-1, 1, shape), self.dtype) for shape in shapes]
        return named(backend).load(self.program, []).for_sizes(sizes)(arrays, ())

    def move_unary(self, x, axis):
        return self.pick([ir.tanh, lambda x: ir.exp(ir.tanh(x)), lambda x: 1 / (2 + x * x)])(x)

    def move_combine_with_earlier(self, x, axis):
        other = self.pick([node for node in self.nodes if self._broadcasts(node, x)])
        return self.pick([x + other, x * ir.tanh(other), x - other * 0.5])

    def _broadcasts(self, a, b):
        return all(
            m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False)
        )

    def move_combine_with_input(self, x, axis):
        other = self.new_input(tuple(self.pick([1, size]) for size in x.shape[axis:]))
        return self.pick([x * other, ir.maximum(x, other), ir.select(other > 0, x, other)])

    def move_reduce(self, x, axis):
        axes = sorted({axis, self.pick(range(x.rank))})
        extreme = ir.reduce(self.pick(["maximum", "minimum"]), x * self.new_input(x.shape), axes)
        return self.pick([ir.reduce_mean(x, axes), x - ir.reduce_mean(x, axes), extreme])

    def move_transpose(self, x, axis):
        return ir.transpose(x, self.rng.permutation(x.rank).tolist())

    def move_reshape(self, x, axis):
        size, before = x.shape[axis], x.shape[:axis]
        if isinstance(size, int) and size % 2 == 0 and self.rng.random() < 0.5:
            return ir.reshape(x, (*before, size // 2, 2, *x.shape[axis + 1 :]))
        return ir.reshape(x, (*before, ir.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :]))

    def move_slice(self, x, axis):
        if not isinstance(x.shape[axis], int):
            return ir.flip(x, axis)
        chosen = range(x.shape[axis])[
            self.pick(range(x.shape[axis])) :: self.pick([1, 2, 3, -1, -2])
        ]
        return ir.narrow(x, axis, chosen.start, len(chosen), chosen.step)

    def move_split(self, x, axis):
        if not isinstance(x.shape[axis], int) or x.shape[axis] < 5:
            return None
        length = x.shape[axis] // 5
        a, b, c = [
            ir.narrow(x, axis, int(k) * length, length) for k in self.rng.integers(5, size=3)
        ]
        return ir.tanh(a) * b + c

    def move_pad(self, x, axis):
        return ir.pad(x, axis, self.pick([0, 1, 3]), self.pick([0, 1, 2]))

    def move_stencil(self, x, axis):
        padded, size = ir.pad(x, axis, 1, 1), x.shape[axis]
        return ir.narrow(padded, axis, 0, size) - ir.narrow(padded, axis, 2, size) * 0.5

    def move_concatenate(self, x, axis):
        other = self.new_input(ir.with_axis(x.shape, axis, self.pick([1, 4])))
        return ir.concatenate([x, other, ir.tanh(x)], axis)

    def move_gather(self, x, axis):
        shared = self.pick(range(axis + 1))
        own = [self.pick(LENGTHS[:6]) for _ in range(self.pick([0, 1, 2]))]
        size = x.shape[axis]
        where = self.new_input((*x.shape[:shared], *own)) * ir.size_value(size, self.dtype)
        return ir.Gather(axis, shared)(x, ir.ToIndex(size)(where))

    def move_matmul(self, x, axis):
        if x.rank < 2:
            return None
        columns = self.pick(LENGTHS)
        if self.rng.random() < 0.5:
            other = self.new_input((*x.shape[:-2], x.shape[-1], columns))
        else:
            other = ir.transpose_matrix(self.new_input((*x.shape[:-2], columns, x.shape[-1])))
        return ir.tanh(ir.matmul(x, other) * 0.2)

    def _windows(self, lengths):
        windows = []
        for length in lengths:
            taps, stride, gap = self.pick([1, 2, 3]), self.pick([1, 1, 2, 3]), self.pick([1, 1, 2])
            before, span = self.pick(range(taps)), (taps - 1) * gap + 1
            after = max(self.pick(range(taps)), span - before - length)
            count = (before + length + after - span) // stride + 1
            windows.append(ir.Window(count, stride, taps, gap, before, after))
        return tuple(windows)

    def move_convolve(self, x, axis):
        if x.rank < 3 or not all(isinstance(size, int) for size in x.shape[1:]):
            return None
        groups = self.pick([n for n in (1, 1, 2, x.shape[1]) if x.shape[1] % n == 0])
        windows, outputs = self._windows(x.shape[2:]), groups * self.pick([1, 3, 20])
        filters = self.new_input((outputs, x.shape[1] // groups, *[w.taps for w in windows]))
        return ir.tanh(ir.Convolution(windows, groups)(x, filters) * 0.2)

    def move_pool(self, x, axis):
        if not all(isinstance(size, int) for size in x.shape[axis:][-2:]):
            return None
        windows = self._windows(x.shape[axis:][-2:])
        if any(window.gap > 1 for window in windows):
            return ir.AveragePool(windows, True)(x)
        x = x * self.new_input(x.shape)
        return self.pick([ir.MaxPool(windows), ir.AveragePool(windows, False)])(x)

    def move_loop(self, x, axis):
        if x.rank < 2:
            return None
        loop = ir.Loop(x.shape[axis], self.pick([False, True]))
        step = loop.slice(ir.move_axis(x, axis, 0))
        first, second = loop.state(self.new_input(step.shape)), loop.state(ir.full((), 1, x.dtype))
        mixed = first * self.new_input(step.shape[-1:])
        if step.rank == 2:
            mixed = ir.matmul(first, self.new_input((step.shape[1],) * 2) * 0.1)
        new = ir.tanh(mixed + step * second)
        loop.update(first, new)
        loop.update(second, ir.reshape(ir.reduce_mean(first, range(first.rank)), ()))
        (states,), finals = loop.finish([new])
        return self.pick([states, finals[first], states * finals[second]])


def assert_backends_agree(seed, batches=(1, 7, 37), backend="cpu"):
    program = RandomProgram(seed)
    for batch in batches:
        pairs = zip(program.run(backend, batch), program.run("reference", batch), strict=True)
        for got, want in pairs:
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-10, strict=True)
