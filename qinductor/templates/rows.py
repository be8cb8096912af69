"""The kernels that pass over rows, and their candidate tiles."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from qinductor.hardware import Target
from qinductor.ops import prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec
from qinductor.ops.packing import ELEMENTS
from qinductor.ops.recipe import Recipe
from qinductor.templates.template import Template

# 64 values a thread in 16 warps; beyond that a row spills.
MAX_WIDTH = 32768

# `rotate` works on squares of 16 × 16 columns, which must not hold parts of two rows.
MAX_ROTATION = 256
_NARROWEST = {prims.rotate: MAX_ROTATION, prims.unpack: 8}
# On fewer rows a pass waits for memory, so an early load is worth more than a second program on a processor.
_MANY_ROWS = 1024


def a_program_a_chunk(outer: Any, rows: Any, meta: dict[str, Any], *, cdiv: Any) -> tuple[Any, int, int]:
    return outer * cdiv(rows, meta["BLOCK_M"]) * meta["CHUNKS"], 1, 1


QUANTIZE = Template("quantize", a_program_a_chunk)
MAP_ROWS = Template("map_rows", a_program_a_chunk)


@dataclass(frozen=True)
class RowTile:
    """A program takes ``block_m`` rows as tiles ``block_n`` wide: all of them, or one of ``chunks``."""

    block_m: int
    block_n: int
    num_warps: int
    chunks: int = 1
    defers: bool = False  # as in codegen.py

    def __str__(self) -> str:
        form = "tiles" if self.chunks > 1 else "rows"
        return f"triton {form} {self.block_m}x{self.block_n} warps={self.num_warps}"

    @property
    def spread(self) -> tuple[int, float]:
        """What decides how a row lies among the threads."""
        return self.block_n, self.block_m / self.num_warps

    def constants(self) -> dict[str, Any]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "CHUNKS": self.chunks,
            "DEFERS": self.defers,
            "num_warps": self.num_warps,
            "num_stages": 1,
        }


def storage_for(target: Target, dtype: torch.dtype) -> torch.dtype:
    """Codes that the card cannot convert to are put together bit by bit, and stored as bytes."""
    return dtype if target.multiplies(dtype) else torch.uint8


def spec_constants(target: Target, dtype: torch.dtype, spec: QuantSpec, width: int) -> dict[str, Any]:
    element = next(element for element in ELEMENTS.values() if element.dtype == dtype)
    return {
        "BY_HAND": storage_for(target, dtype) == torch.uint8,
        **dict(zip(("BITS", "MANTISSA", "BIAS"), element, strict=False)),
        "SIGNED_ZERO": dtype != torch.float8_e4m3fnuz,
        "TIES": spec.ties,
        "GROUP": shared_columns(spec, width) % width,
        "SCALE_MANTISSA": spec.mantissa,
        "WIDENED": spec.widened,
        "DIVISOR": spec.divisor,
        "AMAX_OF_ZEROS": spec.amax_of_zeros,
        "OFFSET": spec.offset,
        "FLOOR": spec.floor,
        "EXPONENT_SHIFT": spec.exponent_shift,
        "LEAST_EXPONENT": spec.least_exponent,
        "CLAMPS": spec.mantissa < 23 or spec.divisor > min(spec.high, -spec.low),
        "LOW": spec.low,
        "HIGH": spec.high,
    }


def shared_columns(spec: QuantSpec | None, width: int) -> int:
    """How many neighbouring columns share a scale."""
    return min(spec.group or width, width) if spec else 1


def held_columns(recipe: Recipe, spec: QuantSpec | None, width: int) -> int:
    """How many neighbouring columns one program must hold."""
    return (
        width if any(call.prim.whole_row for call in recipes.calls(recipe)) else shared_columns(spec, width)
    )


def has_sums(recipe: Recipe) -> bool:
    """Whether it adds up its rows, in an order that follows from how they are spread over the threads."""
    return any(call.prim in (prims.layer_norm, prims.rms_norm) for call in recipes.calls(recipe))


def candidates(
    target: Target, recipe: Recipe, spec: QuantSpec | None, rows: int, width: int
) -> list[RowTile]:
    """Tiles for ``rows`` neighbouring rows. All give the same bits: a sum's last one can flip a code."""
    tiles = _tiles(target, recipe, spec, rows, width)
    if not has_sums(recipe):
        return tiles
    # Each warp repeats the work of a sum, and waits for all the others.
    best = min(tiles, key=lambda tile: abs(tile.num_warps - 4))
    alike = [tile for tile in tiles if tile.spread == best.spread]
    return [replace(tile, defers=rows >= _MANY_ROWS and width > tile.block_n) for tile in alike]


def _tiles(target: Target, recipe: Recipe, spec: QuantSpec | None, rows: int, width: int) -> list[RowTile]:
    """Each thread loads 8 columns at a time: 16 bytes of bfloat16."""
    least = (_NARROWEST.get(call.prim, 2) for call in recipes.calls(recipe))
    narrowest = max(2, *least, shared_columns(spec, width) % width)
    per_warp = 8 * target.warp_size
    if held_columns(recipe, spec, width) < width:
        return list(dict.fromkeys(_chunk(target, loads, narrowest, width) for loads in (2, 4, 1)))
    if width <= per_warp:
        block_n = max(next_power_of_two(width), narrowest)
        sizes = ((4 * per_warp // block_n, 1), (16 * per_warp // block_n, 4))
        return list(dict.fromkeys(RowTile(min(m, next_power_of_two(rows)), block_n, w) for m, w in sizes))
    # From 16 to 64 values a thread: enough loads in flight, and no spills.
    warps = [w for w in (1, 2, 4, 8, 16) if 16 <= width / (w * target.warp_size) <= 64] or [1]
    return [RowTile(1, max(per_warp * w, narrowest), w) for w in warps[-2:]]


def _chunk(target: Target, loads: int, narrowest: int, width: int) -> RowTile:
    """Four warps whose threads each load from an operand ``loads`` times; more warps for a long group."""
    values = 4 * target.warp_size * 8 * loads
    block_n = max(min(next_power_of_two(width), values, 2048), narrowest)
    warps = min(4 * max(block_n // values, 1), 16)
    return RowTile(max(values // block_n, 1), block_n, warps, -(-width // block_n))


def next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
