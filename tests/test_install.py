"""The package as a user gets it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_installed_wheel_runs_the_readme_and_the_demo_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "graphkit", source / "graphkit")
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", *install, source], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    def python(*arguments):
        return run(sys.executable, *arguments)

    assert python("-c", "import graphkit; print(graphkit.__file__)").startswith(str(site))
    modules = [{x.relative_to(top) for x in top.glob("graphkit/**/*.py")} for top in (ROOT, site)]
    assert modules[0] == modules[1]
    assert (site / "graphkit/py.typed").exists()

    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    python("-c", re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    command = shutil.which("graphkit", path=site / "bin")
    assert "x: float32[batch, 2]" in run(command, "inspect", "circle.onnx")

    scores = [
        float(line.split()[1]) for line in python(ROOT / "tutorials/ppo_cartpole.py").splitlines()
    ]
    assert len(scores) == 2
    assert min(scores) >= 475
    assert {x.name for x in (tmp_path / "output").iterdir()} == {"cartpole.png", "cartpole.onnx"}
