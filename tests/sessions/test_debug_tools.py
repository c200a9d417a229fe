import io
import json
import re

import numpy as np
import pytest

import graphkit as C
from graphkit import backends, debugging, initializer

from .models import FEATURES, Classifier


@pytest.fixture(autouse=True)
def switches_are_put_back(monkeypatch):
    monkeypatch.setattr(backends, "chosen", backends.chosen)
    monkeypatch.setattr(initializer, "_automatic_seeds", initializer._automatic_seeds)


def call_counts(text):
    return {int(row.split()[2]) for row in text.splitlines() if not row.startswith("program")}


def test_each_owner_prints_its_own_kernel_times(capsys):
    model, before = Classifier(), backends.chosen
    model.steps(1)
    model.trainer.print_node_timing()
    assert not capsys.readouterr().out
    debugging.set_node_timing(True)
    model.steps(3)
    model.z.eval(FEATURES)
    debugging.set_node_timing(False)
    assert backends.chosen is before
    model.steps(1)
    model.trainer.print_node_timing()
    assert call_counts(capsys.readouterr().out) == {3}
    model.z.print_node_timing()
    table = capsys.readouterr().out
    assert call_counts(table) == {1} and table.count("program") == 1


def test_the_profiler_counts_only_while_enabled(tmp_path):
    model = Classifier()
    debugging.enable_profiler()  # without a start, this does nothing
    debugging.start_profiler(tmp_path)
    model.steps(1)
    debugging.enable_profiler()
    model.steps(2)
    debugging.disable_profiler()
    model.steps(4)
    debugging.stop_profiler()
    detail, summary = sorted(tmp_path.iterdir())
    assert {kernel["calls"] for kernel in json.loads(detail.read_text())} == {2}
    assert "matmul" in summary.read_text()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_checked_mode_refuses_a_step_that_gives_nan(backend):
    model = Classifier()
    debugging.set_checked_mode(True)
    with debugging.use_backend(backend):
        model.steps(1)
        weights = model.z.W.value
        with pytest.raises(RuntimeError, match="NaN"):
            model.trainer.train_minibatch(model.data | {model.x: FEATURES[:4] * np.nan})
    np.testing.assert_array_equal(model.z.W.value, weights)
    assert model.seen == 4
    debugging.set_checked_mode(False)
    assert np.isnan(model.z.eval(FEATURES * np.nan)).all()


def test_a_traced_program_is_listed_once(capsys):
    z = Classifier().z
    debugging.set_computation_network_trace_level(1)
    for _ in range(2):
        z.eval(FEATURES)
    assert capsys.readouterr().err.count("step 0") == 1


def test_tracing_lists_the_program_that_a_small_batch_runs(capsys):
    z = C.layers.Convolution2D(3, 64, pad=True)(C.input_variable((64, 8, 8)))
    debugging.set_computation_network_trace_level(1)
    listings = set()
    for batch in (8, 1):
        with debugging.profile() as report:
            z.eval(np.ones((batch, 64, 8, 8), "f"))
        # What is prepared from the weights comes first, and is not timed.
        listings.add(listed := capsys.readouterr().err.strip())
        assert listed.endswith(report.listing().split("program 0\n")[1])
    assert len(listings) == 2


def test_a_forced_seed_stands_in_for_automatic_ones():
    def draw(forced, seed=None):
        debugging.force_deterministic(forced)
        return C.parameter(4, init=C.normal(1, seed=seed)).value.tolist()

    assert draw(3) == draw(3) == draw(4, seed=3) != draw(4)


def test_a_dump_shows_the_inside_of_blocks(capsys):
    debugging.dump_function(Classifier().z, "model")
    signature, *rows = capsys.readouterr().out.splitlines()
    assert signature == "model: z: Dense(x: Tensor[2]) -> Tensor[3]"
    assert {row.split()[0] for row in rows} == {"Dense", "Plus", "Times", "Parameter", "Input"}


def stepped(commands):
    """What the prompt says while a gradient is taken, and the node at each stop."""
    x = C.input_variable(1, needs_gradient=True, name="x")
    model = C.negate(C.square(C.abs(x, name="size"), name="area"), name="top")
    out = io.StringIO()
    twin = debugging.debug_model(model, io.StringIO(commands.replace(";", "\n") + "\n"), out)
    assert twin.grad({x: [[-3]]}).item() == 6
    return out.getvalue(), re.findall(
        r"(size|area|top|x)[:'].*uid.*\n\[graphkit (.)", out.getvalue()
    )


@pytest.mark.parametrize(
    ("commands", "stops"),
    [
        ("n;n 2;c", [("x", "f"), ("size", "f"), ("top", "f")]),
        ("u area;u area;c", [("x", "f"), ("area", "f"), ("area", "b")]),
        ("u b;c", [("x", "f"), ("top", "b")]),
        ("u lambda value, node: np.max(value) > 5;c", [("x", "f"), ("area", "f")]),
    ],
)
def test_the_prompt_stops_where_it_is_told(commands, stops):
    assert stepped(commands)[1] == stops


def test_the_prompt_prints_helps_and_quits():
    said, _ = stepped("h;u lambda (;u area;p;u size;p")
    for expected in ("start pdb", "SyntaxError", "Value:\n[[9.]]", "Gradient:\n[[-6.]]"):
        assert expected in said
    with pytest.raises(SystemExit):
        stepped("q")


def test_a_debugged_recurrent_model_trains_like_the_original():
    x, state = C.sequence.input_variable(2), C.placeholder()
    loop = C.sequence.past_value(state) + C.layers.Dense(2)(x)
    loop = loop.replace_placeholders({state: loop.output})
    last = C.layers.Fold(C.layers.GRU(2))(loop)
    loss = C.reduce_sum(C.exp(C.layers.BatchNormalization()(last)))
    twin = debugging.debug_model(loss.clone("clone", {x: x}), io.StringIO(), io.StringIO())
    data, losses = {x: [FEATURES[:3], FEATURES[3:5], FEATURES[5:]]}, []
    for function in (loss, twin):
        trainer = C.Trainer(None, function, C.sgd(function.parameters, 0.1))
        for _ in range(2):
            trainer.train_minibatch(data)
        losses.append(trainer.previous_minibatch_loss_average)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_seeds_from_cntks_native_module():
    def draws(restart, seed):
        restart(seed)
        return [C.parameter((), C.normal(1)).value.item() for _ in range(3)]

    C.cntk_py.force_deterministic_algorithms()
    assert len(set(draws(C.cntk_py.set_fixed_random_seed, 1))) == 1
    first, second, again = [draws(C.cntk_py.reset_random_seed, seed) for seed in (1, 2, 1)]
    assert first == again and len({*first, *second}) == 6
