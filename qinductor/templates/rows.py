"""The kernels that hold whole rows in registers, and their candidate tiles."""

from dataclasses import dataclass
from typing import Any

from qinductor.hardware import Target
from qinductor.templates.template import Template

# 64 values a thread in 16 warps; beyond that a row spills.
MAX_WIDTH = 32768


def _grid(outer: Any, rows: Any, meta: dict[str, Any], *, cdiv: Any) -> tuple[Any, int, int]:
    return outer * cdiv(rows, meta["BLOCK_M"]), 1, 1


QUANTIZE = Template("quantize", _grid)
MAP_ROWS = Template("map_rows", _grid)


@dataclass(frozen=True)
class RowTile:
    """A program takes ``block_m`` rows, each as tiles ``block_n`` wide."""

    block_m: int
    block_n: int
    num_warps: int

    def __str__(self) -> str:
        return f"rows {self.block_m}x{self.block_n} warps={self.num_warps}"

    def constants(self) -> dict[str, int]:
        return {
            "BLOCK_M": self.block_m,
            "BLOCK_N": self.block_n,
            "num_warps": self.num_warps,
            "num_stages": 1,
        }


def candidates(target: Target, rows: int, width: int, *, rotates: bool) -> list[RowTile]:
    """Tiles for ``rows`` neighbouring rows. Each thread loads 8 columns at a time: 16 bytes of bfloat16."""
    per_warp = 8 * target.warp_size
    if width <= per_warp:
        block_n = max(_next_power_of_two(width), 256 if rotates else 2)
        sizes = ((4 * per_warp // block_n, 1), (16 * per_warp // block_n, 4))
        return list(dict.fromkeys(RowTile(min(m, _next_power_of_two(rows)), block_n, w) for m, w in sizes))
    # From 16 to 64 values a thread: enough loads in flight, and no spills.
    warps = [w for w in (1, 2, 4, 8, 16) if 16 <= width / (w * target.warp_size) <= 64] or [1]
    return [RowTile(1, per_warp * w, w) for w in warps[-2:]]


def _next_power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
