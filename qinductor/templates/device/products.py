"""What a GEMM's loop does besides multiplying codes by codes."""

import triton
import triton.language as tl

from qinductor.templates.device.portable import widen


@triton.jit
def dot_weight_only(x: tl.tensor, w: tl.tensor, total: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        # Two bfloat16 terms keep 16 bits of each value.
        high, wide = x.to(tl.bfloat16), widen(w, tl.bfloat16).T
        total = tl.dot((x - high.to(tl.float32)).to(tl.bfloat16), wide, tl.dot(high, wide, total))
    else:
        total = tl.dot(x, widen(w, x.dtype).T, total)
    return total


@triton.jit
def block_scales(
    w_blocks: tl.tensor,
    x_groups: tl.tensor,
    rows: tl.tensor,
    first_column: tl.tensor,
    k: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """What scales a tile's products at depth ``k``. A tile within one block of weights has one a row."""
    GROUPS: tl.constexpr = (K + 127) // 128
    if BLOCK_N > 128:
        first_column = tl.minimum(first_column + tl.arange(0, BLOCK_N)[None, :], N - 1)
    scales = tl.load(w_blocks + first_column // 128 * GROUPS + k // 128)
    if x_groups is not None:
        scales *= tl.load(x_groups + rows * GROUPS + k // 128)
    return scales
