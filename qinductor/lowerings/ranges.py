"""Ranges of a dynamic number of rows, and static operands on which to time a range's kernels."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from qinductor._torch import V
from qinductor.lowerings.buffers import contiguous_layout, hint, scratch


class Range(NamedTuple):
    """None stands for no limit."""

    above: int | None
    up_to: int | None


def reachable(rows: Any, limits: Sequence[int]) -> list[Range]:
    """The ranges between ascending limits that the bounds of ``rows`` allow, highest first. Adds no guard."""
    sizevars = V.graph.sizevars
    return [
        Range(above, up_to)
        for above, up_to in reversed([*pairwise([None, *limits, None])])
        if not (above and sizevars.statically_known_leq(rows, above))
        and not (up_to and sizevars.statically_known_gt(rows, up_to))
    ]


def launches(ranges: Sequence[Range], winners: Sequence[str]) -> dict[int, Range]:
    """What each run of neighbours with one winner serves, by the position of its first.

    The outermost are open, so every number of rows has exactly one.
    """
    starts = [at for at, winner in enumerate(winners) if not at or winner != winners[at - 1]]
    limits = [None, *(ranges[at].up_to for at in starts[1:]), None]
    return {at: Range(above, up_to) for at, (up_to, above) in zip(starts, pairwise(limits), strict=True)}


def proxy(operand: Any, leading: Sequence[Any], rows: int) -> Any:
    """A stand-in for an operand, if its result were ``[rows, N]`` and not ``[*leading, N]``."""
    *own, width = operand.get_size()
    is_whole = math.prod(own) != 1 and hint(math.prod(own)) == hint(math.prod(leading))
    sizes = [rows, width] if is_whole or (1, *own)[-1] != 1 else [width]
    return scratch(contiguous_layout(operand.get_device(), operand.get_dtype(), sizes))
