"""The twin of ``ops/packing.py``.

Codes and scales are loaded for eight columns at a time, and repeated within the thread that loaded them. Any
other grain would send them through shared memory, or load them a byte at a time.
"""

import triton
import triton.language as tl

from qinductor.templates.device.portable import look_up


@triton.jit
def eightfold(x: tl.tensor) -> tl.tensor:
    for _ in tl.static_range(3):
        x = tl.interleave(x, x)
    return x


@triton.jit
def load_fields(
    codes: tl.tensor, firsts: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The unsigned codes at ``columns``, of which ``firsts`` has every eighth."""
    fields = 0
    for rank in tl.static_range(3):
        if BITS & (4 >> rank):
            fields |= load_plane(codes, firsts, columns, WIDTH, 4 >> rank, BITS & -(8 >> rank))
    return fields


@triton.jit
def load_plane(
    codes: tl.tensor,
    firsts: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    PLANE: tl.constexpr,
    LOWER: tl.constexpr,
) -> tl.tensor:
    WORD: tl.constexpr = tl.uint32 if PLANE == 4 else tl.uint16 if PLANE == 2 else tl.uint8
    words = (codes + (WIDTH + 31) // 32 * 4 * LOWER).to(tl.pointer_type(WORD))
    words = eightfold(tl.load(words + firsts // 8, mask=firsts < WIDTH, other=0).to(tl.int32))
    return ((words >> (columns & 7) * PLANE) & ((1 << PLANE) - 1)) << LOWER


@triton.jit
def from_small_floats(
    fields: tl.tensor, BITS: tl.constexpr, MANTISSA: tl.constexpr, BIAS: tl.constexpr
) -> tl.tensor:
    """Put sign, exponent and mantissa in a float32's places, and make up for the other bias."""
    placed = (fields.to(tl.int32) << (32 - BITS)) >> (9 - BITS + MANTISSA)
    placed &= ((1 << (BITS - 1)) - 1 << (23 - MANTISSA)) - (1 << 31)
    return placed.to(tl.float32, bitcast=True) * 2.0 ** (127 - BIAS)


@triton.jit
def load_for_groups(
    scales: tl.tensor,
    firsts: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    MANTISSA: tl.constexpr,
) -> tl.tensor:
    """Each column's scale or offset."""
    BY_EIGHTS: tl.constexpr = GROUP % 8 == 0 or GROUP >= WIDTH
    if BY_EIGHTS:
        columns = firsts
    values = tl.load(scales + columns // GROUP, mask=columns < WIDTH, other=0)
    if MANTISSA == 0:
        values = (values.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif MANTISSA == 3:
        values = from_small_floats(values, 8, 3, 7)
    values = values.to(tl.float32)
    if BY_EIGHTS:
        values = eightfold(values)
    return values


@triton.jit
def unpack(
    codes: tl.tensor,
    group_scales: tl.tensor,
    offsets: tl.tensor,
    table: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    width: tl.constexpr,
    bits: tl.constexpr,
    mantissa: tl.constexpr,
    bias: tl.constexpr,
    group: tl.constexpr,
    scale_mantissa: tl.constexpr,
    rounds: tl.constexpr,
) -> tl.tensor:
    """The tile of ``BLOCK`` columns from ``start`` on. The first three arguments point at its rows."""
    columns = start + tl.arange(0, BLOCK)[None, :]
    firsts = start + tl.arange(0, BLOCK // 8)[None, :] * 8
    if bits == 8:
        fields = tl.load(codes + columns, mask=columns < width, other=0.0)
    else:
        fields = load_fields(codes, firsts, columns, width, bits)

    if table is not None:
        values = look_up(table + fields)
    elif codes.dtype.element_ty != tl.uint8:
        values = fields.to(tl.float32)
    elif mantissa:
        values = from_small_floats(fields, bits, mantissa, bias)
    else:  # in the last bits of 2**23 an integer needs no conversion
        values = (fields.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + bias)

    if group_scales is not None:
        values *= load_for_groups(group_scales, firsts, columns, width, group, scale_mantissa)
    if rounds:
        values = tl.clamp(values, -127.0, 127.0) + 12582912.0 - 12582912.0
    if offsets is not None:
        values += load_for_groups(offsets, firsts, columns, width, group, 23)
    if width % BLOCK:
        values = tl.where(columns < width, values, 0.0)
    return values
