"""Internal: decoding the next minibatch while a GPU trains on the last."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from graphkit.io.chunks import Chunk


class Ahead:
    """One guess at what is asked for next. One that is wrong or fails is dropped, at no harm."""

    def __init__(self) -> None:
        self._guess: tuple[Any, threading.Thread, list[Chunk]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Ahead, ()

    def start(self, key: Any, decode: Callable[[], Chunk]) -> None:
        """Decode on another thread."""
        found: list[Chunk] = []

        def work() -> None:
            with suppress(Exception):  # whoever asks for it meets the error again
                found.append(decode())

        (thread := threading.Thread(target=work, name="graphkit-reader")).start()
        self._guess = (key, os.getpid()), thread, found

    def take(self, key: Any) -> Chunk | None:
        """What was started with this key, if it succeeded. A forked child has no such thread."""
        guess, self._guess = self._guess, None
        if guess is None or guess[0][1] != os.getpid():
            return None
        (guessed, _), thread, found = guess
        thread.join()
        return found[0] if found and guessed == key else None
