"""ComfyUI's ``convrot_w4a4``: rotated INT4 with a scale for each row."""

from dataclasses import dataclass, replace

import torch

from qinductor.hardware import Target
from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.serialized import SerializedLayer, UnsupportedLayout, resized
from qinductor.ops.packing import row_bytes

# The file's nibbles are in two's complement, and ours have a bias of 8.
_SIGNS = 0x88


@dataclass(frozen=True)
class W4A4(Layout):
    linear_dtype: str = "int4"  # the activations that ComfyUI would choose. Ours are INT8 either way.

    def fitted(self, in_features: int, target: Target, *, rotate: bool) -> Layout:
        if in_features % 64:
            raise UnsupportedLayout(f"{self.name} needs a multiple of 64 inputs")
        return super().fitted(in_features, target, rotate=True)

    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape(per_byte=2)
        codes = saved.take("weight", [torch.int8], [n, k // 2]).view(torch.uint8) ^ _SIGNS
        scales, _ = saved.take_row_scales("weight_scale", n)
        layout = replace(self, rotation=saved.rotation(k), linear_dtype=saved.setting("linear_dtype", "int4"))
        return layout, (n, k), {"codes": resized(codes, n, row_bytes(k, 4)), "scales": scales}

    def write(self, parts: Parts, n: int, k: int) -> Written:
        description = {
            "format": self.name,
            "convrot_groupsize": self.rotation,
            "linear_dtype": self.linear_dtype,
        }
        codes = (parts["codes"][:, : k // 2] ^ _SIGNS).view(torch.int8)
        return description, {"weight": codes, "weight_scale": parts["scales"]}


CONVROT_W4A4 = W4A4("convrot_w4a4", "int4", rotation=256)
