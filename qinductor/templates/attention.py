"""The kernels of attention, and their candidate tiles."""

from dataclasses import dataclass
from typing import Any

from qinductor.hardware import Target
from qinductor.ops.attention import SAMPLE_SHIFT, SAMPLES, TOKENS, padded
from qinductor.templates.rows import RowTile, a_program_a_chunk, next_power_of_two
from qinductor.templates.template import Template

POOL = Template("pool", a_program_a_chunk)
QUANTIZE_BLOCKS = Template("quantize_blocks", a_program_a_chunk)
WEIGH_BLOCKS = Template("weigh_blocks", a_program_a_chunk)
KEEP_BLOCKS = Template("keep_blocks", a_program_a_chunk)
ATTEND = Template("attend", a_program_a_chunk)


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int
    num_warps: int
    num_stages: int
    tma: bool = False

    def __str__(self) -> str:
        form = "tma" if self.tma else "portable"
        return f"triton {form} {self.queries}x{self.keys} warps={self.num_warps} stages={self.num_stages}"

    def constants(self, listed: bool, width: int) -> dict[str, Any]:
        """A program's registers hold the sums of at most 128 of the values' columns."""
        columns = min(padded(width), 128)
        # Triton spends half of a loop's stages on loading the numbers of listed blocks.
        stages = 2 * self.num_stages - 1 if listed else self.num_stages
        sizes = {
            "BLOCK_M": self.queries,
            "BLOCK_K": self.keys,
            "BLOCK_N": columns,
            "CHUNKS": -(-width // columns),
        }
        return sizes | {"TMA": self.tma, "num_warps": self.num_warps, "num_stages": stages}


# Weights are rounded against the largest score so far, so tiles that are timed together take as many keys.
_HOPPER_CODES = (
    AttentionTile(64, 128, 4, 2, tma=True),
    AttentionTile(64, 128, 4, 3, tma=True),
    AttentionTile(64, 128, 4, 2),
)
_HOPPER_FLOATS = (
    AttentionTile(128, 128, 8, 3, tma=True),
    AttentionTile(64, 128, 4, 2, tma=True),
    AttentionTile(128, 128, 8, 2),
)
_PORTABLE = (AttentionTile(128, 64, 8, 2), AttentionTile(64, 64, 4, 2))


def attention_tiles(target: Target, codes: bool, crowded: bool) -> tuple[AttentionTile, ...]:
    """A kernel is ``crowded`` if its heads are wider than 128, or it loads tiles of a mask."""
    if target.is_rdna:  # with more keys or stages it spills
        return (AttentionTile(128, 32 if target.fp8 else 16, 8, 1),)
    if crowded and codes:
        return (AttentionTile(64, 64, 4, 2) if target.has_tma else AttentionTile(128, 32, 8, 2),)
    if crowded:
        return (AttentionTile(64, 32, 4, 2),)
    if not target.has_tma:
        return _PORTABLE
    return _HOPPER_CODES if codes else _HOPPER_FLOATS


def weighing_constants(target: Target, width: int) -> dict[str, Any]:
    samples, warps = (16, 8) if width > 128 or target.is_rdna else (64, 4)
    sizes = {"BLOCK_M": TOKENS, "BLOCK_K": samples, "CHUNKS": 1, "HEAD": padded(width)}
    return sizes | {"SAMPLES": SAMPLES, "SAMPLE_SHIFT": SAMPLE_SHIFT, "num_warps": warps, "num_stages": 2}


def keeping_constants(blocks: int) -> dict[str, Any]:
    """It holds at least 512 blocks, so that a dynamic length needs no other kernel below 65,536 tokens."""
    held = max(512, next_power_of_two(blocks))
    sizes = {"BLOCK_M": 1, "CHUNKS": 1, "HELD": held, "SAMPLES": SAMPLES}
    return sizes | {"num_warps": min(held // 512, 16), "num_stages": 1}


def block_tiles(target: Target, tokens: int, width: int, tables: bool) -> list[RowTile]:
    """For a pass that holds so many tokens. With the ``tables`` of a RoPE, 16 warps would spill."""
    width = padded(width)
    if target.is_rdna:  # 64 values a thread would spill
        return [RowTile(tokens, width, max(tokens * width // (32 * target.warp_size), 1))]
    counts = (tokens * width // (values * target.warp_size) for values in ((64,) if tables else (32, 64)))
    return [RowTile(tokens, width, max(warps, 1)) for warps in counts if warps * target.warp_size <= 512]
