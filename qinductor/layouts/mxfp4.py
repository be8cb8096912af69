"""MXFP4: e2m1 codes, and a power of two for each 32 columns. ComfyUI has no such format."""

from dataclasses import dataclass

from torch import Tensor

from qinductor.layouts.base import Layout


@dataclass(frozen=True)
class Mxfp4(Layout):
    def store_scales(self, scales: Tensor, *, up: bool) -> Tensor:
        """The "even" rule lets values up to 7 saturate at 6, which errs less than doubling the step."""
        return super().store_scales(scales if up else scales * (6 / 7), up=up)


MXFP4 = Mxfp4("mxfp4", "e2m1", group=32, group_scale="e8m0")
