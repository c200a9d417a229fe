"""The base of all minibatch sources."""

from typing import Any

from graphkit.io.minibatch import MinibatchData
from graphkit.io.streams import StreamInformation
from graphkit.variables import Record


class UserMinibatchSource:
    """A source written in Python. Override `stream_infos` and `next_minibatch`."""

    def __init__(self) -> None:
        #: The streams by name. A subclass calls this once its `stream_infos` works.
        self.streams = Record(**{stream.name: stream for stream in self.stream_infos()})

    def __getitem__(self, name: str) -> StreamInformation:
        return self.stream_info(name)

    def stream_infos(self) -> list[StreamInformation]:
        """The streams."""
        raise NotImplementedError(f"{type(self).__name__} must define stream_infos.")

    def stream_info(self, name: str) -> StreamInformation:
        """The stream of this name."""
        streams = {stream.name: stream for stream in self.stream_infos()}
        if name not in streams:
            raise ValueError(f"no stream is named {name!r}; the streams are {list(streams)}.")
        return streams[name]

    def next_minibatch(
        self, num_samples: int, number_of_workers: int, worker_rank: int, device: Any = None
    ) -> dict[StreamInformation, MinibatchData]:
        """One worker's share of the next `num_samples` samples, or `{}` when none are left."""
        raise NotImplementedError(f"{type(self).__name__} must define next_minibatch.")

    def is_infinite(self) -> bool:
        """Whether a reader must bring its own limit. False unless overridden."""
        return False

    def get_checkpoint_state(self) -> dict[str, Any]:
        """What `restore_from_checkpoint` needs to return to this point."""
        return {}

    def restore_from_checkpoint(self, state: dict[str, Any]) -> None:
        """Return to the point of a `get_checkpoint_state`."""
        if state:
            raise NotImplementedError(f"{type(self).__name__} must define restore_from_checkpoint.")
