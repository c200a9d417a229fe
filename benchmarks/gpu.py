"""The first thing to run on a GPU: the tests there, then the models beside PyTorch's.

It installs nothing, and stops each part at its limit, so that it ends within five minutes.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = {
    120: "-m pytest -q --gpu --tb=line -n auto tests/cuda --ignore tests/cuda/test_plans.py",
    170: "benchmarks/models/run.py --device cuda --toolkits torch graphkit --together 7",
}


def succeeds(arguments: str, seconds: int) -> bool:
    """Run Python, and end all of its processes at the limit."""
    settings = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path[1:]])}
    command = [sys.executable, *arguments.split()]
    with subprocess.Popen(command, cwd=ROOT, env=settings, start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"stopped after {seconds} s: {arguments}", flush=True)
            return False
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.path.append(str(ROOT))
    import graphkit as C

    print(C.get_gpu_properties(C.gpu(0)), flush=True)
    outcomes = [succeeds(arguments, seconds) for seconds, arguments in PARTS.items()]
    sys.exit(not all(outcomes))
