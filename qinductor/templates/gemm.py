"""The scaled GEMM's kernels, and the tiles worth timing.

On NVIDIA cards no tile here may run out of registers. That is more than a matter of speed: ptxas 12.8
computed a wrong shared-memory address in a kernel that spilled 2 KB, and the autotuner checks no results.

No kernel uses `warp_specialize`. With it, Triton 3.6 leaves barriers that it never invalidates where the
weights are then loaded, and a few sums come out wrong when the GPU switches between processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from qinductor.hardware import Target
from qinductor.ops.fused import BLOCK, FEW_ROWS, MICROSCALED_BLOCK_K
from qinductor.reporting import QinductorError
from qinductor.templates.template import Template
from qinductor.templates.tiles import Pin, Tile

# Up to this many rows, the tiles are short and many, to keep every processor reading weights.
SMALL_M = 64
# Up to each of these, dynamic rows have a kernel of their own if the usual tiles would leave processors idle.
_MIDDLE_ROWS = (128, 256, 512, 1024)


def a_program_a_tile(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any) -> tuple[Any, int, int]:
    return cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"]), 1, 1


def resident_programs(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any, min: Any) -> tuple[Any, int, int]:
    return min(a_program_a_tile(m, n, meta, cdiv=cdiv)[0], meta["PROGRAMS"]), 1, 1


def a_program_a_tile_of_a_group(m: Any, groups: Any, meta: dict[str, Any], *, cdiv: Any, min: Any) -> Any:
    """Each group may end in a short tile, and no tile is empty."""
    return min(cdiv(m, meta["BLOCK_M"]) + groups, m) * cdiv(meta["N"], meta["BLOCK_N"]), 1, 1


GROUPED = Template("gemm_grouped", a_program_a_tile_of_a_group, "grouped")
PORTABLE = Template("gemm", a_program_a_tile, "portable")
PERSISTENT = Template("gemm_tma", resident_programs, "tma")
UNPACKING = Template("gemm_unpack", a_program_a_tile, "unpacking")
MICROSCALED = Template("gemm_microscaled", a_program_a_tile, "microscaled")
EPILOGUE = Template("epilogue", a_program_a_tile)

EPILOGUE_TILE = {"BLOCK_M": 4, "BLOCK_N": 1024, "num_warps": 4, "num_stages": 1}

_HOPPER = (
    Tile(128, 256, 128, num_warps=8, num_stages=3),
    # Triton 3.6 waits for every INT8 wgmma. Two of these fit on an SM, and use its tensor cores in turn.
    Tile(128, 128, 128, num_warps=4, num_stages=3),
)
# Three of these fit on an SM, and hide each other's ends when the sums are short.
_HOPPER_GROUPS = Tile(64, 128, 128, num_warps=4, num_stages=3)
_MANY_ROWS = (
    Tile(128, 256, 64, num_warps=8, num_stages=3),
    Tile(128, 128, 64, num_warps=4, num_stages=4),
    Tile(128, 128, 128, num_warps=8, num_stages=3),
    Tile(64, 128, 64, num_warps=4, num_stages=3),
)
# RDNA's loads wait in registers, and its matrix instructions take more of them. These do not spill.
_RDNA = (
    Tile(128, 256, 32, num_warps=8, num_stages=2),
    Tile(128, 128, 64, num_warps=8, num_stages=2),
    Tile(128, 64, 64, num_warps=4, num_stages=2),
)
_RDNA_FEW_ROWS = (Tile(16, 64, 32, num_warps=4, num_stages=2), Tile(32, 64, 32, num_warps=8, num_stages=2))
_RDNA_UNALIGNED = (Tile(32, 64, 32, num_warps=8, num_stages=2),)
_PROMOTED = (
    Tile(128, 128, 128, num_warps=8, num_stages=3),
    Tile(64, 128, 128, num_warps=4, num_stages=3),
)
# On an H100 these read the weights of a Llama-3-8B layer as fast as a matrix-vector kernel or split sums did.
_FEW_ROWS = (
    Tile(16, 32, 256, num_warps=4, num_stages=6),
    Tile(16, 32, 512, num_warps=4, num_stages=4),
    Tile(16, 32, 128, num_warps=4, num_stages=6),
)
_DOZENS_OF_ROWS = (_FEW_ROWS[0], Tile(64, 64, 128, num_warps=4, num_stages=4), _FEW_ROWS[2])
# For a product that the usual tiles cut into too few. Each is deep, to keep many loads in flight, and two
# fit on an H100's SM.
_SMALL = (
    Tile(16, 16, 512, num_warps=2, num_stages=4),
    Tile(32, 32, 256, num_warps=4, num_stages=5),
    Tile(64, 32, 256, num_warps=4, num_stages=4),
    Tile(64, 64, 256, num_warps=4, num_stages=3),
    Tile(64, 128, 128, num_warps=4, num_stages=4),
)
_SHORTEST_DEEP_SUM = 512

_UNPACKING_A_ROW = (
    Tile(1, 8, 1024, num_warps=4, num_stages=1),
    Tile(1, 4, 2048, num_warps=2, num_stages=1),
)
_UNPACKING = (
    Tile(16, 32, 256, num_warps=2, num_stages=3),
    Tile(16, 32, 128, num_warps=2, num_stages=4),
)
_MICROSCALED = Tile(128, 128, MICROSCALED_BLOCK_K, num_warps=8, num_stages=3)

# Unaligned rows are loaded a byte at a time, each through a pointer of its own.
_UNALIGNED = (
    Tile(64, 64, 32, num_warps=4, num_stages=2),
    Tile(64, 128, 32, num_warps=8, num_stages=2),
)

_MAX_TMA_BOX = 256
_BOOKKEEPING_BYTES = 1536  # barriers, and the scales on their way between layouts
# The epilogue works on this many of a thread's sums at a time; with more, its own operands spill.
_EPILOGUE_VALUES = 32


@dataclass(frozen=True)
class Problem:
    m: int  # if it is dynamic, the number that the kernel is chosen for
    n: int
    k: int
    output: torch.dtype
    promoted: bool = False  # whether the sums need a second set of registers
    residual_bytes: int = 0  # the size of an element that the epilogue loads for each output
    x_bytes: int = 1  # more if it is weight-only
    blocks: bool = False  # whether the sums are scaled after each block of weights
    packed: bool = False  # whether the weights have a packing
    starts: tuple[int, ...] = ()  # the first rows of a stack's further weights

    @property
    def aligned(self) -> bool:
        """Whether every row of the operands and of the output starts on a 16-byte boundary."""
        return self.k % 16 == 0 and self.n % 8 == 0


@dataclass(frozen=True)
class Config:
    """A kernel of a GEMM or a convolution: the template, and the constants that are tuned."""

    template: Template
    tile: Tile
    parts: int  # the epilogue takes a tile in this many ranges of columns
    programs: int = 0  # of a persistent kernel, which loads by TMA
    box: tuple[int, ...] = ()  # the pixels of a convolution's tile, if TMA loads them

    def __str__(self) -> str:
        box = f" box={'x'.join(map(str, self.box))}" if self.box else ""
        return f"triton {self.template.label}{box} {self.tile}"

    def constants(self) -> dict[str, int]:
        tile = self.tile
        return {
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "BLOCK_K": tile.block_k,
            "GROUP_M": tile.group_size_m,
            "PARTS": self.parts,
            "PROGRAMS": self.programs,
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
        }


def candidates(target: Target, problem: Problem, pin: Pin) -> list[Config]:
    """The kernels to time. A tile has one kernel, so pinning a winner's tile gives that winner."""
    if problem.packed and problem.x_bytes == 1:
        return [Config(MICROSCALED, _MICROSCALED, _parts(target, _MICROSCALED))]
    if problem.packed:
        tiles = {1: _UNPACKING_A_ROW, 2: (_UNPACKING_A_ROW[0], *_UNPACKING)}.get(problem.m, _UNPACKING)
        fitting = (tile for tile in tiles if _unpacking_bytes(problem, tile) <= target.shared_memory)
        return [Config(UNPACKING, tile, 1) for tile in fitting]
    tma = target.has_tma and problem.aligned and problem.m > SMALL_M and problem.x_bytes == 1
    tma &= not problem.starts  # a descriptor has one weight
    found, why = [], None
    small, usual = _small_tiles(target, problem), _tiles_for(target, problem, tma, pin)
    if len(small) > 1 and problem.m > SMALL_M and not pin:
        usual = usual[-1:]  # the larger ones would leave most processors idle
    for tile in dict.fromkeys(map(pin.apply, usual if pin else [*usual, *small])):
        if not (why := why_impossible(target, problem, tile)):
            # A small tile's programs all run at once, and would only wait for their TMA descriptors.
            persists = tma and tile not in small
            found.append((persists and persistent(target, problem, tile)) or portable(target, tile))
    if not found:
        raise QinductorError(f"qinductor: the tile pinned by {pin} is impossible on {target.name}: {why}")
    return found


def grouped_candidates(target: Target, problem: Problem) -> list[Config]:
    """For a problem whose ``m`` is the mean number of rows that an expert gets."""
    if problem.packed:
        tiles = [tile for tile in _UNPACKING if _unpacking_bytes(problem, tile) <= target.shared_memory]
    else:
        # Gathered rows cannot go by TMA, but Hopper's deep tiles suit its matrix instructions anyway.
        usual = _tiles_for(target, problem, target.has_tma, Pin())
        usual = [*usual, _HOPPER_GROUPS] if usual[0] in _HOPPER else usual
        fitting = (tile for tile in usual if not why_impossible(target, problem, tile))
        tiles = [tile for tile in fitting if tile.block_n <= 128 or target.has_tma]  # elsewhere they spill
    return [Config(GROUPED, tile, _parts(target, tile)) for tile in tiles]


def row_limits(target: Target, problem: Problem) -> list[int]:
    """Where the ranges of a dynamic number of rows end, but for the last."""
    middle = (m for m in _MIDDLE_ROWS if problem.x_bytes == 1 and _small_tiles(target, replace(problem, m=m)))
    return [FEW_ROWS, SMALL_M, *middle]


def _small_tiles(target: Target, problem: Problem) -> list[Tile]:
    """The two smallest that are not mostly empty, and of which no processor gets more than two."""
    if not problem.aligned or problem.k < _SHORTEST_DEEP_SUM or target.is_rdna:
        return []
    most_rows = FEW_ROWS if problem.x_bytes > 1 else max(2 * problem.m - 1, FEW_ROWS)
    # Promoted sums are as precise as their tile is shallow.
    tiles = (replace(tile, block_k=BLOCK) if problem.promoted else tile for tile in _SMALL)
    return [
        tile
        for tile in tiles
        if tile.block_m <= most_rows
        and -(-problem.m // tile.block_m) * -(-problem.n // tile.block_n) <= 2 * target.processors
        and not why_impossible(target, problem, tile)
    ][:2]


def _tiles_for(target: Target, problem: Problem, tma: bool, pin: Pin) -> Sequence[Tile]:
    if not problem.aligned:
        return _RDNA_UNALIGNED if target.is_rdna else _UNALIGNED
    if target.is_rdna and problem.m <= SMALL_M and not pin:
        return _RDNA_FEW_ROWS
    # The small-M tiles have so long a K that they would not fit once a pin has widened them.
    if (problem.m <= FEW_ROWS and not pin) or problem.x_bytes > 1:
        return _FEW_ROWS
    if problem.m <= SMALL_M:
        return _DOZENS_OF_ROWS
    if problem.promoted:
        return _PROMOTED
    tiles = _HOPPER if tma else _RDNA if target.is_rdna else _MANY_ROWS
    return [tile for tile in tiles if tile.block_n <= 128 or problem.n > 128]


def _sums_a_thread(target: Target, tile: Tile) -> int:
    return tile.block_m * tile.block_n // (tile.num_warps * target.warp_size)


def _operand_bytes(target: Target, problem: Problem, tile: Tile) -> int:
    # Only Hopper's and Blackwell's matrix instructions read the stage in use from shared memory.
    stages = tile.num_stages if 90 <= target.sm < 120 else max(tile.num_stages - 1, 1)
    stage = (tile.block_m * problem.x_bytes + tile.block_n) * tile.block_k
    return stages * stage + _BOOKKEEPING_BYTES * bool(target.sm)


def _unpacking_bytes(problem: Problem, tile: Tile) -> int:
    """The input's stages, and the weights on their way to the matrix instruction."""
    weights = tile.block_n * 4 if tile.block_m > 1 else 0
    return (tile.block_m * problem.x_bytes * max(tile.num_stages - 1, 1) + weights) * tile.block_k


def why_impossible(target: Target, problem: Problem, tile: Tile) -> str | None:
    if problem.blocks and tile.block_k > BLOCK:
        return f"{tile} is deeper than a block of weights, {BLOCK}"
    threads = tile.num_warps * target.warp_size
    if threads > 1024:
        return f"a program has at most 1024 threads, not {threads}"
    if (sums := _sums_a_thread(target, tile)) >= min(256, 65536 // threads):
        return f"{tile} keeps {sums} sums in each thread, which has too few registers"
    if (needed := _operand_bytes(target, problem, tile)) > target.shared_memory:
        return f"{tile} needs {needed} bytes of shared memory, and there are {target.shared_memory}"
    return None


def _parts(target: Target, tile: Tile) -> int:
    return max(1, min(_sums_a_thread(target, tile) // _EPILOGUE_VALUES, tile.block_n // 16))


def portable(target: Target, tile: Tile) -> Config:
    return Config(PORTABLE, tile, _parts(target, tile))


def persistent(target: Target, problem: Problem, tile: Tile) -> Config | None:
    """Its next tile is loading during the epilogue, which therefore needs shared memory of its own."""
    if (
        max(tile.block_m, tile.block_n, tile.block_k) > _MAX_TMA_BOX
        or tile.num_warps < 4
        or tile.block_m < 64
    ):
        return None
    parts = _parts(target, tile)
    staging = tile.block_m * tile.block_n // parts * (problem.output.itemsize + problem.residual_bytes)
    fit = min(
        target.shared_memory // (_operand_bytes(target, problem, tile) + staging), max(8 // tile.num_warps, 1)
    )
    return Config(PERSISTENT, tile, parts, fit * target.processors) if fit else None
