"""The layouts that SDNQ's files bring. They are not registered, and so are no schemes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from qinductor.layouts.base import Layout, Parts
from qinductor.ops import prims

PREFIX = "sdnq_"


@dataclass(frozen=True)
class Sdnq(Layout):
    def decode_as_its_tools(self, parts: Parts, width: int, dtype: torch.dtype) -> Tensor:
        return prims.rotate(self.decode_rotated(parts, width, dtype), group=self.rotation)
