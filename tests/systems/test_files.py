"""Files and their names, where systems differ."""

import io
import os
import sys
import threading
import zipfile

import pytest

import graphkit as C
from graphkit import system
from graphkit.cli import main
from graphkit.io.images.archives import Archives
from tests.systems.marks import windows_only


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(number, name="m"):
    C.plus(C.input_variable(1, name="图像"), C.parameter(1, number)).save(name)


def saved_number(name="m"):
    return C.load_model(name).parameters[0].value.item()


def test_a_save_outlasts_a_reader():
    save(1)
    with open("m", "rb") as file:
        (closing := threading.Timer(0.1, file.close)).start()
        save(2)
        closing.join()
    assert saved_number() == 2 and os.listdir() == ["m"]


@windows_only
def test_a_file_that_stays_open_is_named_and_kept():
    save(1)
    with open("m", "rb"), pytest.raises(PermissionError, match=r"has it open: '.*\\m'"):
        save(2)
    assert saved_number() == 1 and os.listdir() == ["m"]


def test_a_loaded_model_holds_no_file():
    for name in ("m", "m.onnx"):
        save(1, name)
        model = C.load_model(name)
        os.remove(name)
        assert model.parameters[0].value == 1


def test_a_save_to_the_null_device_leaves_nothing():
    save(1, os.devnull)
    assert os.listdir() == []


def test_the_cache_is_where_the_system_keeps_such_things(tmp_path, monkeypatch):
    for name in ("LOCALAPPDATA", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name))
    assert system.cache_home().name == ("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")


def test_an_archive_with_names_in_an_old_code_page(tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("cafX.png", "image")
    (path := tmp_path / "a.zip").write_bytes(content.getvalue().replace(b"cafX", b"caf\x82"))
    for name in ("café.png", system.file_name(b"caf\x82.png")):
        assert Archives().read(path, name) == b"image"


def test_a_name_that_the_output_cannot_spell_is_escaped(monkeypatch):
    save(1)
    monkeypatch.setattr(sys, "stdout", output := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["inspect", "m"]) == 0
    output.seek(0)
    assert r"\u56fe\u50cf" in output.read()
