"""A job whose rank 1 does not start MPI: starting HOW."""

import os
import sys
import time

if __name__ == "__main__":
    how = sys.argv[1]
    if os.environ.get("PMI_RANK", os.environ.get("OMPI_COMM_WORLD_RANK")) == "1":
        time.sleep({"exits": 0, "is late": 5, "hangs": 50}[how])
        if how != "is late":
            sys.exit()

    import graphkit as C

    C.Communicator().barrier()
