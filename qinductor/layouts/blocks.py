"""FP8 with one scale for each square block of weights."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.layouts.base import Layout, Parts
from qinductor.layouts.float8 import DeviceFloat8
from qinductor.layouts.rounding import Rounding
from qinductor.layouts.serialized import FLOATS, SerializedLayer, UnsupportedLayout
from qinductor.ops.fused import BLOCK

# In the files of DeepSeek, Qwen and transformers. Despite its name, the codes are multiplied by it.
SCALES = "weight_scale_inv"


@dataclass(frozen=True)
class Blocks(DeviceFloat8):
    """``W[n, k] = codes[n, k] * scales[n // 128, k // 128]``. Edge blocks are short."""

    blocks = True

    def part_types(self, n: int, k: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        return super().part_types(n, k) | {"scales": ((-(-n // BLOCK), -(-k // BLOCK)), torch.float32)}

    def rows(self, parts: Parts, rows: slice) -> dict[str, Tensor]:
        if rows.start % BLOCK:
            raise UnsupportedLayout(f"its rows cannot be split at {rows.start}, within a block")
        scales = parts["scales"][rows.start // BLOCK : -(-rows.stop // BLOCK)]
        return {"codes": parts["codes"][rows], "scales": scales}

    def encode(self, rows: Tensor, amax: Tensor | None, rounding: Rounding) -> dict[str, Tensor]:
        n, k = rows.shape
        padded = F.pad(rows, (0, -k % BLOCK, 0, -n % BLOCK))
        blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).transpose(1, 2)
        parts = super().encode(blocks.reshape(-1, BLOCK**2), None, rounding)
        codes = parts["codes"].view(blocks.shape).transpose(1, 2).reshape_as(padded)
        return {"codes": codes[:n, :k], "scales": parts["scales"].view(blocks.shape[:2])}

    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape()
        codes = saved.take("weight", [self.codes.dtype], [n, k])
        scales = saved.take(SCALES, [*FLOATS, torch.float8_e8m0fnu], self.part_types(n, k)["scales"][0])
        return self, (n, k), {"codes": codes, "scales": scales.float()}


FP8_BLOCK = Blocks("fp8_block", "e4m3")
