"""A running softmax. Its state is the weighted sum of the values, that sum's scale, the total of the weights,
and the level that they are measured from.
"""

import triton
import triton.language as tl


@triton.jit
def as_held(x: tl.tensor) -> tl.tensor:
    """Reorder columns, so that a thread's part of a product is its part of an 8-bit operand."""
    return tl.reshape(
        tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // 16, 2, 4, 2)), (0, 1, 3, 2, 4)), x.shape
    )


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    zeros = tl.zeros((ROWS, 1), tl.float32)
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((), 1, tl.float32), zeros, zeros - float("inf")


@triton.jit
def add_floats(state: tl.tuple, scores: tl.tensor, factor: tl.constexpr, v: tl.tensor) -> tl.tuple:
    sums, scale, total, level = state
    raised = tl.maximum(level, tl.max(scores, 1, keep_dims=True))
    # One `fma` would be quicker, but for large scores it leaves the rounding error of `raised * factor`.
    weights, fading = tl.exp2((scores - raised) * factor), tl.exp2((level - raised) * factor)
    total = total * fading + tl.sum(weights, 1, keep_dims=True)
    return tl.dot(weights.to(v.dtype), v, sums * fading), scale, total, raised


@triton.jit
def add_codes(
    state: tl.tuple,
    scores: tl.tensor,
    factor: tl.tensor,
    v: tl.tensor,
    v_scale: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tuple:
    """``factor`` is a power of two. The largest weight is ``2**OFFSET``."""
    sums, scale, total, level = state
    raised = tl.maximum(level, tl.max(scores, 1, keep_dims=True) * factor - OFFSET)
    weights, fading = tl.exp2(scores * factor - raised), tl.exp2(level - raised)
    total = total * fading + tl.sum(weights, 1, keep_dims=True)
    # Hopper keeps 14 bits of an FP8 sum. Added there to all earlier keys, a light block would be lost.
    product = tl.dot(as_held(weights.to(v.dtype)), v.T)
    return tl.fma(sums, fading * (scale / v_scale), product), v_scale, total, raised


@triton.jit
def weighted_mean(state: tl.tuple) -> tl.tensor:
    sums, scale, total, _ = state
    return sums * (scale / total)
