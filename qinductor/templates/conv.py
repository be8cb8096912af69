"""The convolution's kernels, which are implicit GEMMs, and the tiles worth timing."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qinductor.hardware import Target
from qinductor.ops.packing import round_up
from qinductor.ops.window import Window
from qinductor.templates import gemm
from qinductor.templates.template import Template
from qinductor.templates.tiles import Tile

GATHERING = Template("conv", gemm.a_program_a_tile, "gathering")
BOXED = Template("conv_tma", gemm.resident_programs, "tma")

# On an H100 one of these was within 5% of the best of about twenty tiles, on five layers of a VAE and SDXL.
_BOXES = (
    Tile(256, 128, 128, num_warps=8, num_stages=3),
    Tile(128, 128, 128, num_warps=4, num_stages=3),
    Tile(128, 128, 128, num_warps=8, num_stages=4),
)
_GATHERED = (Tile(128, 128, 128, num_warps=4, num_stages=3), Tile(64, 128, 128, num_warps=4, num_stages=3))
# Outside Hopper the operands pass through registers too, so a thread can keep half as many sums.
_HALF_THE_SUMS = (
    Tile(128, 128, 128, num_warps=8, num_stages=3),
    Tile(64, 128, 64, num_warps=4, num_stages=3),
)
# RDNA's loads wait in registers as well, for each stage.
_RDNA = (Tile(128, 128, 32, num_warps=8, num_stages=2), Tile(128, 64, 32, num_warps=4, num_stages=2))
# For an image too small to give each processor a larger tile.
_SMALL = Tile(64, 64, 128, num_warps=4, num_stages=4)
_UNALIGNED = (Tile(64, 64, 32, num_warps=4, num_stages=2),)


@dataclass(frozen=True)
class Problem:
    """``product`` is the GEMM of one group."""

    product: gemm.Problem
    window: Window
    pixels: tuple[int, ...]  # the output's batch and pixels, as in the call that is being compiled

    @property
    def channels(self) -> int:
        return self.product.k // math.prod(self.window.taps)

    @property
    def aligned(self) -> bool:
        return self.product.aligned and self.channels % 16 == 0

    @property
    def fits_boxes(self) -> bool:
        return self.aligned and {*self.window.stride, self.window.groups} == {1}


def part_box(config: gemm.Config) -> tuple[int, ...]:
    """The pixels that the epilogue takes at a time: a slice of the box's outer dimensions."""
    sides, left = [], config.parts
    for side in config.box:
        sides.append(max(side // left, 1))
        left = max(left // side, 1)
    return tuple(sides)


def call_sizes(config: gemm.Config, pixels: Sequence[Any], outputs: int, groups: int) -> list[Any]:
    """The rows and columns that the tiles cover."""
    rows = math.prod(map(round_up, pixels, config.box or [1] * len(pixels)))
    return [rows, round_up(outputs // groups, config.tile.block_n) * groups]


def candidates(target: Target, problem: Problem) -> Iterator[gemm.Config]:
    for tile in dict.fromkeys(_fitted(tile, problem) for tile in _tiles_for(target, problem)):
        if gemm.why_impossible(target, problem.product, tile):
            continue
        if config := target.has_tma and problem.fits_boxes and gemm.persistent(target, problem.product, tile):
            yield replace(config, template=BOXED, box=_box(problem.pixels, tile.block_m))
        else:
            yield replace(gemm.portable(target, tile), template=GATHERING)


def _tiles_for(target: Target, problem: Problem) -> Sequence[Tile]:
    if not problem.aligned:
        return _UNALIGNED
    if target.is_rdna:
        return _RDNA
    tiles: Sequence[Tile] = _BOXES if problem.fits_boxes else _GATHERED
    if problem.product.promoted or not target.has_tma:
        tiles = _HALF_THE_SUMS
    outputs = problem.product.m * problem.product.n * problem.window.groups
    return [*tiles[1:], _SMALL] if outputs < 64 * 128 * target.processors else tiles


def _fitted(tile: Tile, problem: Problem) -> Tile:
    """No wider than the outputs need, and so shallow that at most an eighth of a tap's sum is filling."""
    block_n, block_k, stages = tile.block_n, tile.block_k, tile.num_stages
    while block_n > 64 and block_n >= 2 * problem.product.n:
        block_n //= 2
    while block_k > 32 and 8 * round_up(problem.channels, block_k) > 9 * problem.channels:
        block_k, stages = block_k // 2, stages + 2
    return replace(tile, block_n=block_n, block_k=block_k, num_stages=stages)


def _box(pixels: Sequence[int], rows: int) -> tuple[int, ...]:
    """The box of so many pixels of which the fewest cover the output. Among equals, the squarest."""
    sides = [1 << power for power in range(rows.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=len(pixels)) if math.prod(box) == rows)
    return min(boxes, key=lambda box: (math.prod(map(round_up, pixels, box)), box[0], max(box), box))
