"""The values that the kernels would see in place of a layer's or an attention call's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import hardware
from qinductor.layouts import Layout
from qinductor.ops import attention as ops
from qinductor.ops import fused
from qinductor.ops.packing import ELEMENTS
from qinductor.options import Options
from qinductor.passes.quantize import plans


def rounded(matrix: Tensor, layout: Layout) -> Tensor:
    """In float32."""
    parts = layout.empty(*matrix.shape, matrix.device)  # type: ignore[call-arg]
    layout.quantize([matrix], parts)
    return layout.decode(parts, matrix.shape[1], torch.float32)


def layouts_for(layout: Layout, x: Tensor, options: Options) -> tuple[Layout | None, Layout | None]:
    """What a layer's input is rounded to, and what its weight is rounded to once more for the GEMM."""
    plan = plans.with_codes(
        layout, hardware.target_of(x.device), x.shape[-1], static=False, rotate=options.rotate
    )
    if plan is None or options.activations == "float":
        return None, None
    if plan.weights is plans.Weights.PACKED:
        return layout, None
    element = next(name for name, kind in ELEMENTS.items() if kind.dtype == plan.input.dtype)
    by_rows = Layout("input", element, group=fused.BLOCK * layout.blocks, rotation=plan.input.rotation)
    # To FP8, weights go by a power of two, which loses next to nothing.
    return by_rows, by_rows if plan.weights is plans.Weights.REQUANTIZED and element == "int8" else None


def attention(
    kind: str, options: Options, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    """None for a call that stays exact. The softmax's weights are not rounded."""
    target, width = hardware.target_of(query.device), query.shape[-1]
    codes = torch.int8 if kind == "int8" else target.fp8
    is_short = min(query.shape[-2], key.shape[-2]) < min(ops.TOKENS, options.min_features)
    if codes is None or query.dim() != 4 or is_short or width % ops.WIDTH_STEP or width > ops.WIDEST:
        return None

    def as_codes(x: Tensor, role: str, dtype: torch.dtype) -> Tensor:
        values, scales = ops.quantize_blocks([x], "t0", dtype, role, 0)
        return ops.decode(values, scales, role, x.shape[2])

    heads = (
        as_codes(query, "queries", codes),
        as_codes(key - key.float().mean(2, keepdim=True), "keys", codes),
        as_codes(value, "values", target.fp8 or torch.float16),
    )
    scale = kwargs.pop("scale", None) or width**-0.5
    q, k, v = (x.to(value.dtype) for x in heads)
    return F.scaled_dot_product_attention(q, k, v, *args, **kwargs, scale=scale)  # type: ignore[misc]
