"""The values that a version 1 file is made of. Each length is checked before it is used."""

import struct
from typing import Any

import numpy as np

from graphkit.cntk_files.decoding import Refused

#: For the length of a shape, and of any list with an entry for each axis.
MAX_RANK = 32
_MAX_TEXT_BYTES = 2**17


def encoded(*words: str) -> bytes:
    """The words as a file has them."""
    return "".join(f"{word}\0" for word in words).encode("utf-16-le", "surrogatepass")


class Stream:
    """A file's bytes, and a position in them."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position

    def _advance(self, size: int) -> int:
        """Returns the position before."""
        start, self.position = self.position, self.position + size
        if self.position > len(self.data):
            raise ValueError(f"it ends {self.position - len(self.data):,} or more bytes too early")
        return start

    def numbers(self, codes: str) -> tuple[Any, ...]:
        """The numbers with these codes of the `struct` module."""
        layout = f"<{codes}"
        return struct.unpack_from(layout, self.data, self._advance(struct.calcsize(layout)))

    def number(self, code: str) -> Any:
        """One number."""
        return self.numbers(code)[0]

    def count(self, code: str, limit: int) -> int:
        """The length of a list."""
        if not 0 <= (count := self.number(code)) <= limit:
            raise ValueError(f"a list before byte {self.position} claims {count:,} entries")
        return count

    def list_of(self, code: str, limit: int = MAX_RANK, count_code: str = "Q") -> tuple[Any, ...]:
        """A count, and that many numbers."""
        return self.numbers(f"{self.count(count_code, limit)}{code}")

    def shape(self) -> tuple[int, ...]:
        """A shape in the file's order, which is the reverse of Python's."""
        return self.list_of("I", count_code="I")

    def old_shape(self) -> tuple[int, ...]:
        """A shape, or the width, height and channels that the first releases wrote for one."""
        start = self.position
        if self.data[start : start + 4] != bytes(4) == self.data[start + 4 : start + 8]:
            width, height, channels = self.numbers("QQQ")
            return channels, width, height
        return self.shape()

    def text(self) -> str:
        """A string, which ends with a zero of two bytes."""
        start, end = self.position, self.position - 1
        while (end := self.data.find(b"\0\0", end + 1, start + _MAX_TEXT_BYTES)) >= 0:
            if (end - start) % 2 == 0:
                self.position = end + 2
                return self.data[start:end].decode("utf-16-le")
        raise ValueError(f"the text at byte {start} has no end")

    def texts(self) -> list[str]:
        """A count, and that many strings."""
        return [self.text() for _ in range(self.count("Q", (len(self.data) - self.position) // 2))]

    def is_at(self, *words: str) -> bool:
        """Whether one of these words comes next."""
        return self.data.startswith(tuple(map(encoded, words)), self.position)

    def skips(self, marker: str) -> bool:
        """Pass the marker if it comes next."""
        if is_next := self.is_at(marker):
            self._advance(len(encoded(marker)))
        return is_next

    def expect(self, *markers: str) -> None:
        """Pass these markers."""
        for marker in markers:
            if not self.skips(marker):
                raise ValueError(f"the marker {marker} is not at byte {self.position}")

    def matrix(self) -> np.ndarray:
        """The elements of a matrix, as a flat view of the file."""
        kind = self.number("c")
        if kind == b"s":
            raise Refused("uses what graphkit does not have: a parameter with sparse values")
        self.expect("BMAT")
        width, _ = self.number("Q"), self.text()
        _, rows, columns = self.numbers("iQQ")
        if kind != b"d" or width not in (2, 4, 8):
            raise ValueError(f"the matrix before byte {self.position} is of no known kind")
        start = self._advance(rows * columns * width)
        self.expect("EMAT")
        return np.frombuffer(self.data, f"<f{width}", rows * columns, start)
