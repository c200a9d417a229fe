"""The `graphkit` command."""

import configparser
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit.cli import main
from graphkit.system import IS_WINDOWS

DATA = np.float32([[1, -2, 3], [0.5, 0, -1]])


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x = C.input_variable(3, name="x")
    hidden = C.layers.Dense(4, activation=C.tanh, name="hidden")(x)
    function = C.layers.Dense(2, name="scores")(hidden)
    function.save("in.model")
    with C.debugging.use_backend("reference"):
        yield function


def test_a_model_survives_the_way_to_onnx_and_back(model):
    assert main(["convert", "in.model", "out.ONNX", "--opset", "18"]) == 0
    assert onnx.load("out.ONNX", "protobuf").opset_import[0].version == 18
    Path("out.ONNX").rename("misleading.model")
    assert main(["convert", "misleading.model", "back", "--format", "graphkit"]) == 0
    np.testing.assert_allclose(C.load_model("back").eval(DATA), model.eval(DATA), atol=1e-6)


def test_converting_without_onnxruntime(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert main(["convert", "in.model", "out.onnx"]) == 1
    assert "onnxruntime; install it, or use --no-verify" in capsys.readouterr().err
    assert main(["convert", "in.model", "out.onnx", "--no-verify"]) == 0


def test_outputs_are_chosen_by_name(model):
    assert main(["convert", "in.model", "out.onnx", "--output=scores", "--output=hidden"]) == 0
    session = onnxruntime.InferenceSession("out.onnx")
    assert [x.name for x in session.get_outputs()] == ["scores", "hidden"]
    hidden = session.run(None, {"x": DATA})[1]
    np.testing.assert_allclose(hidden, model.hidden.eval(DATA), atol=1e-6)


def test_sequences_and_random_values_can_be_verified():
    steps = C.layers.Recurrence(C.layers.GRU(2))(C.sequence.input_variable(3))
    C.combine(steps, C.random.normal(2)).save("steps.model")
    assert main(["convert", "steps.model", "copy.model"]) == 0
    assert len(C.load_model("copy.model").outputs) == 2


def test_a_cntk_model_is_told_by_its_content(capsys):
    source = Path(__file__).parent / "cntk_files" / "models" / "lstm_classifier.cntkmodel"
    Path("old.onnx").write_bytes(source.read_bytes())
    assert main(["convert", "old.onnx", "new.onnx"]) == 0
    for name, format in (("old.onnx", "CNTK"), ("new.onnx", "ONNX")):
        assert main(["inspect", name]) == 0
        assert capsys.readouterr().out.startswith(f"format: {format}\n")


def test_a_model_that_takes_no_random_data_names_the_way_out(capsys):
    C.layers.Dense(2).save("layer.model")
    assert main(["convert", "layer.model", "copy.model"]) == 1
    assert "use --no-verify" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("convert missing out.onnx", "WinError 2" if IS_WINDOWS else "No such file"),
        ("convert empty out.onnx", "is empty"),
        ("convert cut out.onnx", "not a valid ONNX model"),
        ("convert in.model out.txt", "--format"),
        ("convert in.model ./in.model", "the file that is read"),
        ("convert in.model out.onnx --output nope", "Its outputs are scores"),
        ("convert in.model out.onnx --opset 3", "opset must be"),
        ("convert in.model out.model --opset 18", "only for ONNX"),
        ("inspect .", "directory"),
        ("run missing.py", "No such file"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(command, problem, capsys):
    for name, data in {"empty": b"", "cut": b"\x08\x09\x3a\x7f", "out.onnx": b"older"}.items():
        Path(name).write_bytes(data)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert problem in line
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_file_that_differs_is_not_kept_unless_verifying_is_off(monkeypatch, capsys):
    save = C.Function.save
    monkeypatch.setattr(C.Function, "save", lambda self, *given: save(self + 1, *given))
    assert main(["convert", "in.model", "out.model"]) == 1
    assert "in the new file" in capsys.readouterr().err
    assert not Path("out.model").exists()
    assert main(["convert", "in.model", "out.model", "--no-verify"]) == 0
    assert Path("out.model").exists()


def test_an_onnx_file_is_verified_unless_that_is_off(monkeypatch):
    wrong = [np.full((1, 2), 1e6, np.float32)]
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *_: wrong)
    assert main(["convert", "in.model", "out.onnx"]) == 1
    assert not Path("out.onnx").exists()
    assert main(["convert", "in.model", "out.onnx", "--no-verify"]) == 0


def test_inspect_lists_the_model(capsys):
    assert main(["inspect", "in.model"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[:6] == [
        "format: graphkit",
        "inputs: 1",
        "  x: float32[batch, 3]",
        "outputs: 1",
        "  scores: float32[batch, 2]",
        "parameters: 4, with 26 values",
    ]
    assert lines[-2:] == ["ops: 2", "  Dense: 2"]


def test_inspect_escapes_control_characters(capsys):
    C.relu(C.sequence.input_variable(3, name="größe\x1b[2J\n\u202e")).save("odd.model")
    assert main(["inspect", "odd.model"]) == 0
    assert r"  größe\x1b[2J\n\u202e: float32[batch, sequence, 3]" in capsys.readouterr().out


SCRIPT = """
import sys
import cntk as C
import cntk.default_options
import cntk.ops.functions
import cntk.onnx.backend
from cntk.layers import Dense
import graphkit, graphkit.onnx.backend
from neighbour import STATUS

assert C is graphkit and Dense is graphkit.layers.Dense and callable(C.default_options)
assert sys.modules["cntk.ops.functions"] is sys.modules["graphkit.ops.functions"]
assert sys.modules["cntk.onnx.backend"] is sys.modules["graphkit.onnx.backend"]
assert C.onnx.backend.__spec__.name == "graphkit.onnx.backend"
try:
    import cntk.absent
except ModuleNotFoundError as error:
    print(__name__, sys.argv, error.name)
sys.exit(STATUS)
"""


def test_run_gives_a_script_graphkit_under_the_name_cntk():
    Path("old").mkdir()
    Path("old/train.py").write_text(SCRIPT)
    Path("old/neighbour.py").write_text("STATUS = 7")
    arguments = ["old/train.py", "--", "--help", "-e", "3"]
    command = [sys.executable, "-m", "graphkit", "run", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("", 7)
    assert done.stdout == f"__main__ {arguments} cntk.absent\n"


def test_the_console_script_is_main():
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parent.parent / "setup.cfg")
    name, target = setup["options.entry_points"]["console_scripts"].split("=")
    assert (name.strip(), pkgutil.resolve_name(target.strip())) == ("graphkit", main)
