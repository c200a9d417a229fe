"""What a backend tells the compiler, and the buffers that it works on."""

import numpy as np

import graphkit as C
from graphkit import ir
from graphkit.compiler.schedule import build_schedule
from graphkit.compiler.steps import Product, Whole
from graphkit.compiler.target import Target


def kinds_of_step(target, channels=4):
    images = ir.Input(0, (2, 8, 9), ir.FLOAT32)()
    filters = ir.Input(1, (8, channels, 3), ir.FLOAT32)()
    convolution = ir.Convolution((ir.Window(7, 1, 3, 1, 0, 0),), 8 // channels)
    program = ir.Program((images, filters), (ir.tanh(convolution(images * 2, filters)),))
    return {type(step.work) for step in build_schedule(program, target).steps}


def test_a_composite_that_the_target_keeps_is_a_step():
    assert Whole not in kinds_of_step(Target())
    kept = kinds_of_step(Target(whole=(ir.Convolution,)))
    assert Whole in kept and Product not in kept


def test_the_target_says_which_convolutions_are_thin():
    assert Product in kinds_of_step(Target())
    assert Product not in kinds_of_step(Target(), channels=1)
    assert Product not in kinds_of_step(Target(thin_channels=4))


def test_a_version_follows_every_change_and_nothing_else(backend):
    x, w = C.input_variable(2), C.parameter(2)
    trainer = C.Trainer(None, C.reduce_sum(w * x), C.sgd([w], 1))
    data = np.ones((1, 2), np.float32)
    for action, changes in [
        (lambda: trainer.train_minibatch(data), True),
        (lambda: (w * x).eval(data), False),
        (lambda: w.value, False),
        (lambda: w.set_value([1, 2]), True),
        (C.assign(w, w + 1).eval, True),
    ]:
        before = w.buffer.version
        action()
        assert (w.buffer.version > before) == changes
