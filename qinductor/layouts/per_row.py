"""One byte a weight and one scale a row."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qinductor.layouts.slices import row_slices
from qinductor.ops import carriers, steps


def rotation_for(in_features: int) -> int:
    """The largest power of 4, up to 256, that divides a row."""
    return next(group for group in (256, 64, 16, 4, 1) if in_features % group == 0)


@dataclass(frozen=True)
class PerRow:
    """``W = rotate(codes * scales[:, None])``, with codes ``[N, K]`` of ``dtype`` and float32 scales ``[N]``.

    Activations are rotated and quantized by the same rule, so the codes are a GEMM operand as they are.
    """

    dtype: torch.dtype
    rotation: int = 1
    group = 0

    @property
    def max_in_features(self) -> float:
        """The longest row whose sum of products cannot overflow."""
        return float("inf") if self.dtype.is_floating_point else 2**31 // 127**2

    def empty(self, out_features: int, in_features: int, device: torch.device) -> tuple[Tensor, Tensor]:
        codes = torch.empty(out_features, in_features, dtype=self.dtype, device=device)
        return codes, torch.empty(out_features, dtype=torch.float32, device=device)

    def quantize(self, weights: Sequence[Tensor], out: Sequence[Tensor]) -> None:
        """Fill the parts that ``empty`` gave with the ``[N, K]`` weights, one below the other."""
        codes, scales = out
        for start, rows in row_slices(weights):
            rotated = steps.rotate(rows.float(), group=self.rotation)
            new_codes, new_scales = carriers.quantize_rows(rotated, self.dtype)
            codes[start : start + len(rows)] = new_codes
            scales[start : start + len(rows)] = new_scales[:, 0]
