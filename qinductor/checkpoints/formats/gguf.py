"""GGUF, in which a weight is one tensor of blocks."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from qinductor.checkpoints.formats.base import Format, Tensors, register
from qinductor.checkpoints.gguf import Blocks
from qinductor.layouts.gguf import TYPES
from qinductor.layouts.serialized import SerializedLayer
from qinductor.layouts.slices import row_slices
from qinductor.layouts.weight import QuantizedWeight


@register
class Gguf(Format):
    def listed_parts(self, stem: str, tensors: Tensors, own: Mapping[str, torch.dtype]) -> Tensors | None:
        return {"weight": tensors["weight"]} if isinstance(tensors.get("weight"), Blocks) else None

    def describe(self, name: str, parts: Tensors) -> tuple[dict[str, Any], Tensors]:
        return {"type": cast(Blocks, parts["weight"]).kind}, parts

    def read(self, saved: SerializedLayer) -> QuantizedWeight:
        kind, rows = TYPES[saved.description["type"]], saved.take("weight", [torch.uint8])
        n, k = len(rows), rows.shape[1] // sum(kind.sizes) * kind.columns
        weight = QuantizedWeight(kind.layout, (n, k), kind.layout.empty(n, k, rows.device))
        saved.check_shape(weight.shape)
        for span in () if rows.is_meta else row_slices(n, k, rows.device, 1):
            views = kind.layout.rows(weight.parts, span)
            for name, part in kind.parts(rows[span]).items():
                views[name].copy_(part)
        return weight
