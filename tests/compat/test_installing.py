"""Installing the name `cntk` changes a whole process, so each test has one of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

import graphkit as C
from graphkit.cli import main


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_undocumented_names_work_in_a_module_that_is_run():
    cases = Path(__file__).with_name("undocumented.py")
    done = python("-m", "graphkit", "run", "-m", "pytest", "-q", "-pno:cacheprovider", str(cases))
    assert done.returncode == 0, done.stdout + done.stderr


def test_one_line_serves_a_notebook_and_may_be_run_again():
    line = "import graphkit.compat; graphkit.compat.install()\n"
    done = python("-c", line * 2 + "import cntk; print(cntk is graphkit, cntk.__version__)")
    assert (done.stdout, done.stderr) == ("True 2.7\n", "")


def test_another_cntk_is_not_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "cntk", pytest)
    with pytest.raises(ImportError, match="already imported"):
        C.compat.install()
    assert not hasattr(C.cntk_py, "universal_learner")


def test_an_absent_module_is_one_line(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    assert main(["run", "-m", "absent.module"]) == 1
    assert capsys.readouterr().err == "graphkit: there is no module named 'absent.module'\n"
