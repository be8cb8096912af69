"""INT8 with a scale for each row, rotated or not, or with one for the whole weight."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.serialized import SerializedLayer


@dataclass(frozen=True)
class Int8(Layout):
    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape()
        codes = saved.take("weight", [torch.int8], [n, k])
        scales, per_tensor = saved.take_row_scales("weight_scale", n)
        rotation = saved.rotation(k) if saved.setting("convrot", False) else 1
        layout = replace(self, per_tensor=per_tensor and rotation == 1, rotation=rotation)
        return layout, (n, k), {"codes": codes, "scales": scales}

    def write(self, parts: Parts, n: int, k: int) -> Written:
        description: dict[str, Any] = {"format": TENSORWISE.name}
        if self.rotation > 1:
            description |= {"convrot": True, "convrot_groupsize": self.rotation}
        scales = parts["scales"][0] if self.per_tensor else parts["scales"][:, None]
        return description, {"weight": parts["codes"], "weight_scale": scales}


INT8 = Int8("int8", "int8", rotation=256)
TENSORWISE = replace(INT8, name="int8_tensorwise")
PER_TENSOR = Int8("int8_per_tensor", "int8", per_tensor=True)
