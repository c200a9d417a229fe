"""Whatever happens to a cache folder costs only time."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import graphkit
from graphkit.backends.store import Store


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_CACHE_DIR", str(tmp_path))
    return tmp_path


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_the_oldest_entries_go_at_the_limit_and_no_other_file(folder, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_CACHE_MB", "1")
    (folder / "notes").mkdir()
    (folder / "notes" / "mine").write_text("kept")
    earlier, store = Store("one processor", []), Store("another", [])
    earlier.write("old", b"code")
    for path in files(folder):
        os.utime(path, (0, 0))
    for number in range(200):
        store.write(f"entry{number}", bytes(20_000))
        assert sum(path.stat().st_size for path in files(folder)) < 1.3 * 2**20
    assert store.read("entry199") == bytes(20_000)
    assert store.read("entry0") is earlier.read("old") is None
    assert len(files(folder)) > 40
    assert (folder / "notes" / "mine").read_text() == "kept"


def test_a_limit_that_is_no_number(folder, monkeypatch):
    monkeypatch.setenv("GRAPHKIT_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="GRAPHKIT_CACHE_MB must be a whole number"):
        Store("", [])


def test_a_full_disk_leaves_no_scraps(folder):
    store, limits = Store("", []), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.write("entry", b"earlier")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        store.write("entry", bytes(5000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert store.read("entry") == b"earlier"
    assert len(files(folder)) == 1


def successor(number):
    return number + 1


def test_the_cache_of_a_parser_heals_or_is_done_without(tmp_path, monkeypatch):
    import numba

    from graphkit.io.native import compiled

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert compiled(successor)(1) == 2
    (index,) = tmp_path.rglob("*.nbi")
    for path in files(tmp_path):
        path.write_bytes(path.read_bytes()[:-30])
    assert compiled(successor)(1) == 2
    healed = numba.njit(cache=True)(successor)
    assert healed(1) == 2
    index.unlink()
    index.mkdir()  # it can be neither read nor replaced
    assert compiled(successor)(1) == 2


ENTRY = "from graphkit.backends.store import Store; store = Store('cpu', ['numpy'])"


@pytest.mark.parametrize(
    "changed", ["ir/node.py", "ops/composites.py", "backends/codegen/numbers.py"]
)
def test_a_release_that_changes_the_compiler_finds_no_old_kernel(folder, changed):
    shutil.copytree(Path(graphkit.__file__).parent, folder / "release" / "graphkit")

    def run(code):
        command = [sys.executable, "-c", f"{ENTRY}; print({code})"]
        return subprocess.check_output(command, cwd=folder / "release", text=True).strip()

    run("store.write('kernel', b'old')")
    assert run("store.read('kernel')") == "b'old'"
    with (folder / "release" / "graphkit" / changed).open("a") as source:
        source.write("# a new release\n")
    assert run("store.read('kernel')") == "None"


def test_other_tools_or_settings_find_no_old_kernel(folder, monkeypatch):
    Store("cpu", ["numpy"]).write("kernel", b"old")
    assert Store("cpu", ["numpy"]).read("kernel") == b"old"
    assert Store("cpu", ["scipy"]).read("kernel") is None
    monkeypatch.setenv("NUMBA_OPT", "1")
    assert Store("cpu", ["numpy"]).read("kernel") is None
