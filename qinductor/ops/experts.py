"""The product of a mixture of experts, in which each row meets the matrix of its own expert."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from qinductor.ops import fused, prims
from qinductor.ops.packing import Packing


def _grouped_mm_fake(x: Tensor, w: Tensor, count: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    _, _, _, rows, *_ = rest
    return x.new_empty([(x if rows is None else rows).shape[0], w.shape[0] // count], dtype=dtype)


@fused.define(_grouped_mm_fake)
def grouped_mm(
    x: Tensor,
    w: Tensor,
    count: int,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
    packing: str,
    rows: Tensor | None,
    ends: Tensor | None,
    experts: Tensor | None,
    x_scales: Tensor | None,
    w_scales: Tensor | None,
    w_blocks: Tensor | None,
    w_offsets: Tensor | None,
    w_table: Tensor | None,
) -> Tensor:
    """``scaled_mm`` for ``count`` matrices ``[N, K]``, which ``w`` holds one below the other: ``[M, N]``.

    The M rows are those of ``x``, or the ones that ``rows`` numbers. Either they are sorted by expert, and
    each expert's reach to its entry of ``ends``, or ``experts`` names one for each row. Rows beyond the last
    end are left unset. ``x_scales`` has a scale for each row of ``x``, even under ``w_blocks``.
    """
    numbers = torch.arange(len(x), device=x.device) if rows is None else rows
    result = x.new_zeros([len(numbers), w.shape[0] // count], dtype=dtype)
    if ends is not None:
        groups = [*enumerate(slice(*span) for span in pairwise([0, *ends.tolist()]))]
    elif experts is not None:
        groups = [(expert, slice(at, at + 1)) for at, expert in enumerate(experts.tolist())]
    for expert, span in groups:
        if span.start == span.stop:
            continue
        own = w.chunk(count)[expert]
        scales, blocks, offsets = (
            None if part is None else part.chunk(count)[expert] for part in (w_scales, w_blocks, w_offsets)
        )
        if packing:
            matrix = Packing.parse(packing).values(own, blocks, offsets, w_table)
        else:
            matrix = fused.decode(own, blocks, torch.float32)
        product = x[numbers[span]].float() @ matrix.t()
        result[span] = prims.rescale(
            product, None if x_scales is None else x_scales[numbers[span]], scales, None
        )
    return result
