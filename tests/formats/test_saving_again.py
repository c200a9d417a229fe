"""What a save does to the files that are already there, and what its name and content mean."""

import contextlib
import itertools
import os
import pathlib
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import graphkit as C
from graphkit.cli import main
from tests.systems.marks import needs_links, posix_only

DATA = np.ones((1, 20), np.float32)
IS_ROOT = hasattr(os, "geteuid") and os.geteuid() == 0
APART = {"use_external_files_to_store_parameters": True}


@pytest.fixture(autouse=True)
def _in_a_folder_without_compiling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with C.debugging.use_backend("reference"):
        yield


def dense(activation=C.tanh):
    return C.layers.Dense(20, activation)(C.input_variable(20, name="x"))


def is_like(source, model):
    return np.allclose(C.load_model(source).eval(DATA), model.eval(DATA), atol=1e-5)


def checkpoint(name):
    model = dense()
    C.Trainer(model, C.reduce_sum(model), C.sgd(model.parameters, 1)).save_checkpoint(name)


def converted(name):
    dense().save(source := "in/model")
    assert main(["convert", source, name]) == 0


def logged(name):
    C.logging.ProgressPrinter(log_to_file=name).log("last")


#: The files that each way of writing makes.
WRITERS = {
    ("m",): lambda name: dense().save(name),
    ("m.onnx",): lambda name: dense().save(name),
    ("big.onnx", "big.onnx.data"): lambda name: dense().save(name, **APART),
    ("run", "run.ckp"): checkpoint,
    ("m.dot",): lambda name: C.logging.plot(dense(), name),
    ("out.model",): converted,
    ("log",): logged,
}
SINGLE = [names for names in WRITERS if len(names) == 1]


def mode(name):
    return stat.S_IMODE(os.stat(name).st_mode)


def test_the_name_chooses_the_format_and_the_content_tells_it():
    model = dense()
    model.save("a.ONNX", opset=18)
    model.save("b", C.ModelFormat.ONNX)
    model.save("c.onnx", C.ModelFormat.CNTKv2)
    assert onnx.load("a.ONNX", format="protobuf").opset_import[0].version == 18
    model.restore("c.onnx")
    for name in ("a.ONNX", "b", "c.onnx"):
        content = pathlib.Path(name).read_bytes()
        assert all(is_like(x, model) for x in (name, content, bytearray(content)))


def test_bytes_do_not_take_weights_from_the_working_folder():
    dense().save("m.onnx", **APART)
    dense().save("other/m.onnx", **APART)
    with pytest.raises(ValueError, match=r"weights are in 'm\.onnx\.data'; load it by its name"):
        C.load_model(pathlib.Path("other/m.onnx").read_bytes())


@posix_only("modes")
@pytest.mark.parametrize("names", WRITERS, ids=str)
def test_permissions_stay(names):
    WRITERS[names](names[0])
    modes = dict(zip(names, (0o640, 0o600), strict=False))
    for name in names:
        os.chmod(name, modes[name])
    WRITERS[names](names[0])
    assert {name: mode(name) for name in names} == modes


@posix_only("modes")
@pytest.mark.parametrize("names", [x for x in WRITERS if x not in SINGLE], ids=str)
def test_a_new_side_file_is_as_private_as_its_model(names):
    pathlib.Path(names[0]).touch(0o600)
    WRITERS[names](names[0])
    assert mode(names[1]) == 0o600


@posix_only("modes")
def test_nothing_is_open_to_others_meanwhile(monkeypatch):
    def replace(path, target, really=pathlib.Path.replace):
        really(path, target)
        modes.update(map(mode, os.listdir()))

    modes = set()
    pathlib.Path("m.onnx").touch(0o600)
    monkeypatch.setattr(pathlib.Path, "replace", replace)
    for _ in range(2):
        dense().save("m.onnx", **APART)
    assert modes == {0o600, 0o700}


@pytest.mark.skipif(not IS_ROOT, reason="only root can give a file away")
def test_the_owner_stays():
    dense().save("m")
    os.chown("m", 123, 456)
    dense().save("m")
    assert (os.stat("m").st_uid, os.stat("m").st_gid) == (123, 456)


@pytest.mark.skipif(IS_ROOT, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced():
    pathlib.Path("m").touch(0o400)
    with pytest.raises(PermissionError):
        dense().save("m")
    assert os.stat("m").st_size == 0


@needs_links
@pytest.mark.parametrize("names", WRITERS, ids=str)
def test_links_are_written_through(names):
    os.mkdir("real")
    for name in names:
        os.symlink(f"real/{name}", name)
    for _ in range(2):
        WRITERS[names](names[0])
    assert all(os.path.islink(name) and os.stat(name).st_size for name in names)
    assert sorted(os.listdir("real")) == list(names)


@needs_links
def test_weights_follow_the_file_that_a_link_leads_to():
    models = {"a/m.onnx": dense(), "b/m.onnx": dense()}
    for name, model in models.items():
        pathlib.Path("latest.onnx").unlink(missing_ok=True)
        os.symlink(name, "latest.onnx")
        model.save("latest.onnx", **APART)
        assert is_like("latest.onnx", model)
    assert all(is_like(name, model) for name, model in models.items())


@posix_only("named pipes among files")
@pytest.mark.parametrize("names", SINGLE, ids=str)
def test_a_pipe_is_written_through(names):
    os.mkfifo(pipe := pathlib.Path(names[0]))
    with ThreadPoolExecutor() as pool:
        read = pool.submit(pipe.read_bytes)
        WRITERS[names](str(pipe))
        content = read.result()
    assert pipe.is_fifo()
    assert content.endswith((b"last\n", b"}\n", b"}")) or C.load_model(content).shape == (20,)


@posix_only("/dev/fd")
@pytest.mark.parametrize("format", C.ModelFormat)
def test_a_model_goes_through_an_open_pipe_or_file(format):
    model, (reading, writing) = dense(), os.pipe()
    model.save(f"/dev/fd/{writing}", format)
    os.close(writing)
    assert is_like(f"/dev/fd/{reading}", model)
    os.close(reading)
    with open("open", "w+b") as file:
        model.save(f"/dev/fd/{file.fileno()}", format)
        assert is_like(file.read(), model)


@posix_only("named pipes among files")
def test_no_weights_lie_beside_a_pipe():
    os.mkfifo("m.onnx")
    with pytest.raises(ValueError, match="not a regular file"):
        dense().save("m.onnx", **APART)
    assert os.listdir() == ["m.onnx"]


@contextlib.contextmanager
def stopped_after(count):
    """No file is moved or deleted after that many have been, as if the process were killed."""

    def counted(really):
        def action(*arguments, **options):
            if next(done) >= count:
                raise KeyboardInterrupt
            return really(*arguments, **options)

        return action

    done = itertools.count()
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        for name in ("replace", "unlink"):
            patch.setattr(pathlib.Path, name, counted(getattr(pathlib.Path, name)))
        yield


@pytest.mark.parametrize("options", [APART, {}], ids=["apart", "inline"])
def test_any_two_stopped_saves_leave_a_model_with_its_own_weights(options):
    def on_disk():
        session = onnxruntime.InferenceSession("m.onnx")
        (result,) = session.run(None, {"x": DATA})
        (index,) = [k for k, x in enumerate(models) if np.allclose(result, x.eval(DATA), atol=1e-5)]
        assert is_like("m.onnx", models[index])
        return index

    models, seen = [dense(C.tanh), dense(C.sigmoid), dense(C.relu)], set()
    for first, second in itertools.product(range(5), range(3)):
        models[0].save("m.onnx", **APART)
        assert sorted(os.listdir()) == ["m.onnx", "m.onnx.data"]
        with stopped_after(first):
            models[1].save("m.onnx", **options)
        before = on_disk()
        with stopped_after(second):
            models[2].save("m.onnx", **APART)
        assert on_disk() in (before, 2)
        seen.add(on_disk())
    assert seen == {0, 1, 2}


def test_only_its_own_old_weights_are_deleted():
    dense().save("m.onnx", **APART)
    dense().save("m.onnx")
    assert os.listdir() == ["m.onnx"]
    pathlib.Path("m.onnx.data").touch()
    dense().save("m.onnx")
    assert os.path.exists("m.onnx.data")


def test_a_mask_is_not_dropped():
    model = dense()
    model.custom_attributes["scores"] = np.ma.masked_equal([1, -99], -99)
    with pytest.raises(TypeError, match="cannot save the MaskedArray"):
        model.save("m")


class Counting(C.UserFunction):
    def __init__(self, x, count=0, seen=None):
        super().__init__([x])
        self.count, self.seen = count, [] if seen is None else seen

    def infer_outputs(self):
        return [C.output_variable(x.shape, x.dtype, x.dynamic_axes) for x in self.inputs]

    def forward(self, argument, device=None, outputs_to_retain=None):
        self.count += 1
        self.seen.append(self.count)
        return None, argument * self.count

    def serialize(self):
        return {"count": self.count}

    @staticmethod
    def deserialize(inputs, name, state):
        return Counting(inputs[0], state["count"])


def test_restoring_gives_a_user_function_its_state(monkeypatch):
    seen = []
    model = C.user_function(Counting(C.input_variable(20), 5, seen))
    model.save("m")
    model.eval(DATA)
    model.restore("m")
    assert model.eval(DATA)[0, 0] == 6
    assert seen == [6, 6]
    monkeypatch.setattr(Counting, "deserialize", lambda inputs, *_: Counting(inputs[0]))
    with pytest.raises(ValueError, match="a state that this Counting cannot take"):
        model.restore("m")
    assert model.eval(DATA)[0, 0] == 7
