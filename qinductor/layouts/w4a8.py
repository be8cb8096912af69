"""ComfyUI's ``asym_w4a8_int8`` and ``w6a8_int8``: rotated INT8, of which a group can take 16 or 64 values."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qinductor.hardware import Target
from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.rounding import Rounding
from qinductor.layouts.serialized import FLOATS, SerializedLayer, UnsupportedLayout, resized
from qinductor.ops import packing, prims
from qinductor.ops.codes import SMALLEST_SCALE

# The format's default levels. A file may bring its own.
_CODEBOOK = (
    *(-0.980602, -0.794529, -0.638165, -0.500986, -0.377321, -0.263187, -0.155210, -0.050720),
    *(0.052541, 0.156985, 0.265284, 0.379533, 0.502636, 0.638953, 0.794876, 0.980671),
)
_REFITS = 2
_SIX_BIT_STEP = 32  # of a row's length


@dataclass(frozen=True)
class W4A8(Layout):
    """comfy-kitchen also writes a correction for each group, which ComfyUI does not load."""

    rounds = True

    def fitted(self, in_features: int, target: Target, *, rotate: bool) -> Layout:
        if in_features % (step := max(self.group, _SIX_BIT_STEP * (self.codes.bits == 6))):
            raise UnsupportedLayout(f"{self.name} needs a multiple of {step} inputs")
        return super().fitted(in_features, target, rotate=True)

    def encode(self, rows: Tensor, amax: Tensor | None, rounding: Rounding) -> dict[str, Tensor]:
        levels = rows.new_tensor(self.levels or range(-self.codes.bias, self.codes.bias))
        groups, reach = rows.unflatten(1, (-1, self.group)), torch.minimum(-levels[0], levels[-1])
        sizes = groups.abs().amax(2, keepdim=True)
        if rounding.is_stochastic:
            scales = (sizes.amax(1, keepdim=True) / 127).clamp(min=SMALLEST_SCALE)
            relative = (sizes / scales).ceil() / reach  # the outer levels enclose every value
        else:
            scales, relative = _fit(groups, sizes / reach, levels)
        stored = self.store_scales(relative[..., 0], up=rounding.is_stochastic)
        grid = (levels * self.packing(0).scales(stored)[..., None]).round().clamp(-127, 127)
        codes = packing.pack(rounding.to_indices(groups / scales, grid).flatten(1), self.codes.bits)
        parts = {"codes": codes, "scales": scales.flatten(), "group_scales": stored}
        if self.offsets:
            parts["offsets"] = torch.zeros_like(stored)
        return (parts | {"table": levels}) if self.levels else parts

    def decode_as_its_tools(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        return prims.rotate(self.decode_rotated(parts, width, dtype), group=self.rotation)

    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape()
        group = saved.setting("group_size", 16)
        relative = saved.take("weight_s_rel", [torch.float8_e4m3fn, torch.uint8, torch.float32])
        if not saved.shape and relative.dim() == 2:
            k = relative.shape[1] * group
        if group < 1 or k % max(group, 16) or relative.shape != (n, k // group):
            raise UnsupportedLayout(
                f"its weight_s_rel is {list(relative.shape)}, which is not for {n} x {k} in groups of {group}"
            )
        # Before six bits had a name of their own, comfy-kitchen wrote them under the other.
        shapes = ([n, k * bits // 8] for bits in sorted({self.codes.bits, 6}))
        codes = saved.take("weight", [torch.int8], *shapes).view(torch.uint8)
        bits = codes.shape[1] * 8 // k
        if k % packing.ROW_MULTIPLE:
            codes = packing.pack(packing.unpack(codes, bits, k), bits)
        is_float = relative.dtype == torch.float32
        parts = {
            "codes": codes,
            "scales": saved.take_row_scales("weight_s_channel", n)[0],
            "group_scales": relative if is_float else relative.view(torch.uint8),
        }
        if bits == 4 and "weight_codebook" in saved.tensors:
            parts["table"] = saved.take("weight_codebook", FLOATS, [16]).float()
        if "weight_correction" in saved.tensors:
            correction = saved.take("weight_correction", FLOATS, [k // group, n]).t().float()
            parts["offsets"] = (correction / parts["scales"][:, None].clamp(min=SMALLEST_SCALE)).contiguous()
        layout = replace(
            self,
            element="uint4" if "table" in parts else f"int{bits}",
            levels=self.levels if "table" in parts else (),
            group=group,
            group_scale="float32" if is_float else "e4m3",
            offsets="offsets" in parts,
            rotation=saved.rotation(k),
        )
        return layout, (n, k), parts

    def write(self, parts: Parts, n: int, k: int) -> Written | None:
        if self.offsets or (self.codes.bits == 6 and k % _SIX_BIT_STEP):
            return None
        relative = parts["group_scales"]
        tensors = {
            "weight": resized(parts["codes"], n, k * self.codes.bits // 8).view(torch.int8),
            "weight_s_rel": relative.view(torch.float8_e4m3fn) if self.group_scale == "e4m3" else relative,
            "weight_s_channel": parts["scales"],
        }
        if self.levels:
            tensors["weight_codebook"] = parts["table"]
        name = (ASYM_W4A8 if self.codes.bits == 4 else W6A8).name
        return {"format": name, "group_size": self.group, "convrot_groupsize": self.rotation}, tensors


def _fit(groups: Tensor, sizes: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Row scales, and the group scales relative to them. Picks levels and fits the groups' sizes in turn."""
    midpoints = (levels[1:] + levels[:-1]) / 2
    for _ in range(_REFITS):
        picked = levels[torch.bucketize(groups / sizes.clamp(min=SMALLEST_SCALE), midpoints, out_int32=True)]
        sizes = (groups * picked).sum(2, keepdim=True) / picked.square().sum(2, keepdim=True).clamp(min=1e-8)
    scales = ((picked * sizes).abs().amax((1, 2), keepdim=True) / 127).clamp(min=SMALLEST_SCALE)
    return scales, sizes / scales


ASYM_W4A8 = W4A8("asym_w4a8_int8", "uint4", group=16, group_scale="e4m3", levels=_CODEBOOK, rotation=256)
W6A8 = W4A8("w6a8_int8", "int6", group=16, group_scale="e4m3", rotation=256)
