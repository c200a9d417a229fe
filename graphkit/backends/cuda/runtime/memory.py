"""The memory of one GPU, and the other things of the driver that must be given back."""

import weakref
from collections import defaultdict
from typing import Any

from graphkit.backends.cuda.libraries import driver

#: The memory of dropped results is kept up to this much, since freeing it waits for the GPU.
_MAX_SPARE_BYTES = 2**28


class Owned:
    """Memory, an event or a graph, which is released when this object goes."""

    #: Whether another library has the address, and may use it on a stream of its own.
    is_shared = False

    def __init__(self, handle: int) -> None:
        self.handle = handle


class Memory:
    """Its methods need the GPU to be current, and no capture to be under way."""

    def __init__(self, number: int) -> None:
        self._number = number
        # The garbage collector may run at any time, even during a capture. It only adds to these.
        self._to_release: list[tuple[str, int]] = []
        self._returned: list[tuple[Owned, int]] = []
        self._spare: dict[int, list[Owned]] = defaultdict(list)

    def owned(self, handle: Any, release: str) -> Owned:
        """`release` names the driver's function for it."""
        owned = Owned(int(handle))
        weakref.finalize(owned, self._to_release.append, (release, owned.handle))
        return owned

    def event(self, flags: int) -> Owned:
        """A new event."""
        return self.owned(driver.call("cuEventCreate", flags), "cuEventDestroy")

    def allocate(self, size: int) -> Owned:
        """Uninitialised memory on the GPU."""
        while True:
            self._release()
            try:
                return self.owned(driver.call("cuMemAlloc", max(size, 1)), "cuMemFree")
            except MemoryError:
                if not (self._spare or self._returned):
                    raise MemoryError(
                        f"GPU {self._number} has no room for another {size / 2**20:,.0f} MB. The "
                        "model is as it was; try a smaller minibatch."
                    ) from None
                self._spare.clear()
                self._returned.clear()

    def pinned(self, size: int) -> Owned:
        """Memory of the host that the GPU can copy to and from by itself."""
        try:
            return self.owned(driver.call("cuMemHostAlloc", size, 0), "cuMemFreeHost")
        except MemoryError:
            raise MemoryError(
                f"the host cannot pin {size / 2**20:,.0f} MB for copies to GPU {self._number}. The "
                "model is as it was; try a smaller minibatch."
            ) from None

    def borrow(self, size: int) -> tuple[Owned, object]:
        """Memory for the main stream, and a token. Once the token goes, the memory is lent again.

        Work that still uses it then is earlier on that stream than any for its next borrower.
        """
        self._take_back()
        size += -size % max(512, 1 << size.bit_length() >> 4)  # so that similar sizes share
        block = self._spare[size].pop() if self._spare.get(size) else self.allocate(size)
        weakref.finalize(token := _Token(), self._returned.append, (block, size))
        return block, token

    def _take_back(self) -> None:
        while self._returned:
            block, size = self._returned.pop()
            if block.is_shared:
                driver.call("cuCtxSynchronize")
                block.is_shared = False
            if sum(n * len(blocks) for n, blocks in self._spare.items()) > _MAX_SPARE_BYTES:
                self._spare.clear()
            self._spare[size].append(block)

    def _release(self) -> None:
        # What is dropped from here on may be in use after the wait, so it stays for the next time.
        if count := len(self._to_release):
            driver.call("cuCtxSynchronize")
            for _ in range(count):
                driver.call(*self._to_release.pop(0))


class _Token:
    pass
