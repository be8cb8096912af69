"""MXFP8: e4m3 codes, and a power of two for each 32 columns."""

from dataclasses import dataclass

import torch

from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.serialized import SerializedLayer, resized, swizzle, swizzled_shape, unswizzle
from qinductor.ops.packing import round_up


@dataclass(frozen=True)
class Mxfp8(Layout):
    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape()
        groups = -(-k // 32)
        codes = saved.take("weight", [torch.float8_e4m3fn], [round_up(n, 32), round_up(k, 32)])
        scales = saved.take("weight_scale", [torch.uint8, torch.float8_e8m0fnu], swizzled_shape(n, groups))
        saved.take_input_scale()  # ComfyUI accepts one, and the format has no place for it
        parts = {
            "codes": resized(codes, n, k),
            "scales": torch.ones(n, dtype=torch.float32, device=codes.device),
            "group_scales": unswizzle(scales.view(torch.uint8), n, groups),
        }
        return self, (n, k), parts

    def write(self, parts: Parts, n: int, k: int) -> Written:
        codes = resized(parts["codes"], round_up(n, 32), round_up(k, 32))
        return {"format": self.name}, {"weight": codes, "weight_scale": swizzle(parts["group_scales"])}


MXFP8 = Mxfp8("mxfp8", "e4m3", group=32, group_scale="e8m0")
