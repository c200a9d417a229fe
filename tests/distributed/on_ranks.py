"""Runs every check in one job, as starting one takes seconds: on_ranks FOLDER [NAME ...]

Each rank writes what went wrong, or null, for each check. Checks run on the reference backend,
which compiles nothing, unless they choose another.
"""

import json
import sys
import traceback
from pathlib import Path

import graphkit as C
from tests.distributed import collectives, layouts, sessions, training

CHECKS = {
    name.removeprefix("check_"): check
    for module in (collectives, layouts, training, sessions)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


def main(folder, *names):
    rank, outcomes = C.Communicator.rank(), {}
    for name in names or CHECKS:
        place = Path(folder, name)
        place.mkdir(exist_ok=True)
        try:
            with C.debugging.use_backend("reference"):
                CHECKS[name](rank, C.Communicator.num_workers(), place)
            outcomes[name] = None
        except BaseException:  # pytest's failures are no Exceptions
            outcomes[name] = traceback.format_exc()
        Path(folder, f"rank{rank}.json").write_text(json.dumps(outcomes))
        realign()


def realign():
    """After a failure on one rank, the others fail at their next meeting, and then come here."""
    while True:
        try:
            return C.Communicator().barrier()
        except RuntimeError:
            continue


if __name__ == "__main__":
    main(*sys.argv[1:])
