"""One byte a weight and one scale for each square block of weights."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.layouts.slices import row_slices
from qinductor.ops import carriers
from qinductor.ops.carriers import BLOCK


@dataclass(frozen=True)
class Blocks:
    """``W[n, k] = codes[n, k] * scales[n // 128, k // 128]``, with float32 scales. Edge blocks are short.

    Activations get a scale for each 128 columns of a row.
    """

    dtype: torch.dtype
    rotation = 1
    group = BLOCK
    max_in_features = float("inf")

    def empty(self, out_features: int, in_features: int, device: torch.device) -> tuple[Tensor, Tensor]:
        codes = torch.empty(out_features, in_features, dtype=self.dtype, device=device)
        blocks = (-(-out_features // BLOCK), -(-in_features // BLOCK))
        return codes, torch.empty(blocks, dtype=torch.float32, device=device)

    def quantize(self, weights: Sequence[Tensor], out: Sequence[Tensor]) -> None:
        """Fill the parts that ``empty`` gave. All weights but the last must end where a block ends."""
        codes, scales = out
        for start, rows in row_slices(weights, BLOCK):
            n, k = rows.shape
            padded = F.pad(rows.float(), (0, -k % BLOCK, 0, -n % BLOCK))
            blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).transpose(1, 2)
            new_codes, new_scales = carriers.quantize_rows(blocks.flatten(2), self.dtype)
            codes[start : start + n] = new_codes.view(blocks.shape).transpose(1, 2).reshape_as(padded)[:n, :k]
            scales[start // BLOCK :][: len(blocks)] = new_scales[..., 0]
