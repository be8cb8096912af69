"""The scaled GEMM's kernels, and the tiles worth timing."""

from dataclasses import dataclass
from typing import Any

import torch

from qinductor.hardware import Target
from qinductor.reporting import QinductorError
from qinductor.templates.template import Template
from qinductor.tiles import Pin, Tile


def _a_program_a_tile(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any) -> tuple[Any, int, int]:
    return cdiv(m, meta["BLOCK_M"]) * cdiv(n, meta["BLOCK_N"]), 1, 1


def _persistent(m: Any, n: Any, meta: dict[str, Any], *, cdiv: Any, min: Any) -> tuple[Any, int, int]:
    return min(_a_program_a_tile(m, n, meta, cdiv=cdiv)[0], meta["PROGRAMS"]), 1, 1


PORTABLE = Template("gemm", _a_program_a_tile)
PERSISTENT = Template("gemm_tma", _persistent)
EPILOGUE = Template("epilogue", _a_program_a_tile)

EPILOGUE_TILE = {"BLOCK_M": 4, "BLOCK_N": 1024, "num_warps": 4, "num_stages": 1}

_HOPPER = (
    Tile(128, 256, 128, num_warps=8, num_stages=3),
    Tile(128, 256, 128, num_warps=8, num_stages=4),
    Tile(128, 128, 128, num_warps=8, num_stages=4),
)
_MANY_ROWS = (
    Tile(128, 256, 64, num_warps=8, num_stages=3),
    Tile(128, 128, 64, num_warps=4, num_stages=4),
    Tile(128, 128, 128, num_warps=8, num_stages=3),
    Tile(64, 128, 64, num_warps=4, num_stages=3),
)
_FEW_ROWS = (
    Tile(64, 64, 128, num_warps=4, num_stages=4),
    Tile(16, 64, 128, num_warps=4, num_stages=4),
)

_BARRIER_BYTES = 1024
_MAX_TMA_BOX = 256


@dataclass(frozen=True)
class Problem:
    m: int  # as in the call that is being compiled, if it is dynamic
    n: int
    k: int
    output: torch.dtype


@dataclass(frozen=True)
class Candidate:
    template: Template
    tile: Tile
    parts: int = 1  # the persistent kernel stores a tile in this many parts, through one buffer

    def __str__(self) -> str:
        return f"triton {'tma' if self.template is PERSISTENT else 'portable'} {self.tile}"

    def constants(self, target: Target) -> dict[str, int]:
        tile = self.tile
        return {
            "BLOCK_M": tile.block_m,
            "BLOCK_N": tile.block_n,
            "BLOCK_K": tile.block_k,
            "GROUP_M": tile.group_size_m,
            "PARTS": self.parts,
            "WS": False,
            "PROGRAMS": target.processors,
            "num_warps": tile.num_warps,
            "num_stages": tile.num_stages,
        }


def candidates(target: Target, problem: Problem, pin: Pin) -> list[Candidate]:
    aligned = problem.k % 16 == 0 and problem.n * problem.output.itemsize % 16 == 0
    tma = target.has_tma and aligned
    tiles = _FEW_ROWS if problem.m <= 64 else _HOPPER if tma else _MANY_ROWS
    tiles = tuple(dict.fromkeys(map(pin.apply, tiles)))
    problems = [_why_impossible(target, tile) for tile in tiles]
    if all(problems):
        raise QinductorError(
            f"qinductor: the tile pinned by {pin} is impossible on {target.name}: {problems[-1]}"
        )
    possible = (tile for tile, why in zip(tiles, problems, strict=True) if not why)
    persistent = tma and problem.m > 64
    return [
        (persistent and _as_persistent(target, problem, tile)) or Candidate(PORTABLE, tile)
        for tile in possible
    ]


def _operand_bytes(target: Target, tile: Tile) -> int:
    # Only Hopper's and Blackwell's matrix instructions read the stage in use from shared memory.
    stages = tile.num_stages if 90 <= target.sm < 120 else max(tile.num_stages - 1, 1)
    return stages * (tile.block_m + tile.block_n) * tile.block_k


def _why_impossible(target: Target, tile: Tile) -> str | None:
    threads = tile.num_warps * target.warp_size
    if threads > 1024:
        return f"a program has at most 1024 threads, not {threads}"
    if (sums := tile.block_m * tile.block_n // threads) > min(255, 65536 // threads - 1):
        return f"{tile} keeps {sums} sums in each thread, which has too few registers"
    if (needed := _operand_bytes(target, tile)) + _BARRIER_BYTES * bool(target.sm) > target.shared_memory:
        return f"{tile} needs {needed} bytes of shared memory, and there are {target.shared_memory}"
    return None


def _as_persistent(target: Target, problem: Problem, tile: Tile) -> Candidate | None:
    """The tile on the persistent kernel, whose output buffer cannot reuse the operands' memory."""
    if (
        max(tile.block_m, tile.block_n, tile.block_k) > _MAX_TMA_BOX
        or tile.num_warps < 4
        or tile.block_m < 64
    ):
        return None
    free = target.shared_memory - _operand_bytes(target, tile) - _BARRIER_BYTES
    output = tile.block_m * tile.block_n * problem.output.itemsize
    parts = next(
        (parts for parts in (1, 2, 4) if output // parts <= free and tile.block_n // parts >= 16), None
    )
    return Candidate(PERSISTENT, tile, parts) if parts else None
