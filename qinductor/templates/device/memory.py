"""Locating, loading and storing tiles."""

import triton
import triton.language as tl


@triton.jit
def load_tile(
    pointers: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Columns outside ``[0, WIDTH)`` read as zero."""
    if RAGGED:
        tile = tl.load(pointers, mask=(columns >= 0) & (columns < WIDTH), other=0)
    else:
        tile = tl.load(pointers)
    return tile.to(tl.float32)


@triton.jit
def is_within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    """One comparison for both ends: without its sign, a negative index is beyond every size."""
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def store_row(
    rows: tl.tensor,
    step: tl.tensor,
    row: tl.tuple,
    live: tl.tensor,
    chunk: tl.tensor,
    CHUNKS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Store whole rows, or the one tile that is number ``chunk`` of each row's ``CHUNKS``."""
    BLOCK: tl.constexpr = row[0].shape[1]
    for i in tl.static_range(len(row)):
        columns = (chunk + i) * BLOCK + tl.arange(0, BLOCK)[None, :]
        if (CHUNKS + i) * BLOCK > WIDTH:
            tl.store(rows + columns * step, row[i], mask=live & (columns < WIDTH))
        else:
            tl.store(rows + columns * step, row[i], mask=live)


@triton.jit
def tile_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """A tile's first row and column. Tiles run down bands of ``GROUP`` rows, to share operands in L2."""
    per_band = GROUP * ((N + BLOCK_N - 1) // BLOCK_N)
    first = tile // per_band * GROUP
    height = tl.minimum((M + BLOCK_M - 1) // BLOCK_M - first, GROUP)
    within = tile % per_band
    return (first + within % height) * BLOCK_M, within // height * BLOCK_N


@triton.jit
def split_columns(tile: tl.tensor, PARTS: tl.constexpr) -> tl.tuple:
    """A tile as ``PARTS`` narrower ones, from left to right."""
    if PARTS == 1:
        parts = (tile,)  # type: tl.tuple
    else:
        left, right = tl.split(
            tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1))
        )
        parts = split_columns(left, PARTS // 2) + split_columns(right, PARTS // 2)
    return parts
