"""Convolutions as stacks of products, and filters that lie as those read them."""

import threading

import numpy as np
import pytest

import graphkit as C
from tests.compiler.listings import compared, kinds

L = C.layers


@pytest.mark.parametrize(
    ("shape", "taps", "options", "batch"),
    [
        ((64, 12, 12), (3, 3), {"pad": True}, 6),
        ((75, 9, 14), (3, 3), {"pad": False}, 5),
        ((64, 16, 16), (3, 3), {"pad": True}, 1),
        ((96, 12, 11), (5, 5), {"pad": True}, 4),
        ((128, 12, 11), (1, 3), {"pad": True}, 4),
        ((128, 41), (3,), {"pad": True}, 4),
        ((19, 11, 12), (3, 3), {"pad": True, "strides": 2}, 3),
        ((16, 13, 9), (4, 2), {"pad": False, "strides": (3, 2)}, 2),
        ((16, 8, 8), (1, 1), {"pad": True, "strides": 2}, 2),
        ((32, 3, 3), (3, 3), {"pad": True, "dilation": 2}, 4),
        ((64, 21, 26), (3, 3), {"pad": True, "dilation": (2, 3)}, 4),
        ((64, 20, 20), (3, 3), {"pad": False, "dilation": 2}, 4),
    ],
)
def test_values_and_gradients_stay_within_1e_5(shape, taps, options, batch, rng):
    x = C.input_variable(shape, needs_gradient=True)
    maps = L.Convolution(taps, shape[0] + 3, bias=False, **options)(x)
    loss = C.reduce_sum(maps * rng.normal(size=maps.shape).astype("f"))
    feed = {x: rng.normal(size=(batch, *shape)).astype("f")}
    steps = compared(lambda: [maps.eval(feed), *loss.grad(feed, [x, *maps.parameters]).values()])
    assert "FromPlanes" in kinds(steps)


def trained(rng, learner=C.momentum_sgd):
    x = C.input_variable((8, 5, 5))
    model = L.Convolution((3, 3), 12, pad=True, init=C.normal(0.1, seed=1))(x)
    trainer = C.Trainer(model, C.reduce_sum_square(model), learner(model.parameters, 0.01, 0.9))
    data = rng.normal(size=(4, 8, 5, 5)).astype("f")
    trainer.train_minibatch(data)
    return model, trainer, data


@pytest.mark.parametrize("learner", [C.momentum_sgd, C.adam])
def test_filters_and_their_state_are_not_rearranged_in_a_step(learner):
    def values():
        model, trainer, data = trained(np.random.default_rng(0), learner)
        trainer.train_minibatch(data)
        return [model.W.value]

    steps = compared(values)
    assert not [x for x in steps if x.endswith("copy") and "12" in x and "batch" not in x]


@pytest.mark.parametrize("name", ["model", "model.onnx"])
def test_rearranged_filters_are_saved_as_users_see_them(name, tmp_path, rng):
    model, _, data = trained(rng)
    assert model.W.buffer.order == (2, 3, 1, 0) and model.W.value.flags.c_contiguous
    form = C.ModelFormat.ONNX if name.endswith("onnx") else C.ModelFormat.CNTKv2
    model.save(tmp_path / name, format=form)
    loaded = C.load_model(tmp_path / name, format=form)
    np.testing.assert_allclose(loaded.eval(data), model.eval(data), atol=1e-5)


def test_a_checkpoint_goes_between_layouts(tmp_path, rng):
    model, trainer, data = trained(rng)
    trainer.save_checkpoint(tmp_path / "state")
    trainer.train_minibatch(data)
    with C.debugging.use_backend("reference"):
        other, resumed, _ = trained(rng)
        resumed.restore_from_checkpoint(tmp_path / "state")
        resumed.train_minibatch(data)
    np.testing.assert_allclose(other.W.value, model.W.value, atol=1e-5)


def test_a_value_that_is_set_while_filters_are_rearranged_is_kept(monkeypatch):
    w = C.parameter((4, 4, 3, 3), 1)
    setter, argsort = threading.Thread(target=w.set_value, args=[2]), np.argsort

    def set_meanwhile(order):
        setter.start()
        setter.join(0.2)
        return argsort(order)

    monkeypatch.setattr(np, "argsort", set_meanwhile)  # called between the copy and its use
    w.buffer.settle((2, 3, 1, 0))
    setter.join()
    assert (w.value == 2).all()


def test_a_free_side_that_is_large_brings_deep_layers_into_planes(rng):
    x = C.input_variable((1, C.FreeDimension, C.FreeDimension))
    small = C.layers.Convolution2D(1, 256, strides=16)(x)
    y = C.layers.Convolution2D(3, 256, pad=True)(small)
    for side, uses_planes in ((64, False), (224, True)):
        data = rng.normal(size=(1, 1, side, side)).astype("f")
        assert ("ToPlanes" in kinds(compared(lambda data=data: [y.eval(data)]))) == uses_planes
