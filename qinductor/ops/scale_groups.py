"""FP8 codes that a GEMM can write before it has seen a whole row.

Each 1 × 128 group is quantized by a power of two, and then requantized to the largest in its row. That is
exact, but for values that it takes below FP8's normal range. So that it is seldom needed, a group takes a
*usual* scale whenever that suits it. This costs FP8 no precision, only less than ``SLACK`` of its 15 binades.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

SCALE_GROUP = 128
# The usual scale serves a largest magnitude from 0.11 to 28. GELU's negative lobe alone reaches 0.17.
USUAL_EXPONENT, SLACK = -4, 8
EXPONENT_LIMIT = 120
CODES = torch.float8_e4m3fn


def quantize(values: Tensor, before: Tensor | None) -> tuple[Tensor, Tensor]:
    """The codes of ``cat([before, values], -1)``, and a scale for each row."""
    width = values.shape[-1]
    groups, own = split(values)
    common = own.amax(-2)
    if before is not None:
        common = common.maximum(_needed_exponent(before.float()))
    shifted = (_codes(groups, own).float() * own.exp2()).flatten(-2)[..., :width]
    row = shifted if before is None else torch.cat([before.float(), shifted], -1)
    return _codes(row, common), common.exp2()


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The groups ``[..., count, SCALE_GROUP]``, and the exponent that each takes by itself."""
    groups = F.pad(values, (0, -values.shape[-1] % SCALE_GROUP)).unflatten(-1, (-1, SCALE_GROUP))
    own = _needed_exponent(groups)
    return groups, torch.where((own > USUAL_EXPONENT - SLACK) & (own < USUAL_EXPONENT), USUAL_EXPONENT, own)


def _needed_exponent(x: Tensor) -> Tensor:
    """The least one that keeps each row within 448, which is 0.875 × 2**9. A NaN has a code of its own."""
    magnitude = x.abs().nan_to_num(0).amax(-1, keepdim=True).clamp(min=2.0**-EXPONENT_LIMIT)
    fraction, exponent = torch.frexp(magnitude)
    return (exponent - 9 + (fraction > 0.875)).clamp(-EXPONENT_LIMIT, EXPONENT_LIMIT).float()


def _codes(x: Tensor, exponent: Tensor) -> Tensor:
    limit = torch.finfo(CODES).max
    return (x * (-exponent).exp2()).clamp(-limit, limit).to(CODES)
