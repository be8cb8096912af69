"""The device function of ``Layout.quantize``, for 8-bit codes with a scale for each row."""

import triton
import triton.language as tl

from qinductor.templates.device.codes import float_scale, largest_in_row, to_codes
from qinductor.templates.device.prims import hadamard


@triton.jit
def turn_squares(
    squares: tl.tensor, SIZE: tl.constexpr, REGULAR: tl.constexpr, EXACT: tl.constexpr
) -> tl.tensor:
    """One of ``rotate``'s products. Values that are not ``EXACT`` in bfloat16 go as a sum of two that are."""
    matrix = hadamard(tl.arange(0, 16), squares.shape[0], SIZE, REGULAR)
    high = squares.to(tl.bfloat16)
    product = tl.dot(matrix, tl.trans(high, 0, 2, 1))
    if not EXACT:
        product = tl.dot(matrix, tl.trans((squares - high.to(tl.float32)).to(tl.bfloat16), 0, 2, 1), product)
    return product


@triton.jit(do_not_specialize=["first"])
def quantize_rows(
    WEIGHT: tl.tensor,
    CODES: tl.tensor,
    SCALES: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    IS_BFLOAT16: tl.constexpr,
    LARGEST: tl.constexpr,
    FLOOR: tl.constexpr,
) -> None:
    """A program holds one row of the weight, which becomes the row ``first`` further down in the result."""
    REGULAR: tl.constexpr = GROUP % 3 == 1
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    row = ()  # type: tl.tuple
    for start in tl.static_range(0, WIDTH, BLOCK):
        tile = tl.load(WEIGHT + index * WIDTH + start + columns, start + columns < WIDTH, 0.0).to(tl.float32)
        if GROUP > 1:
            squares = turn_squares(
                tl.reshape(tile, (BLOCK // 256, 16, 16)), min(GROUP, 16), REGULAR, IS_BFLOAT16
            )
            tile = tl.reshape(turn_squares(squares, max(GROUP // 16, 1), REGULAR, False), (1, BLOCK))
            if not REGULAR:
                tile *= GROUP**-0.5
        row = row + (tile,)

    scale, reciprocal = float_scale(largest_in_row(row), LARGEST, 0.0, FLOOR, 23)
    tl.store(SCALES + first + index + tl.zeros((1, 1), tl.int32), scale)
    for i in tl.static_range(len(row)):
        codes = to_codes(row[i] * reciprocal, CODES.dtype.element_ty)
        tl.store(CODES + (first + index) * WIDTH + i * BLOCK + columns, codes, i * BLOCK + columns < WIDTH)
