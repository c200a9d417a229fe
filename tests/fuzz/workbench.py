"""The values of a random graph so far, and ways to get operands that fit an op."""

import contextlib
import math
import random

import numpy as np

import graphkit as C

BATCH, STEPS = C.Axis.default_batch_axis(), C.Axis.default_dynamic_axis()
LEVELS = ((), (BATCH,), (BATCH, STEPS))

#: Most are odd, and some lie just beyond one, two and four vectors.
_LENGTHS = (1, 1, 2, 2, 2, 3, 3, 3, 4, 5, 5, 7, 8, 9, 16, 17, 33, 67)
_LONG = (64, 129, 257, 1031)
_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -1000.0)

#: What a graph's data is like, and how often. Only "smooth" stays away from poles and ties.
_MOODS = {"smooth": 45, "wild": 20, "special": 15, "ties": 8, "empty": 9, "large": 3}


def size(x):
    return math.prod(x.shape)


def is_fixed(x):
    return all(length >= 0 for length in x.shape)


class Workbench:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        (self.mood,) = self.rng.choices(list(_MOODS), list(_MOODS.values()))
        self.dtype = (
            np.float64 if self.chance(0.8 if self.mood == "smooth" else 0.3) else np.float32
        )
        self.batch = self.choose(1, 2, 3, 3, 4, 5, 9, 17)
        self.max_size = 20_000 if self.mood == "large" else 300
        self.lengths = [self.choose(1, 2, 3, 4, 7) for _ in range(self.batch)]
        self.levels = LEVELS[: self.choose(1, 2, 2, 3)]
        if self.mood == "empty" and self.chance(0.3):
            self.batch, self.lengths = 0, []
        #: Operands for later ops, the data for each input, and the leaves that hold real numbers.
        self.pool, self.feed, self.moving = [], {}, []
        #: How many bodies of loops are open.
        self.depth = 0

    # ---- Choices

    def choose(self, *options):
        return self.rng.choice(options)

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def between(self, low, high):
        return self.rng.randint(low, high)

    def length(self):
        if self.mood == "empty" and self.chance(0.2):
            return 0
        return self.choose(*_LONG if self.mood == "large" and self.chance() else _LENGTHS)

    def shape(self, rank=None):
        rank = self.choose(0, 1, 1, 2, 2, 2, 3, 3, 4) if rank is None else rank
        while math.prod(shape := tuple(self.length() for _ in range(rank))) > self.max_size:
            pass
        return shape

    def axis(self, x):
        return self.between(-len(x.shape), len(x.shape) - 1)

    def axes_within(self, x):
        """Dynamic axes that broadcast to those of `x`."""
        return self.choose(*[axes for axes in LEVELS if axes == x.dynamic_axes[: len(axes)]])

    # ---- Leaves

    def numbers(self, shape):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        if self.mood == "ties":
            return rng.integers(-4, 5, shape) / 2
        values = rng.standard_normal(shape)
        if self.mood == "special" and self.chance(0.6):
            return np.where(rng.random(shape) < 0.15, rng.choice(_SPECIAL, shape), values)
        return values

    def given(self, shape, axes, draw, declared=None, **options):
        """An input, which is fed `draw(shape of the data)`."""
        x = C.input_variable(declared or shape, self.dtype, dynamic_axes=list(axes), **options)
        if len(axes) == 2:
            self.feed[x] = [np.asarray(draw((n, *shape)), self.dtype) for n in self.lengths]
        else:
            self.feed[x] = np.asarray(draw((self.batch,) * len(axes) + shape), self.dtype)
        return x

    def leaf(self, shape, axes=(), declared=None):
        if axes or declared or self.chance(0.4):
            x = self.given(shape, axes, self.numbers, declared, needs_gradient=True)
        elif self.chance(0.3):
            return C.constant(np.asarray(self.numbers(shape), self.dtype))
        else:
            x = C.parameter(init=np.asarray(self.numbers(shape), self.dtype))
        self.moving.append(x)
        return x

    def whole_numbers(self, shape, axes, low, high):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        return self.given(shape, axes, lambda full: rng.integers(low, max(high, low + 1), full))

    def labels(self, classes, axes, is_sparse=False):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        return self.given(
            (classes,),
            axes,
            lambda full: np.eye(classes)[rng.integers(classes, size=full[:-1])],
            is_sparse=is_sparse,
        )

    def indices(self, shape, axes, bound):
        """Valid indices. Some are computed, so that their check is fused with other work."""
        given = self.whole_numbers(shape, axes, -bound, bound)
        return given * C.greater(self.shaped(shape, axes), 0) if self.chance(0.3) else given

    # ---- Operands

    def _recent(self, fits):
        found = [x for x in self.pool if fits(x)]
        if not found or self.chance(0.05):
            return None
        return found[-1] if self.chance(0.6) else self.rng.choice(found)

    def pick(self, ranks=range(6), levels=range(3), may_be_free=False):
        """An earlier value if one fits. `levels` are the numbers of dynamic axes it may have."""
        x = self._recent(
            lambda x: (
                len(x.dynamic_axes) in levels
                and (is_fixed(x) or (may_be_free and len(x.shape) in ranks))
            )
        )
        if x is not None and len(x.shape) in ranks:
            return x
        shape = self.shape()
        shape = shape if len(shape) in ranks else self.shape(ranks[0])
        if x is not None:
            return self.fit(x, shape)
        axes = self.choose(*[x for x in self.levels if len(x) in levels] or [LEVELS[levels[0]]])
        is_free = may_be_free and self.chance(0.3)
        declared = (
            tuple(C.FreeDimension if self.chance() else n for n in shape) if is_free else None
        )
        self.pool.append(self.leaf(shape, axes, declared))
        return self.pool[-1]

    def shaped(self, shape, axes):
        """A value of this shape, with exactly these dynamic axes."""
        shape, axes = tuple(shape), tuple(axes)
        x = self._recent(lambda x: x.dynamic_axes == axes and x.shape == shape)
        if x is None and (axes not in LEVELS or self.chance(0.4)):
            x = self._recent(lambda x: x.dynamic_axes == axes and is_fixed(x))
        if x is not None:
            return self.fit(x, shape)
        if axes in LEVELS:
            return self.leaf(shape, axes)
        model = next(x for x in self.pool if x.dynamic_axes == axes)
        return C.sequence.broadcast_as(self.leaf(shape, [BATCH]), model)

    def beside(self, x, shape):
        """A value of this shape that can be an operand together with `x`."""
        return self.shaped(shape, x.dynamic_axes if self.chance() else self.axes_within(x))

    def partner(self, x):
        """A value that broadcasts with `x`."""
        if self.chance(0.1):
            return x
        shape = [
            self.choose(1, 2, 3) if n == 1 else 1 if n < 0 or self.chance(0.2) else n
            for n in x.shape
        ]
        return self.beside(x, shape[self.choose(0, 0, self.between(0, len(shape))) :])

    def fit(self, x, shape):
        """The elements of `x` in another shape: repeated or cut short as needed."""
        if x.shape == shape:
            return x
        wanted = math.prod(shape)
        if not (wanted and size(x)):
            return C.reshape(C.reduce_sum(x), ()) + self.leaf(shape)
        if size(x) != wanted:
            x = C.reshape(x, (size(x),))
            x = (x if size(x) > wanted else C.tile(x, -(-wanted // size(x))))[:wanted]
        return C.reshape(x, shape)

    def positive(self, x):
        return x * x + 0.5 if self.mood == "smooth" or self.chance() else x

    def within_one(self, x):
        return 0.9 * C.tanh(x) if self.mood == "smooth" or self.chance() else x

    def untied(self, x):
        """Equal maxima each get the whole gradient, which by design is not the derivative."""
        if self.mood != "smooth":
            return x
        return x + self.leaf(x.shape, x.dynamic_axes if x.dynamic_axes in LEVELS else [BATCH])

    @contextlib.contextmanager
    def inside(self, *arguments):
        """What is built on the arguments of a loop's body is of no use outside it."""
        outside, self.pool = self.pool, [*self.pool, *arguments]
        self.depth += 1
        try:
            yield
        finally:
            self.pool = outside
            self.depth -= 1
