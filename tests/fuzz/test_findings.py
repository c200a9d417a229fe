"""Faults that random graphs have found, each in its smallest form."""

import numpy as np
import pytest

import graphkit as C


def reimported(function, tmp_path):
    function.save(tmp_path / "model.onnx", format=C.ModelFormat.ONNX)
    return C.load_model(tmp_path / "model.onnx", format=C.ModelFormat.ONNX)


def scanned(w, first, length=3):
    return C.scan(lambda state, _: (state * w, None), first, length=length)[0]


CUBES = {
    "scan": lambda w: scanned(w, 1),
    "scan and outside": lambda w: scanned(w, w, 2),
    "while_loop": lambda w: C.while_loop(lambda x: x < 5, lambda x: x * w, 1, 9),
    "cond": lambda w: C.cond(1, lambda x: x * w * w, C.negate, w),
    "scan in cond": lambda w: C.cond(1, lambda x: scanned(w, x, 2), C.negate, w),
    "derivative in cond": lambda w: C.cond(
        1, lambda: C.gradients(scanned(w, 0.25, 4), w), lambda: w
    ),
}


@pytest.mark.parametrize("cube", CUBES.values(), ids=CUBES)
def test_derivatives_reach_a_parameter_in_a_body(cube):
    w = C.parameter((), 2)
    y = cube(w)
    slope = C.gradients(y, w)
    assert [x.eval() for x in (y, slope, C.jvp(y, w, 1), C.gradients(slope, w))] == [8, 12, 12, 12]
    assert y.grad({}, [w]) == 12


def test_derivatives_reach_a_parameter_in_a_body_in_a_recurrence():
    w, x = C.parameter((), 2), C.sequence.input_variable(())
    total = C.sequence.last(C.layers.Recurrence(lambda h, x: scanned(w, h + x, 1))(x))
    assert C.gradients(total, w).eval([np.ones(2, np.float32)]) == 5  # of (w + 1) w


def test_import_of_an_empty_constant_that_is_repeated_along_the_batch(tmp_path):
    x = C.sequence.input_variable((2, 0))
    y = reimported(C.sequence.past_value(x, 0.5, 2), tmp_path)
    assert y.eval([np.ones((3, 2, 0), np.float32)])[0].shape == (3, 2, 0)


def test_to_sequence_refuses_to_make_empty_sequences():
    with pytest.raises(C.ShapeError, match="at least one step"):
        C.to_sequence(C.input_variable((0, 2)))
    free = C.to_sequence(C.input_variable((C.FreeDimension, 2)))
    with pytest.raises(C.ShapeError, match="at least one step"):
        free.eval(np.ones((3, 0, 2), np.float32))


def test_an_empty_batch_of_sequences_with_an_empty_axis():
    assert (C.sequence.input_variable((3, 0)) * 2).eval([]) == []


def test_import_of_a_branch_in_a_loop(tmp_path):
    def step(total, x):
        return C.cond(x > 0, lambda: total + x, lambda: total * 2), None

    y = reimported(C.scan(step, 0, C.input_variable(3))[0], tmp_path)
    np.testing.assert_array_equal(y.eval([[1, -1, 3], [-1, 2, -1]]), [5, 4])


def test_a_loop_of_no_turns_runs_in_onnxruntime(tmp_path):
    x = C.input_variable((0, 3))
    jacobian = C.jacobian(C.tanh(x), x)
    jacobian.save(tmp_path / "model.onnx", format=C.ModelFormat.ONNX, verify=True)
    assert reimported(jacobian, tmp_path).eval(np.ones((2, 0, 3), "f")).shape == (2, 0, 3, 0, 3)


def test_a_value_without_sequences_has_the_shape_of_its_variable():
    assert C.Value.create(C.sequence.input_variable((5, 2)), []).asarray().shape == (0, 0, 5, 2)


class Fickle(C.ops.functions.UserFunction):
    """Gives another condition when the length has been measured, as rounding may."""

    def __init__(self, x, answers):
        super().__init__([x])
        self.answers = iter(answers)

    def infer_outputs(self):
        return [C.output_variable((), np.float32, self.inputs[0].dynamic_axes)]

    def forward(self, argument, device=None, outputs_to_retain=None):
        return None, [np.float32(next(self.answers))]


@pytest.mark.parametrize(
    ("answers", "kept"),
    [([[0, 1, 0], [9, 9, 9]], [5]), ([[0, 1, 0], [0, 0, 0]], [7])],
)
def test_a_condition_that_changes_stays_inside_what_was_measured(backend, answers, kept):
    x = C.sequence.input_variable(())
    gathered = C.sequence.gather(x, C.user_function(Fickle(x, answers)))
    assert gathered.eval([np.float32([5, 6, 7])])[0].tolist() == kept
