"""A running softmax.

Its state is the weighted sum of the values, that sum's scale, the total of the weights, the level that both
are measured from, and the highest level so far.
"""

import triton
import triton.language as tl

from qinductor.templates.device.prims import swap_pairs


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
    """``factor`` is a power of two, unless the scores are integers."""
    sums, scale, total, before, highest = state
    # FP8's largest weight is 224, a code. Beside a huge score its logarithm is rounded to 8 at most.
    TOP: tl.constexpr = 0.0 if v.dtype == tl.float16 else 7.807354922057604
    top = tl.max(scores, 1, keep_dims=True).to(tl.float32)
    own = tl.fma(top, factor, -TOP)
    highest = tl.maximum(highest, own)
    level = tl.maximum(own, highest - DEPTH)
    if scores.dtype == tl.int32:
        # A steeper slope would make the offset's rounding error count. By then the codes' own is far larger.
        slope = tl.minimum(factor, 0.125)
        weights = tl.exp2(scores.to(tl.float32) * slope + (own - level + TOP - top * slope))
        # With a total of the rounded weights, what all values share comes through without their error.
        weight = tl.sum(weights.to(v.dtype).to(tl.float16), 1, keep_dims=True).to(tl.float32)
    else:
        weights = tl.exp2(scores * factor - level)
        weight = tl.sum(weights, 1, keep_dims=True)
    weights, fading = weights.to(v.dtype), tl.exp2(before - level)
    total = total * fading + weight
    if v.dtype == tl.float16:  # a GeForce card sums in float16 at twice the rate
        product = tl.dot(weights, v, out_dtype=tl.float16).to(tl.float32)
    else:  # the swap makes a thread's part of the scores its part of an 8-bit operand
        product = tl.dot(swap_pairs(weights, 2, 4), v.T)
    # Hopper keeps 14 bits of an FP8 sum. Added there to all earlier keys, a light block would be lost.
    return tl.fma(sums, fading * (scale / v_scale), product), v_scale, total, level, highest


@triton.jit
def weighted_mean(state: tl.tuple) -> tl.tensor:
    sums, scale, total, _, _ = state
    return sums * (scale / total)


@triton.jit
def under_mask(scores: tl.tensor, mask: tl.tensor, FACTOR: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    if mask.dtype.is_floating():
        bias = mask.to(tl.float32)
        scores += tl.where((bias < LOWEST) & (bias != -float("inf")), LOWEST, bias) * FACTOR
    else:
        scores = tl.where(mask != 0, scores, -float("inf"))
    return scores


@triton.jit
def log2_sum_exp2(logits: tl.tensor) -> tl.tensor:
    level = tl.maximum(tl.max(logits, 1), -1e36)
    return level + tl.log2(tl.sum(tl.exp2(logits - level[:, None]), 1))


@triton.jit
def in_16_bits(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        x = x.to(tl.bfloat16)
    return x


@triton.jit
def store_list(start: tl.tensor, chosen: tl.tensor, blocks: tl.tensor) -> None:
    """A list as in ``ops/key_blocks.py``."""
    number, count = tl.arange(0, chosen.shape[0]), tl.sum(chosen.to(tl.int32), 0)
    tl.store(start, count)
    tl.store(start + tl.cumsum(chosen.to(tl.int32), 0), number, chosen)
    tl.store(start + 1 + number, blocks, (number >= count) & (number < blocks))
