"""NVFP4: e2m1 codes, an e4m3 scale for each 16 columns, and one float32 scale for the whole weight."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.serialized import FLOATS, SerializedLayer, resized, swizzle, swizzled_shape, unswizzle
from qinductor.ops.packing import round_up, row_bytes, spread

_SCALE_TYPES = (torch.float8_e4m3fn, torch.uint8)


@dataclass(frozen=True)
class Nvfp4(Layout):
    """ComfyUI pads, swizzles and has the even column in the high nibble. ModelOpt does none of these."""

    def decode_as_its_tools(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        packing = self.packing(width)
        scales = parts["scales"][:, None].to(dtype) * packing.scales(parts["group_scales"]).to(dtype)
        return packing.levels(parts["codes"]).to(dtype) * spread(scales, 16, width)

    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape(per_byte=2)
        groups = -(-k // 16)
        if saved.setting("modelopt", False):
            codes = saved.take("weight", [torch.uint8], [n, groups * 8])
            group_scales = saved.take("weight_scale", _SCALE_TYPES, [n, groups]).view(torch.uint8)
        else:
            codes = _swap_nibbles(saved.take("weight", [torch.uint8], [round_up(n, 16), groups * 8]))
            stored = saved.take("weight_scale", _SCALE_TYPES, swizzled_shape(n, groups))
            group_scales = unswizzle(stored.view(torch.uint8), n, groups)
        parts = {
            "codes": resized(codes, n, row_bytes(k, 4)),
            "scales": saved.take_number("weight_scale_2").expand(n).contiguous(),
            "group_scales": group_scales,
            **saved.take_input_scale(),
        }
        if "pre_quant_scale" in saved.tensors:
            # Without a module, only this tensor tells how much of a row is padding.
            widths = [k] if saved.shape else range(k - 15, k + 1)
            parts["smoothing"] = saved.take("pre_quant_scale", FLOATS, *([width] for width in widths))
            k = len(parts["smoothing"])
        return self, (n, k), parts

    def write(self, parts: Parts, n: int, k: int) -> Written | None:
        if not self.per_tensor:
            return None
        tensors = {
            "weight": _swap_nibbles(resized(parts["codes"], round_up(n, 16), round_up(k, 16) // 2)),
            "weight_scale": swizzle(parts["group_scales"]).view(torch.float8_e4m3fn),
            "weight_scale_2": parts["scales"][0],
        }
        if "input_scale" in parts:
            tensors["input_scale"] = parts["input_scale"][0]
        if "smoothing" in parts:
            tensors["pre_quant_scale"] = parts["smoothing"]
        return {"format": self.name}, tensors


def _swap_nibbles(codes: Tensor) -> Tensor:
    return (codes << 4).bitwise_or_(codes >> 4)


NVFP4 = Nvfp4("nvfp4", "e2m1", group=16, group_scale="e4m3", per_tensor=True)
