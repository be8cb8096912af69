"""FP8 with a scale for each row, and ComfyUI's FP8 with one for the whole weight."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qinductor.hardware import Target
from qinductor.layouts.base import Layout, Parts, Written
from qinductor.layouts.serialized import SerializedLayer
from qinductor.ops.packing import ELEMENTS
from qinductor.reporting import QinductorError


@dataclass(frozen=True)
class DeviceFloat8(Layout):
    """Its element is the e4m3 type that the device multiplies."""

    def fitted(self, in_features: int, target: Target, *, rotate: bool) -> Layout:
        if target.fp8 is None:
            raise QinductorError(
                f"qinductor: scheme {self.name!r} needs FP8 matrix instructions, and {target.name} has none. "
                f"Use scheme 'auto', which picks {target.auto_scheme!r} here."
            )
        return replace(self, element=next(name for name, e in ELEMENTS.items() if e.dtype == target.fp8))


@dataclass(frozen=True)
class Float8(Layout):
    """A file may also have a scale for each row, which ComfyUI does not read, or no scale at all."""

    def decode_as_its_tools(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        scales = parts["scales"].to(dtype).float() if self.per_tensor else parts["scales"]
        return self.decode({**parts, "scales": scales}, width, dtype)

    def read(self, saved: SerializedLayer) -> tuple[Layout, tuple[int, int], Parts]:
        n, k = saved.matrix_shape()
        codes = saved.take("weight", [self.codes.dtype], [n, k])
        if saved.setting("unscaled", False):
            saved.tensors["weight_scale"] = torch.ones((), device=codes.device)
        scales, per_tensor = saved.take_row_scales("weight_scale", n)
        parts = {"codes": codes, "scales": scales, **saved.take_input_scale()}
        return replace(self, per_tensor=per_tensor), (n, k), parts

    def write(self, parts: Parts, n: int, k: int) -> Written | None:
        if not self.per_tensor:
            return None
        tensors = {"weight": parts["codes"], "weight_scale": parts["scales"][0]}
        if "input_scale" in parts:
            tensors["input_scale"] = parts["input_scale"][0]
        return {"format": self.name}, tensors


FP8 = DeviceFloat8("fp8", "e4m3")
E4M3 = Float8("float8_e4m3fn", "e4m3", per_tensor=True)
E5M2 = Float8("float8_e5m2", "e5m2", per_tensor=True)
