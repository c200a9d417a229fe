"""Guard zones catch a kernel that leaves its buffer, and change no result."""

import numpy as np
import pytest

import graphkit as C
from graphkit.backends import runtime
from graphkit.backends.cpu.kernels.fused import Fused


@pytest.fixture(autouse=True)
def guarded(monkeypatch):
    monkeypatch.setenv("GRAPHKIT_GUARD", "1")
    runtime._placers.cache_clear()
    with C.debugging.use_backend("cpu"):
        yield
    runtime._placers.cache_clear()


@pytest.fixture
def overrunning(monkeypatch):
    """Loops over the batch go one sample too far, as one without its scalar tail would."""
    launches = Fused.launches

    def too_long(self, buffers, sizes):
        return launches(self, buffers, {name: size + 1 for name, size in sizes.items()})

    monkeypatch.setattr(Fused, "launches", too_long)


def doubled(x):
    return x + x


def doubled_in_a_loop(x):
    return C.scan(lambda state, _: (C.reduce_sum(state * x) + state, None), x, length=2)[0]


@pytest.mark.parametrize("build", [doubled, doubled_in_a_loop])
@pytest.mark.parametrize("batch", [1, 5, 10_000])
def test_an_overrun_is_caught(overrunning, build, batch):
    with pytest.raises(RuntimeError, match="wrote past the end of a buffer"):
        build(C.input_variable(3)).eval(np.ones((batch, 3), np.float32))


def test_training_gives_the_same_numbers(monkeypatch, rng):
    data = [rng.normal(size=(n, 3)).astype(np.float32) for n in (4, 2)]

    def trained():
        with C.default_options(init=C.normal(0.5, seed=1)):
            y = C.layers.Fold(C.layers.GRU(2))(C.sequence.input_variable(3))
        trainer = C.Trainer(y, C.reduce_sum(y * y), C.sgd(y.parameters, 0.1))
        before = [x.value for x in y.parameters]
        for _ in range(2):
            trainer.train_minibatch({y.arguments[0]: data})
        return np.concatenate(
            [(x.value - old).ravel() for x, old in zip(y.parameters, before, strict=True)]
        )

    changes = trained()
    monkeypatch.delenv("GRAPHKIT_GUARD")
    assert changes.any()
    np.testing.assert_array_equal(changes, trained())


def test_another_setting_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHKIT_GUARD", "yes")
    with pytest.raises(ValueError, match="GRAPHKIT_GUARD must be 0 or 1"):
        doubled(C.input_variable(3)).eval([[1, 2, 3]])
