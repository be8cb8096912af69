"""The device functions of ``ops/codes.py``. A spec's fields arrive as constants."""

import triton
import triton.language as tl

from qinductor.templates.device.prims import rounded, split_pairs


@triton.jit
def largest(x: tl.tensor) -> tl.tensor:
    """The largest magnitude along the last dimension."""
    # `tl.max` drops a NaN. As integers, magnitudes keep their order and a NaN is the greatest.
    bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.max(bits, len(x.shape) - 1, keep_dims=True).to(tl.float32, bitcast=True)


@triton.jit
def largest_in_row(row: tl.tuple) -> tl.tensor:
    magnitudes = tl.abs(row[0])
    for i in tl.static_range(1, len(row)):
        magnitudes = tl.maximum(magnitudes, tl.abs(row[i]), propagate_nan=tl.PropagateNan.ALL)
    return largest(magnitudes)


@triton.jit
def float_scale(
    amax: tl.tensor, DIVISOR: tl.constexpr, OFFSET: tl.constexpr, FLOOR: tl.constexpr, MANTISSA: tl.constexpr
) -> tl.tuple:
    """The scale and its reciprocal."""
    scale = rounded(amax * (1.0 / DIVISOR) + OFFSET, MANTISSA)
    scale = tl.where(scale < FLOOR, FLOOR, scale)
    return scale, 1 / tl.where(scale < 2.0**-126, 2.0**-126, scale)


@triton.jit
def e8m0_scale(amax: tl.tensor, EXPONENT_SHIFT: tl.constexpr, LEAST_EXPONENT: tl.constexpr) -> tl.tuple:
    """The scale's byte and its reciprocal."""
    bits = amax.to(tl.int32, bitcast=True)
    exponent = tl.maximum((bits + EXPONENT_SHIFT) >> 23, LEAST_EXPONENT)
    return tl.where(bits < 0x7F800000, exponent, 255), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def e4m3_scale(amax: tl.tensor, DIVISOR: tl.constexpr, FLOOR: tl.constexpr) -> tl.tuple:
    """The scale's byte and its reciprocal. The conversion saturates."""
    scale = amax * (1.0 / DIVISOR)
    scale = tl.where(scale < FLOOR, FLOOR, scale).to(tl.float8e4nv)
    return scale.to(tl.uint8, bitcast=True), 1 / scale.to(tl.float32)


@triton.jit
def to_codes(scaled: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even. The values are already within the type's range."""
    if tl.int8 == DTYPE:
        # Adding 1.5 * 2**23 leaves the rounded integer in the low bits, at a quarter of a conversion's cost.
        scaled = (scaled + 12582912.0).to(tl.int32, bitcast=True)
    return scaled.to(DTYPE)


@triton.jit
def to_small_floats(
    scaled: tl.tensor,
    BITS: tl.constexpr,
    MANTISSA: tl.constexpr,
    BIAS: tl.constexpr,
    SIGNED_ZERO: tl.constexpr,
    TIES: tl.constexpr,
) -> tl.tensor:
    """``to_codes`` for a type that the card cannot convert to, as bytes. Four-bit codes are paired."""
    bits = scaled.to(tl.int32, bitcast=True)
    magnitude = tl.abs(scaled)
    if TIES != 0:
        magnitude = tl.maximum((bits & 0x7FFFFFFF) + TIES, 0).to(tl.float32, bitcast=True)
    # Added to a power of two whose last place is the type's step at this size, a value becomes a count
    # of steps. Each doubling beyond the smallest normal number adds 2**MANTISSA codes to that count.
    NORMAL: tl.constexpr = (128 - BIAS) << 23
    binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & 0x7F800000, NORMAL)
    anchor = (binade + ((23 - MANTISSA) << 23)).to(tl.float32, bitcast=True)
    codes = ((magnitude + anchor).to(tl.int32, bitcast=True) + ((binade - NORMAL) >> (23 - MANTISSA))) & 0x7F
    sign = (bits >> (32 - BITS)) & (1 << (BITS - 1))
    codes |= sign if SIGNED_ZERO else tl.where(codes == 0, 0, sign)
    if BITS == 4:
        even, odd = split_pairs(codes)
        codes = even | odd << 4
    return codes.to(tl.uint8)
