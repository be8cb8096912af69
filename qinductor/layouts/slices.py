"""Weights are quantized and decoded a slice at a time, which bounds the float32 temporaries."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

_FEWEST = 1 << 16
# A GPU needs large slices to hide its launches, and a CPU small ones to stay in its caches.
_MOST_ON_GPU, _MOST_ON_CPU = 1 << 24, 1 << 20


class Matrix(Protocol):
    """Anything that gives slices of its rows: a tensor, or one that is still in its file."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


def row_slices(n: int, k: int, device: torch.device, multiple: int, *, at_least: int = 1) -> Iterator[slice]:
    """Each slice starts at a ``multiple``."""
    elements = min(max(n * k // at_least, _FEWEST), _MOST_ON_CPU if device.type == "cpu" else _MOST_ON_GPU)
    rows = max(1, elements // (k * multiple)) * multiple
    return (slice(start, min(start + rows, n)) for start in range(0, n, rows))
