"""The processes of a job, as CNTK's API shows them."""

from typing import NamedTuple

from graphkit.distributed import job


class WorkerDescriptor(NamedTuple):
    """One process: its rank, and the name of its machine."""

    global_rank: int
    host_id: str

    def is_main(self) -> bool:
        """Whether it is rank 0."""
        return self.global_rank == 0


class Communicator:
    """All processes of the job. A script that `mpiexec` did not start is a job of one."""

    @staticmethod
    def rank() -> int:
        """The number of this process, from 0."""
        return job.rank()

    @staticmethod
    def num_workers() -> int:
        """The number of processes."""
        return job.size()

    @staticmethod
    def finalize() -> None:
        """Wait for all ranks, and end MPI. Otherwise that happens when the script ends."""
        job.finalize()

    def workers(self) -> list[WorkerDescriptor]:
        """The processes, in the order of their ranks."""
        return [WorkerDescriptor(rank, host) for rank, host in enumerate(job.hosts())]

    def current_worker(self) -> WorkerDescriptor:
        """This process."""
        return self.workers()[job.rank()]

    def is_main(self) -> bool:
        """Whether this is rank 0."""
        return job.rank() == 0

    def barrier(self) -> None:
        """Wait until all ranks have called this."""
        job.meet("a barrier")


def mpi_communicator() -> Communicator:
    """The communicator of the job."""
    return Communicator()
