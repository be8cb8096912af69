"""Where a model's tensor lies in a file whose tensors are fused, split or stacked in another way."""

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.weight import QuantizedWeight, Value, rows_of

Shape = tuple[int, ...]
Converter = Callable[[dict[str, Tensor]], Mapping[str, Tensor]]

# A probe's values lie this far apart, so that any arithmetic on them shows.
_SPACING, _MARK = 1009, 7
_LARGEST_TABLE = 1 << 20


@dataclass(frozen=True)
class Piece:
    """Rows of one of the file's tensors, or elements if it is no matrix. Without a span, all of it."""

    source: str
    span: slice | None = None
    rows: int | None = None  # of the whole source. None if the span counts elements
    dims: int = 0  # of one row

    def source_shape(self, shape: Shape) -> Shape | None:
        """What the source must have, given the shape of the model's tensor."""
        if self.span is None:
            return shape
        return None if self.rows is None else (self.rows, *shape[len(shape) - self.dims :])

    def of(self, source: Value) -> Value:
        if self.span is None:
            return source
        if isinstance(source, Tensor):
            return (source.flatten() if self.rows is None else source)[self.span]
        return rows_of(source, self.span)


def assemble(pieces: Sequence[Piece], values: Sequence[Value], shape: Shape) -> Value:
    """The model's tensor, in memory of its own unless it is all of one of the file's."""
    if pieces[0].span is None:
        return values[0]
    floats = [value for value in values if isinstance(value, Tensor)]
    weights = [value for value in values if isinstance(value, QuantizedWeight)]
    if floats and weights:
        raise UnsupportedLayout("it is quantized, and the model joins it with a matrix in float")
    if (count := sum(math.prod(value.shape) for value in values)) != math.prod(shape):
        raise UnsupportedLayout(f"it gives {count} values for the model's {list(shape)}")
    if floats:
        return torch.cat(floats).view(shape)
    is_one = len({piece.source for piece in pieces}) == 1
    whole = QuantizedWeight.stacked(weights) if is_one else QuantizedWeight.joined(weights)
    return replace(whole, shape=shape, order=(0, 1, 2), bank=True) if len(shape) == 3 else whole


def split(source: str, shapes: Sequence[Shape], *, swapped: bool = False) -> list[list[Piece]]:
    """For tensors that lie one below the other, or for one whose halves are ``swapped``."""
    stops = [*accumulate(shape[0] for shape in shapes)]
    rows, dims = stops[-1], len(shapes[0]) - 1
    if swapped:
        return [[Piece(source, span, rows, dims) for span in (slice(rows // 2, rows), slice(0, rows // 2))]]
    if len(shapes) == 1:
        return [[Piece(source)]]
    return [[Piece(source, slice(*span), rows, dims)] for span in pairwise([0, *stops])]


def trace(convert: Converter, shapes: Mapping[str, Shape]) -> dict[str, list[Piece]]:
    """What a library's converter makes of a file, found by running it on tensors that number their rows.

    A row has two places along each dimension, which must come out as they went in. A result that is more
    than a choice of rows or elements gets no pieces.
    """
    names, forms = [*shapes], [_probe_shape(name, shape) for name, shape in shapes.items()]
    starts = [0, *accumulate(2 * math.prod(shape) + 1 for shape, _ in forms)]
    probes = {
        name: torch.arange(start, start + math.prod(shape), device="cpu").view(shape) * _SPACING + _MARK
        for name, (shape, _), start in zip(names, forms, starts, strict=False)
    }

    def pieces_in(result: Tensor) -> list[Piece]:
        if result.dtype != torch.int64 or not result.numel() or (result % _SPACING != _MARK).any():
            return []
        numbers, pieces = result.flatten() // _SPACING, []
        breaks = ((numbers.diff() != 1).nonzero().flatten() + 1).tolist()
        for first, end in pairwise([0, *breaks, len(numbers)]):
            at = bisect.bisect(starts, int(numbers[first])) - 1
            (shape, dims), start = forms[at], int(numbers[first]) - starts[at]
            if not breaks and not start and result.shape == shape:
                return [Piece(names[at])]
            row = 2**dims
            if start % row or (end - first) % row or result.shape[result.dim() - dims :] != (2,) * dims:
                return []
            span = slice(start // row, (start + end - first) // row)
            pieces.append(Piece(names[at], span, shape[0] if dims else None, dims))
        return pieces

    return {name: pieces_in(result) for name, result in convert(probes).items()}


def _probe_shape(name: str, shape: Shape) -> tuple[Shape, int]:
    """And how many of its dimensions make up a row."""
    by_rows = len(shape) > 1 and (name.endswith("weight") or math.prod(shape) > _LARGEST_TABLE)
    dims = (len(shape) - 1) * by_rows
    return (shape[0], *[2] * dims) if by_rows else shape, dims
