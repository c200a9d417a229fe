"""`Target`: what a backend tells the compiler about its device."""

import dataclasses

from graphkit import ir


@dataclasses.dataclass(frozen=True)
class Target:
    """Costs are counted in vector instructions. The defaults suit a processor with caches."""

    #: The composites and `Native` ops that it has kernels for. Each is a step of its own.
    whole: tuple[type[ir.Op], ...] = ()
    #: Whether its products take operands that are stored as bfloat16.
    multiplies_bfloat16: bool = False
    #: Whether its attention takes a bias for the scores.
    adds_to_scores: bool = False
    #: The columns of a panel of float32, and whether a `PairProduct` takes bfloat16 besides int16.
    panel_width: int = 0
    pairs_bfloat16: bool = False
    #: Whether it can run two loops `Beside` each other.
    pairs_loops: bool = False
    #: The longest row that its kernel for `TopIndices` should get, if there is a limit.
    longest_sorted: int | None = None
    #: What may be spent on an element each time it is read again, rather than store it.
    reread_budget: int = 3
    #: What a later nest may spend to compute a value again instead of loading it. Storing an array
    #: with more than `cached_elements` costs more, because it leaves the cache.
    recompute_budgets: tuple[int, int] = (6, 36)
    cached_elements: int = 2**18
    #: Compile time grows faster than a kernel does, and past this size registers spill anyway.
    max_expression: int = 160
    #: A stack of matrix products with this many terms each is faster as a fused loop.
    tiny_product: int = 512
    #: So is a convolution whose groups have no more channels than this, in or out.
    thin_channels: int = 1
    #: How many terms of a matrix product cost as much as writing an element and reading it back.
    terms_per_element: int = 24
    #: The batch, and the free height or width, for which to choose how a convolution is computed.
    typical_batch: int = 12
    typical_side: int = 128
