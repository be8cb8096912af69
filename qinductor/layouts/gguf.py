"""The types of GGUF files. A weight's codes are the very blocks of its file.

They are not registered, and so are no schemes.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qinductor.layouts.base import Layout, Parts
from qinductor.layouts.rounding import Rounding
from qinductor.ops import blocks
from qinductor.ops.blocks import Block, Field, Numbers
from qinductor.ops.packing import Packing

PREFIX = "gguf_"
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _six_bits(start: int, shift: int) -> tuple[Field, ...]:
    """Eight numbers. The later four keep their top bits above the earlier four."""
    return (
        Field(start, 6, 4, half=0),
        Field(12, 4, 4, shift=shift, half=1),
        Field(start, 2, 4, lower=4, shift=6, half=1),
    )


_FLOAT, _NEXT_FLOAT = Numbers(0), Numbers(2)
_SCALES_AND_MINIMA = Numbers(0, _six_bits(4, 0)), Numbers(2, _six_bits(8, 4), sign=-1)
_OF_Q2_K = Numbers(80, (Field(0, 4, 16),)), Numbers(82, (Field(0, 4, 16, shift=4),), sign=-1)
_OF_Q3_K = Numbers(108, (Field(96, 4, 8), Field(104, 2, 4, lower=4)), bias=32)
_OF_IQ4_XS = Numbers(0, (Field(4, 4, 1), Field(2, 2, 1, lower=4)), bias=32)

# By GGUF's names: the codes' type, the columns that share a scale, and the block.
_FORMS = {
    "Q8_0": ("int8", 32, Block(32, 34, (Field(2, 8, 32),), _FLOAT)),
    "Q4_0": ("int4", 32, Block(32, 18, (Field(2, 4, 16),), _FLOAT)),
    "Q4_1": ("uint4", 32, Block(32, 20, (Field(4, 4, 16),), _FLOAT, _NEXT_FLOAT)),
    "Q5_0": ("int5", 32, Block(32, 22, (Field(6, 4, 16), Field(2, 1, 1, lower=4)), _FLOAT)),
    "Q5_1": ("uint5", 32, Block(32, 24, (Field(8, 4, 16), Field(4, 1, 1, lower=4)), _FLOAT, _NEXT_FLOAT)),
    "Q2_K": ("uint2", 16, Block(256, 84, (Field(16, 2, 32),), *_OF_Q2_K)),
    "Q3_K": ("int3", 16, Block(256, 110, (Field(32, 2, 32), Field(0, 1, 32, lower=2)), _OF_Q3_K)),
    "Q4_K": ("uint4", 32, Block(256, 144, (Field(16, 4, 32),), *_SCALES_AND_MINIMA)),
    "Q5_K": (
        "uint5",
        32,
        Block(256, 176, (Field(48, 4, 32), Field(16, 1, 32, lower=4)), *_SCALES_AND_MINIMA),
    ),
    "Q6_K": (
        "int6",
        16,
        Block(256, 210, (Field(0, 4, 64), Field(128, 2, 32, lower=4)), Numbers(208, (Field(192, 8, 16),))),
    ),
    "IQ4_NL": ("uint4", 32, Block(32, 18, (Field(2, 4, 16),), _FLOAT)),
    "IQ4_XS": ("uint4", 32, Block(256, 136, (Field(8, 4, 16),), _OF_IQ4_XS)),
}


@dataclass(frozen=True)
class Gguf(Layout):
    @property
    def block(self) -> Block:
        return _FORMS[self.name.removeprefix(PREFIX).upper()][2]

    def packing(self, width: int) -> Packing:
        return replace(super().packing(width), block=blocks.as_literal(self.block))

    def part_types(self, n: int, k: int) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        types = super().part_types(n, k) | {
            "codes": ((n, k // self.block.columns * self.block.size), torch.uint8)
        }
        return {name: kind for name, kind in types.items() if name not in ("group_scales", "offsets")}

    def parts_of(self, rows: Tensor) -> dict[str, Tensor]:
        """For rows of blocks, as bytes."""
        table = {"table": rows.new_tensor(self.levels, dtype=torch.float32)} if self.levels else {}
        return {"codes": rows, "scales": rows.new_ones(len(rows), dtype=torch.float32), **table}

    def numbers_among_codes(self, parts: Parts) -> list[Tensor]:
        block = self.block
        return [
            numbers.steps(block.split(parts["codes"])) for numbers in (block.scales, block.offsets) if numbers
        ]

    def encode(self, rows: Tensor, amax: Tensor | None, rounding: Rounding) -> dict[str, Tensor]:
        block = self.block
        groups = rows.unflatten(1, (-1, block.columns // self.group, self.group))
        stored = rows.new_zeros((*groups.shape[:2], block.size), dtype=torch.uint8)
        if block.offsets:
            groups = groups - block.offsets.write(stored, groups.amin(3))[..., None]
        largest = self.levels[-1] if self.levels else self.codes.largest
        scales = block.scales.write(stored, groups.abs().amax(3) * (1 + 2.0**-10) / largest)[..., None]
        parts = self.parts_of(stored.flatten(1))
        levels = torch.where(scales > 0, groups / scales, 0).flatten(2)
        codes = (
            rounding.to_indices(levels, parts["table"])
            if self.levels
            else rounding.to_codes(levels, self.codes)
        )
        blocks.write(stored, block.codes, codes)
        return parts


TYPES = {
    name: Gguf(
        PREFIX + name.lower(),
        element,
        group=group,
        group_scale="float16",
        offsets=bool(block.offsets),
        levels=_NONLINEAR if name.startswith("IQ") else (),
    )
    for name, (element, group, block) in _FORMS.items()
}
