"""GGUF, in which a weight is one tensor of blocks."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from qinductor.checkpoints.formats.base import Format, Tensors, register
from qinductor.checkpoints.gguf import Blocks
from qinductor.layouts.gguf import TYPES
from qinductor.layouts.serialized import SerializedLayer
from qinductor.layouts.weight import QuantizedWeight


@register
class Gguf(Format):
    def listed_parts(self, stem: str, tensors: Tensors, own: Mapping[str, torch.dtype]) -> Tensors | None:
        return {"weight": tensors["weight"]} if isinstance(tensors.get("weight"), Blocks) else None

    def describe(self, name: str, parts: Tensors) -> tuple[dict[str, Any], Tensors]:
        return {"type": cast(Blocks, parts["weight"]).kind}, parts

    def read(self, saved: SerializedLayer) -> QuantizedWeight:
        layout, rows = TYPES[saved.description["type"]], saved.take("weight", [torch.uint8])
        shape = len(rows), rows.shape[1] // layout.block.size * layout.block.columns
        saved.check_shape(shape)
        return QuantizedWeight(layout, shape, layout.parts_of(rows))
