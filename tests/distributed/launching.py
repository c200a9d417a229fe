"""Starting real ranks on loopback."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = {
    "HYDRA_IFACE": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
    "UCX_TLS": "self,sm",
}


def launch(ranks, module, *arguments, seconds=240):
    """Run a module of this folder. The launcher is the mpich wheel's, whatever is on the path."""
    mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
    command = [mpiexec, "-n", ranks, sys.executable, "-W", "error", "-m", f"{__package__}.{module}"]
    environment = os.environ | LOOPBACK | {"GRAPHKIT_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    environment["MPIEXEC_TIMEOUT"] = str(seconds)  # so that no rank outlives a test that hangs
    return subprocess.run(
        list(map(str, [*command, *arguments])),
        cwd=ROOT,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
