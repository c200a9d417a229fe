"""Ops across the steps of ragged batches."""

import numpy as np

import graphkit as C
from tests.fuzz.rules.table import rule
from tests.fuzz.workbench import BATCH, LEVELS


def across_steps(names, weight=1, **options):
    return rule(names, weight, is_local=False, **options)


def sequence(g, ranks=range(4)):
    return g.pick(ranks, levels=[2])


def flags(g, x):
    """A condition that holds at least once in each sequence."""
    return C.element_or(C.sequence.is_last(x), C.greater(g.shaped((), x.dynamic_axes), 0))


@across_steps("sequence.first sequence.last sequence.reduce_sum", 1.5)
@across_steps("sequence.is_first sequence.is_last", 0.4)
@across_steps("sequence.softmax")
def plain(g, op):
    return op(sequence(g))


@across_steps("sequence.reduce_max")
def largest(g, op):
    x = sequence(g)
    can_untie = g.mood != "smooth" or x.dynamic_axes in LEVELS
    return op(g.untied(x) if can_untie else g.leaf(x.shape, LEVELS[2]))


@across_steps("sequence.past_value sequence.future_value")
def shifted(g, op):
    x = sequence(g)
    return op(x, g.choose(None, 0.5, g.shaped(x.shape, g.choose(*LEVELS[:2]))), g.between(1, 3))


@across_steps("sequence.broadcast_as")
def broadcast_as(g, op):
    x = sequence(g)
    return op(g.pick(levels=[1]), x)


@across_steps("sequence.slice")
def slice_(g, op):
    x, shortest = g.shaped(g.shape(), LEVELS[2]), min(g.lengths, default=1)
    begin = g.between(0, shortest - 1)
    ends = [0, g.between(begin + 1, shortest), -g.between(0, shortest - 1 - begin)]
    return op(x, *g.choose(*[(begin, end) for end in ends], (-begin - 1, 0)))


@across_steps("sequence.where", 0.5)
def where(g, op):
    return op(flags(g, sequence(g)))


@across_steps("sequence.gather")
def gather(g, op):
    x = sequence(g)
    return op(x, flags(g, x))


@across_steps("sequence.scatter", 0.7)
def scatter(g, op):
    x = sequence(g)
    condition = flags(g, x)
    return op(C.tanh(C.sequence.gather(x, condition)), condition)


@across_steps("sequence.unpack")
def unpack(g, op):
    return op(sequence(g), g.choose(0, -1.5), g.chance())


@across_steps("to_sequence")
def to_sequence(g, op):
    x = g.pick(range(1, 4), levels=[1])
    lengths = g.whole_numbers((), [BATCH], 1, x.shape[0] + 1) if g.chance() else None
    return op(x, lengths)


@across_steps("to_sequence_like", 0.7)
def to_sequence_like(g, op):
    x = sequence(g)
    return op(C.tanh(C.sequence.unpack(x, 0, True)), x)


@across_steps("optimized_rnnstack")
def rnn_stack(g, op):
    x, weights = sequence(g, [1]), C.parameter((C.InferredDimension, 1), 0, g.dtype)
    kind = g.choose("lstm", "gru", "rnnTanh", "rnnReLU")
    y = op(x, weights, g.choose(1, 3, 5), g.choose(1, 1, 2), g.chance(0.3), kind)
    weights.value = np.asarray(g.numbers(weights.shape) / 3, g.dtype)
    g.moving.append(weights)
    return y


@across_steps("forward_backward labels_to_graph", 0.3)
def ctc(g, op):
    classes = g.between(2, 5)

    def draw(shape):
        rows = np.eye(classes + 1)[np.arange(shape[0]) // 2 % classes]
        return rows * (2 - np.arange(shape[0]) % 2)[:, None]

    graph = C.labels_to_graph(g.given((classes + 1,), LEVELS[2], draw))
    return C.forward_backward(graph, g.shaped((classes + 1,), LEVELS[2]), classes)


@across_steps("edit_distance_error", 0.4)
def edit_distance(g, op):
    first, second = g.shaped((3,), LEVELS[2]), g.labels(3, LEVELS[2])
    return op(first, second, g.between(1, 2), squashInputs=g.chance())
