"""The twin of ``quantize_rows`` in ``ops/carriers.py``."""

import triton
import triton.language as tl


@triton.jit
def row_scale(row: tl.tuple, LARGEST_CODE: tl.constexpr, SMALLEST_SCALE: tl.constexpr) -> tl.tensor:
    largest = tl.abs(row[0])
    for i in tl.static_range(1, len(row)):
        largest = tl.maximum(largest, tl.abs(row[i]), propagate_nan=tl.PropagateNan.ALL)
    # `tl.max` drops a NaN. As integers, magnitudes keep their order and a NaN is the greatest.
    bits = largest.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    scale = tl.max(bits, 1, keep_dims=True).to(tl.float32, bitcast=True) * (1.0 / LARGEST_CODE)
    return tl.where(scale < SMALLEST_SCALE, SMALLEST_SCALE, scale)


@triton.jit
def to_codes(scaled: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even. The values are already within the type's range."""
    if tl.int8 == DTYPE:
        # Adding 1.5 * 2**23 leaves the rounded integer in the low bits, at a quarter of a conversion's cost.
        scaled = (scaled + 12582912.0).to(tl.int32, bitcast=True)
    return scaled.to(DTYPE)
