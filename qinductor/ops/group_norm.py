"""The statistics of a group norm, after which the norm is a primitive on each pixel alone."""

import torch
from torch import Tensor

from qinductor.ops.fused import composite

# SiLU falls up to here, and rises from here on.
_SILU_DIP = -1.2784645


def _group_statistics(
    image: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """A factor and a shift for each sample's channels, which norm it, and three normed pixels, its *peaks*.

    No normed value is larger in magnitude than the peaks, with SiLU or without. So the one pass over the
    image that the norm needs also gives the scale of its codes. All three are float32.
    """
    pixels = tuple(range(1, image.dim() - 1))
    x = image.float()
    # Sums about a value of the channel's own do not cancel, however large its mean is.
    origin = x[(slice(None), *[slice(1)] * len(pixels))]
    first, second = (x - origin).mean(pixels, keepdim=True), (x - origin).square().mean(pixels, keepdim=True)
    means, variances = (v.unflatten(-1, (groups, -1)) for v in (origin + first, second - first.square()))

    mean = means.mean(-1, keepdim=True)
    variance = (variances + (means - mean).square()).mean(-1, keepdim=True).clamp(min=0)
    factor, mean = (v.expand_as(means).flatten(-2) for v in (torch.rsqrt(variance + eps), mean))
    factor = factor if weight is None else factor * weight
    shift = -mean * factor if bias is None else bias - mean * factor

    ends = [end(pixels, keepdim=True) * factor + shift for end in (x.amin, x.amax)]
    nearest_the_dip = torch.minimum(torch.minimum(*ends).clamp(min=_SILU_DIP), torch.maximum(*ends))
    return factor, shift, torch.cat([*ends, nearest_the_dip], dim=1)


GROUP_STATISTICS = composite(_group_statistics)
