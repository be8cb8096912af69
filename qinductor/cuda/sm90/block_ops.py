"""The block ops on the CUDA GEMM, which run whenever they accept a call.

They are composite ops: AOTAutograd traces them into fused ops, with recipes that only this GEMM runs. So
their tiles are tuned, and their results allocated, by Inductor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor import hardware
from qinductor.cuda.sm90 import gemm
from qinductor.ops import block_ops, fused, prims, scale_groups
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.ops.registry import built_in

# Up to this many rows the CUDA GEMM's tiles are half empty, and too few to keep the card reading weights.
_SMALL_M = 64


def _accepts(call: Any, x: Any, w: Tensor, recipe: Call) -> bool | str:
    if gemm.why_unavailable(hardware.target_of(w.device)):
        return False  # the report says so once for the graph
    if fused.promotes_sums(w.dtype, call.fast_accum):
        return "it sums FP8 only as `fast_accum` does"
    (_, *operands), text = recipes.encode(recipe)
    return gemm.why_declined(x, w, operands, text) or True


def _prepared(
    product: Call, width: int, weights: list[Tensor], eps: float, rope: str, tables: list[Tensor]
) -> Call:
    for at, weight in enumerate(weights):
        product = Call(
            prims.head_norm, (product, weight), {"eps": eps, "start": at * width, "stop": (at + 1) * width}
        )
    return Call(prims.PRIMS[f"head_{rope}"], (product, *tables), {"start": 0, "stop": 2 * width})


def _accepts_prepare(call: Any) -> bool | str:
    product = block_ops.rescaled(None, call.w_scales, call.bias)
    recipe = _prepared(
        product, len(call.w) // 3, [call.q_weight, call.k_weight], call.eps, call.rope, call.tables
    )
    return _accepts(call, call.w, call.w, recipe)


@built_in(block_ops.ssb_prepare, _accepts_prepare)
def ssb_prepare_sm90(
    operands: list[Tensor],
    recipe: str,
    w: Tensor,
    dtype: torch.dtype,
    w_scales: Tensor,
    bias: Tensor | None,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    rope: str,
    tables: list[Tensor],
    sites: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    codes, scales = fused.quantize(operands, recipe, w.dtype, sites[0])
    width = w.shape[0] // 3
    # Each head loads the tables again. In 16 bits that saves FLUX's GEMM 13 of 236 µs on an H100.
    tables = list(torch.stack([table.to(dtype) for table in torch.broadcast_tensors(*tables)]))
    heads = _prepared(
        block_ops.rescaled(scales, w_scales, bias), width, [q_weight, k_weight], eps, rope, tables
    )
    q, k, v = block_ops.multiply(codes, w, heads, dtype, True, sites[1]).split(width, -1)
    return q, k, v, codes, scales


def _accepts_finish(call: Any) -> bool | str:
    if call.w.dtype != scale_groups.CODES or call.rotation > 1:
        return False  # INT8 needs a row's scale before its first code, and its GEMMs are tuned one by one
    if statically_known_true(call.x.numel() <= _SMALL_M * call.x.shape[-1]):
        return False
    if call.attended is not None and call.attended.shape[-1] % 8:
        return "the attention's width is not a multiple of 8"
    return _accepts(call, call.x, call.up, block_ops.rescaled(call.x_scales, call.up_scales, call.up_bias))


@built_in(block_ops.ssb_finish, _accepts_finish)
def ssb_finish_sm90(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    dtype: torch.dtype,
    w_scales: Tensor,
    bias: Tensor | None,
    up: Tensor,
    up_scales: Tensor,
    up_bias: Tensor | None,
    activation: str,
    attended: Tensor | None,
    gate: Tensor | None,
    residual: list[Tensor],
    sites: list[int],
) -> Tensor:
    (_, *operands), text = recipes.encode(
        Call(prims.PRIMS[activation], (block_ops.rescaled(x_scales, up_scales, up_bias),))
    )
    codes, scales = fused.scaled_mm_quantize(x, up, operands, text, attended, sites[0])
    recipe = block_ops.with_residual(block_ops.rescaled(scales, w_scales, bias), gate, residual)
    return block_ops.multiply(codes, w, recipe, dtype, True, sites[2])
