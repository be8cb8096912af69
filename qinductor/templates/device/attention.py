"""A running softmax.

Its state is the weighted sum of the values, that sum's scale, the total of the weights, the level that both
are measured from, and the highest level so far.
"""

import triton
import triton.language as tl

from qinductor.templates.device.prims import swap_pairs


@triton.jit
def no_keys(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    total = tl.zeros((ROWS, 1), tl.float32)
    level = total - float("inf")
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((), 1, tl.float32), total, level, level


@triton.jit
def one_faint_key(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Its value is zero, and any live key outweighs it. So a row of dead keys gives zeros, and never NaN."""
    total = tl.full((ROWS, 1), 1, tl.float32)
    level = total * -1e36
    return tl.zeros((ROWS, WIDTH), tl.float32), tl.full((), 1, tl.float32), total, level, level


@triton.jit
def add_floats(state: tl.tuple, scores: tl.tensor, factor: tl.constexpr, v: tl.tensor) -> tl.tuple:
    sums, scale, total, before, _ = state
    level = tl.maximum(before, tl.max(scores, 1, keep_dims=True))
    # One `fma` would be quicker, but for large scores it leaves the rounding error of `level * factor`.
    weights, fading = tl.exp2((scores - level) * factor), tl.exp2((before - level) * factor)
    total = total * fading + tl.sum(weights, 1, keep_dims=True)
    return tl.dot(weights.to(v.dtype), v, sums * fading), scale, total, level, level


@triton.jit
def add_codes(
    state: tl.tuple,
    scores: tl.tensor,
    factor: tl.tensor,
    v: tl.tensor,
    v_scale: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """``factor`` is a power of two."""
    sums, scale, total, before, highest = state
    # The largest weight is 224, which is a code. Beside a huge score its logarithm is rounded to 8 at most.
    own = tl.max(scores, 1, keep_dims=True) * factor - 7.807354922057604
    highest = tl.maximum(highest, own)
    level = tl.maximum(own, highest - DEPTH)
    weights, fading = tl.exp2(scores * factor - level), tl.exp2(before - level)
    total = total * fading + tl.sum(weights, 1, keep_dims=True)
    # Hopper keeps 14 bits of an FP8 sum. Added there to all earlier keys, a light block would be lost.
    # The swap makes a thread's part of the scores its part of an 8-bit operand.
    product = tl.dot(swap_pairs(weights.to(v.dtype), 2, 4), v.T)
    return tl.fma(sums, fading * (scale / v_scale), product), v_scale, total, level, highest


@triton.jit
def weighted_mean(state: tl.tuple) -> tl.tensor:
    sums, scale, total, _, _ = state
    return sums * (scale / total)
