"""Rounding with error feedback, as in GPTQ (arXiv 2210.17323), for layouts of fewer than eight bits.

Each column's error is passed on to the later columns, in the way that least changes the layer's outputs.
Each group is rounded under several scales, and each row keeps the one that costs it least.
"""

import torch
from torch import Tensor

from qinductor.layouts.base import Layout
from qinductor.layouts.weight import QuantizedWeight
from qinductor.ops import packing, prims

# Of the scale that plain rounding would give a group.
_FACTORS = (1.0, 0.8, 0.86, 0.93, 1.07, 1.15, 1.25)
_ROW_FACTORS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)
# Added to the moments' diagonal, as a share of its mean. Few inputs tell less about others, and need more.
# GPTQ's 0.01 fits the given inputs too closely: DINOv2 then loses 1 dB on other pictures.
_DAMPING, _DAMPING_OF_FEW = 0.3, 0.1
_COLUMNS = 16  # that are rounded together where there are no groups


def takes(layout: Layout, width: int) -> bool:
    return layout.codes.bits < 8 and width % (layout.group or _COLUMNS) == 0


def quantize(matrix: Tensor, layout: Layout, moments: Tensor, count: int) -> QuantizedWeight:
    """``moments`` is ``X.T @ X`` for ``count`` rows of inputs."""
    plain = QuantizedWeight.of(matrix, layout, matrix.device)
    (n, k), parts, size = plain.shape, plain.parts, layout.group or _COLUMNS
    form, rotated = layout.packing(k), prims.rotate(matrix.float(), group=layout.rotation)
    codes = packing.pack(torch.arange(2**form.bits, device=matrix.device).to(torch.uint8)[None], form.bits)
    levels, numbers = layout.packing(2**form.bits).levels(codes, parts.get("table"))[0].sort()
    if not layout.group and not layout.per_tensor:
        parts["scales"].mul_(_best_clipping(rotated / parts["scales"][:, None], levels))
    order, spreading = _spreading(moments, count, layout.rotation, size)
    rest, fields = (
        (rotated / parts["scales"][:, None])[:, order],
        torch.empty(n, k, dtype=torch.uint8, device=matrix.device),
    )
    rows = torch.arange(n, device=matrix.device)
    for start, group in zip(range(0, k, size), (order[::size] // size).tolist(), strict=True):
        own, later = slice(start, start + size), slice(start + size, None)
        offset = parts["offsets"][:, group, None, None].float() if layout.offsets else 0
        grids = levels.expand(n, 1, -1)
        if layout.group:
            stored = _scales_to_try(rest[:, None, own] - offset, levels, layout)
            grids = levels * form.scales(stored)[..., None]
        grids = (grids.round().clamp(-127, 127) if layout.rounds else grids) + offset
        picked, errors = _round_in_turn(rest[:, own], grids, spreading[own, own])
        best = errors.square().sum(2).argmin(1)
        if layout.group:
            parts["group_scales"][:, group] = stored[rows, best]
        fields[:, order[own]] = numbers[picked[rows, best]].to(torch.uint8)
        rest[:, later].addmm_(errors[rows, best], spreading[own, later], alpha=-1)
    parts["codes"].copy_(packing.pack(fields, form.bits))
    return plain


def _spreading(moments: Tensor, count: int, rotation: int, size: int) -> tuple[Tensor, Tensor]:
    """The order of the columns, loudest groups first, and the factor that passes their errors on."""
    moments = prims.rotate(prims.rotate(moments, group=rotation).T, group=rotation)
    loudness = moments.diagonal().view(-1, size)
    starts = loudness.sum(1).argsort(descending=True, stable=True)
    order = (starts[:, None] * size + loudness[starts].argsort(dim=1, descending=True, stable=True)).flatten()
    moments = moments[order][:, order] / loudness.mean().clamp(min=torch.finfo(torch.float32).tiny)
    moments.diagonal().add_(_DAMPING + _DAMPING_OF_FEW * len(order) / count)
    return order, torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(moments)), upper=True)


def _scales_to_try(values: Tensor, levels: Tensor, layout: Layout) -> Tensor:
    """``[rows, candidates]``, as they are stored."""
    reach = (
        levels[-1]
        if layout.offsets
        else torch.minimum(-levels[0], levels[-1]).where(levels[0] < 0, levels[-1])
    )
    return layout.store_scales(values.abs().amax(2) / reach * values.new_tensor(_FACTORS), up=False)


def _best_clipping(rows: Tensor, levels: Tensor) -> Tensor:
    midpoints = (levels[1:] + levels[:-1]) / 2
    errors = [(levels[torch.bucketize(rows / f, midpoints)] * f - rows).square().sum(1) for f in _ROW_FACTORS]
    return rows.new_tensor(_ROW_FACTORS)[torch.stack(errors).argmin(0)]


def _round_in_turn(columns: Tensor, grids: Tensor, spreading: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's level and weighted error, for each of the ``grids[rows, candidates, levels]``."""
    rest = columns.T[:, :, None, None].repeat(1, 1, grids.shape[1], 1)
    midpoints, picked = (grids[..., 1:] + grids[..., :-1]) / 2, []
    for at, column in enumerate(rest):
        picked.append(torch.searchsorted(midpoints, column))
        column.sub_(grids.gather(2, picked[-1])).div_(spreading[at, at])
        rest[at + 1 :].addcmul_(spreading[at, at + 1 :, None, None, None], column, value=-1)
    return torch.cat(picked, 2), rest[..., 0].permute(1, 2, 0)
