"""What a GEMM's loop does besides multiplying codes by codes."""

import triton
import triton.language as tl

from qinductor.templates.device.packing import load_shared_by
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


@triton.jit
def dot_microscaled(
    x: tl.tensor,
    x_groups: tl.tensor,
    x_rows: tl.tensor,
    w: tl.tensor,
    w_groups: tl.tensor,
    w_rows: tl.tensor,
    k: tl.tensor,
    total: tl.tensor,
    BLOCK_K: tl.constexpr,
    width: tl.constexpr,
    bits: tl.constexpr,
    mantissa: tl.constexpr,
    bias: tl.constexpr,
    group: tl.constexpr,
    scale_mantissa: tl.constexpr,
    rounds: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """Add the products at depth ``k`` of two operands with one packing."""
    ELEMENT: tl.constexpr = "e2m1" if bits == 4 else "e4m3"
    SCALE: tl.constexpr = tl.float8e4nv if scale_mantissa else tl.uint8
    BYTES: tl.constexpr = width * bits // 8
    xs = load_shared_by(x + x_rows * BYTES, k, BLOCK_K, width, 8 // bits)
    ws = load_shared_by(w + w_rows * BYTES, k, BLOCK_K, width, 8 // bits)
    x_scales = load_shared_by(x_groups + x_rows * (width // group), k, BLOCK_K, width, group).to(
        SCALE, bitcast=True
    )
    w_scales = load_shared_by(w_groups + w_rows * (width // group), k, BLOCK_K, width, group).to(
        SCALE, bitcast=True
    )
    return tl.dot_scaled(xs, x_scales, tl.constexpr(ELEMENT), ws.T, w_scales, tl.constexpr(ELEMENT), total)
