"""Weights are quantized a slice at a time, which bounds the float32 temporaries."""

from collections.abc import Iterator, Sequence

from torch import Tensor

_ELEMENTS = 1 << 24


def row_slices(weights: Sequence[Tensor], multiple: int = 1) -> Iterator[tuple[int, Tensor]]:
    """Slices of weights that lie one below the other, each with the number of its first row."""
    start = 0
    for weight in weights:
        for rows in weight.split(max(1, _ELEMENTS // (weight.shape[1] * multiple)) * multiple):
            yield start, rows
            start += len(rows)
