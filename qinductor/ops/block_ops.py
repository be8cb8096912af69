"""The block ops: all that FLUX's single block does before its attention, and all that it does after.

They are what a registered op stands in for. They are defined by fused ops, and so run on the templates.
The first GEMM's columns for the MLP belong to the post-attention op, where GELU can be their epilogue.
Each stream of a double block has the same two ops, and any other GELU MLP is a post-attention op.

``sites`` are those of the fused ops within, in their order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe

DEFINITIONS: dict[Any, Callable[..., Any]] = {}


def _prepare_fake(operands: list[Tensor], recipe: str, w: Tensor, dtype: torch.dtype, *_: Any) -> Any:
    codes, scales = fused.quantize(operands, recipe, w.dtype, 0)
    q, k, qkv = (codes.new_empty([*codes.shape[:-1], w.shape[0] // 3 * n], dtype=dtype) for n in (1, 1, 3))
    return q, k, qkv.chunk(3, -1)[2], codes, scales


@fused.define(_prepare_fake, DEFINITIONS)
def ssb_prepare(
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
    fast_accum: bool,
    sites: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Quantize a recipe's rows ``[B, S, K]``, project them by codes ``w[3 * W, K]``, and prepare the heads.

    Returns q, k and v, each ``[B, S, W]``, then the rows' codes and scales for ``ssb_finish``.
    Each head of q and k has had an RMS norm, and then the primitive named ``rope``, whose two ``tables``
    broadcast to ``[B, S, head]``. A head is as wide as ``q_weight``.
    """
    codes, scales = fused.quantize(operands, recipe, w.dtype, sites[0])
    product = multiply(codes, w, rescaled(scales, w_scales, bias), dtype, fast_accum, sites[1])
    *q_and_k, v = product.unflatten(-1, (3, -1, q_weight.shape[0])).unbind(-3)
    for at, weight in enumerate((q_weight, k_weight)):
        normed = Call(prims.rms_norm, (q_and_k[at], weight), {"eps": eps})
        turned = Call(prims.PRIMS[rope], (normed, *(table.unsqueeze(-2) for table in tables)))
        q_and_k[at] = fused.map_rows(*recipes.encode(turned), dtype, [0, 1, 2, 3], sites[2 + at])
    q, k = q_and_k
    return q.flatten(-2), k.flatten(-2), v.flatten(-2), codes, scales


def _finish_fake(x: Tensor, x_scales: Tensor, w: Tensor, dtype: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty([*x.shape[:-1], w.shape[0]], dtype=dtype)


@fused.define(_finish_fake, DEFINITIONS)
def ssb_finish(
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
    rotation: int,
    gate: Tensor | None,
    residual: list[Tensor],
    fast_accum: bool,
    sites: list[int],
) -> Tensor:
    """``residual + gate * linear(cat([attended, activation(linear(x, up))], -1), w)``, less what is absent.

    ``activation`` names a primitive. The second layer's input is rotated in groups of ``rotation`` and
    quantized by row. ``residual`` comes in parts, which lie end to end along the tokens.
    """
    hidden: Recipe = multiply(x, up, rescaled(x_scales, up_scales, up_bias), dtype, fast_accum, sites[0])
    hidden = Call(prims.PRIMS[activation], (hidden,))
    if attended is not None:
        hidden = Call(prims.concat, (attended, hidden))
    if rotation > 1:
        hidden = Call(prims.rotate, (hidden,), {"group": rotation})
    codes, scales = fused.quantize(*recipes.encode(hidden), w.dtype, sites[1])
    recipe = with_residual(rescaled(scales, w_scales, bias), gate, residual)
    return multiply(codes, w, recipe, dtype, fast_accum, sites[2])


def rescaled(x_scales: Any, w_scales: Any, bias: Any) -> Call:
    return Call(prims.rescale, (fused.PRODUCT, x_scales, w_scales, bias))


def with_residual(recipe: Call, gate: Any, parts: list[Any]) -> Call:
    if not parts:
        return recipe
    residual = Call(prims.join, tuple(parts), {"dim": -2}) if len(parts) > 1 else parts[0]
    return (
        Call(prims.add, (recipe, residual))
        if gate is None
        else Call(prims.gate_residual, (recipe, gate, residual))
    )


def multiply(x: Tensor, w: Tensor, recipe: Call, dtype: torch.dtype, fast_accum: bool, site: int) -> Tensor:
    (_, *operands), text = recipes.encode(recipe)
    return fused.scaled_mm(x, w, operands, text, dtype, fast_accum, site)
