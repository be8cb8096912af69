"""The device function of ``ops/packing.py``.

Codes are loaded as words of eight, and repeated within the thread that loaded them. Any other grain would
send them through shared memory, or load them a byte at a time.
"""

import triton
import triton.language as tl

from qinductor.templates.device.blocks import read_codes, read_numbers
from qinductor.templates.device.portable import look_up


@triton.jit
def load_shared_by(
    rows: tl.tensor, start: tl.tensor, BLOCK: tl.constexpr, WIDTH: tl.constexpr, SHARE: tl.constexpr
) -> tl.tensor:
    """The elements for ``BLOCK`` columns from ``start`` on, if each serves ``SHARE`` columns."""
    COUNT: tl.constexpr = (BLOCK + SHARE - 1) // SHARE
    places = tl.multiple_of(start // SHARE, COUNT) + tl.arange(0, COUNT)[None, :]
    if WIDTH % BLOCK:
        elements = tl.load(rows + places, mask=places < (WIDTH + SHARE - 1) // SHARE, other=0.0)
    else:
        elements = tl.load(rows + places)
    return elements


@triton.jit
def load_plane(
    codes: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PLANE: tl.constexpr,
    LOWER: tl.constexpr,
) -> tl.tensor:
    """``PLANE`` bits of each code, in their place above the ``LOWER`` ones."""
    WORD: tl.constexpr = tl.uint32 if PLANE == 4 else tl.uint16 if PLANE == 2 else tl.uint8
    rows = (codes + (WIDTH + 31) // 32 * 4 * LOWER).to(tl.pointer_type(WORD))
    words = load_shared_by(rows, start, BLOCK, WIDTH, 8).to(tl.uint32)
    for _ in tl.static_range(3):
        words = tl.interleave(words, words)
    shifts = (tl.arange(0, BLOCK)[None, :] & 7) * PLANE
    return (((words >> shifts.to(tl.uint32)) & ((1 << PLANE) - 1)) << LOWER).to(tl.int32)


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
    rows: tl.tensor,
    start: tl.tensor,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    MANTISSA: tl.constexpr,
) -> tl.tensor:
    """Each column's scale or offset."""
    if GROUP >= WIDTH:
        values = tl.load(rows)
    elif GROUP & (GROUP - 1):
        values = tl.load(rows + tl.minimum(start + tl.arange(0, BLOCK)[None, :], WIDTH - 1) // GROUP)
    else:
        values = load_shared_by(rows, start, BLOCK, WIDTH, GROUP)
    if MANTISSA == 0:
        values = (values.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif MANTISSA == 3:
        values = from_small_floats(values, 8, 3, 7)
    return for_each_column(values, BLOCK).to(tl.float32)


@triton.jit
def for_each_column(values: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    groups = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], BLOCK // values.shape[1]))
    return tl.reshape(groups, (values.shape[0], BLOCK))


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
    block: tl.constexpr,
) -> tl.tensor:
    """The tile of ``BLOCK`` columns from ``start`` on. The first three arguments point at its rows."""
    if len(block):
        # Past the row's end, a thread reads the last columns again.
        eights = tl.minimum(start // 8 + tl.arange(0, BLOCK // 8)[None, :], width // 8 - 1) * 8
        words = codes.to(tl.pointer_type(tl.uint16)) + eights // block[0] * (block[1] // 2)
        fields = read_codes(words, eights % block[0], block[2], 0, 1)
    elif bits == 8:
        fields = load_shared_by(codes, start, BLOCK, width, 1)
    else:
        fields = 0
        for rank in tl.static_range(3):
            if bits & (4 >> rank):
                fields |= load_plane(codes, start, BLOCK, width, 4 >> rank, bits & -(8 >> rank))

    if table is not None:
        values = look_up(table, fields, 1 << bits)
    elif codes.dtype.element_ty != tl.uint8 or (len(block) and bits == 8):
        values = fields.to(tl.float32)
    elif mantissa:
        values = from_small_floats(fields, bits, mantissa, bias)
    else:  # in the last bits of 2**23 an integer needs no conversion
        values = (fields.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + bias)

    if len(block):
        groups = eights % block[0] // group
        values *= for_each_column(read_numbers(words, groups, block[0] // group, block[3]), BLOCK)
        if len(block[4]):
            values += for_each_column(read_numbers(words, groups, block[0] // group, block[4]), BLOCK)
    if group_scales is not None:
        values *= load_for_groups(group_scales, start, BLOCK, width, group, scale_mantissa)
    if rounds:
        values = tl.clamp(values, -127.0, 127.0) + 12582912.0 - 12582912.0
    if offsets is not None:
        values += load_for_groups(offsets, start, BLOCK, width, group, 23)
    if width % BLOCK:
        values = tl.where(start + tl.arange(0, BLOCK)[None, :] < width, values, 0.0)
    return values
