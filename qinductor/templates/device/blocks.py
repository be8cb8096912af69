"""The device functions of ``ops/blocks.py``, whose descriptions they take as tuples.

A block is aligned to two bytes only. So ``words`` points at the block of each eight columns as ``uint16``.
"""

import triton
import triton.language as tl


@triton.jit
def read_field(words: tl.tensor, index: tl.tensor, FIELD: tl.constexpr, FURTHER: tl.constexpr) -> tl.tensor:
    """The value that lies ``FURTHER`` on from each of ``index``. Unless that is 0, 8 divides them."""
    BITS: tl.constexpr = FIELD[1]
    RUN: tl.constexpr = FIELD[2]
    AHEAD: tl.constexpr = FURTHER * (8 if RUN > 1 else BITS)
    byte = FIELD[0] + index // (RUN * (8 // BITS)) * RUN + index % RUN
    shift = byte % 2 * 8 + FIELD[4] + index // RUN % (8 // BITS) * BITS
    word = tl.load(words + byte // 2 + AHEAD // 16).to(tl.int32) >> shift
    if BITS == 8:
        value = (word >> AHEAD % 16).to(tl.int8).to(tl.int32)
    else:
        value = (word >> AHEAD % 16 & (1 << BITS) - 1) << FIELD[3]
    return value


@triton.jit
def read_codes(
    words: tl.tensor, index: tl.tensor, FIELDS: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """Of the eight codes from each of ``index`` on, every ``STEP``-th from the ``FIRST``."""
    if STEP < 8:
        even = read_codes(words, index, FIELDS, FIRST, 2 * STEP)
        codes = tl.interleave(even, read_codes(words, index, FIELDS, FIRST + STEP, 2 * STEP))
    else:
        codes = 0
        for i in tl.static_range(len(FIELDS)):
            codes |= read_field(words, index, FIELDS[i], FIRST)
    return codes


@triton.jit
def read_numbers(
    words: tl.tensor, groups: tl.tensor, COUNT: tl.constexpr, NUMBERS: tl.constexpr
) -> tl.tensor:
    """The scales or offsets of ``groups``, of which a block has ``COUNT``."""
    numbers = tl.load(words + NUMBERS[0] // 2).to(tl.float16, bitcast=True).to(tl.float32) * NUMBERS[3]
    if len(NUMBERS[1]):
        counts = 0
        for i in tl.static_range(len(NUMBERS[1])):
            if NUMBERS[1][i][5] < 0:
                counts |= read_field(words, groups, NUMBERS[1][i], 0)
            else:
                value = read_field(words, groups % (COUNT // 2), NUMBERS[1][i], 0)
                counts |= tl.where(groups // (COUNT // 2) == NUMBERS[1][i][5], value, 0)
        numbers *= (counts - NUMBERS[2]).to(tl.float32)
    return numbers
