"""How rows of codes lie in bytes, and what they stand for. ``templates/device/packing.py`` is the kernel.

Codes of eight bits are a byte each. Narrower ones are cut into planes of 4, 2 and 1 bits, the lowest bits
first, and a row holds its planes one after the other. Within a byte the first column has the lowest bits.
A packing with a ``block`` has rows as in ``blocks.py`` instead.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops import blocks

# Packed rows are padded to a multiple of this many codes, so that every plane starts on a 32-bit word.
ROW_MULTIPLE = 32


class Element(NamedTuple):
    """A type of codes. Without a mantissa they are integers, and stand for ``code - bias``."""

    bits: int
    mantissa: int
    bias: int
    largest: float
    dtype: torch.dtype = torch.uint8


ELEMENTS = {
    "e2m1": Element(4, 1, 1, 6.0),
    "e4m3": Element(8, 3, 7, 448.0, torch.float8_e4m3fn),
    "e4m3fnuz": Element(8, 3, 8, 240.0, torch.float8_e4m3fnuz),
    "e5m2": Element(8, 2, 15, 57344.0, torch.float8_e5m2),
    "int8": Element(8, 0, 0, 127.0, torch.int8),
    **{f"int{bits}": Element(bits, 0, 2 ** (bits - 1), 2.0 ** (bits - 1) - 1) for bits in range(2, 8)},
    **{f"uint{bits}": Element(bits, 0, 0, 2.0**bits - 1) for bits in range(1, 9)},
}


@dataclass(frozen=True)
class Packing:
    """``value = level * group_scale``, perhaps rounded to an INT8, plus the group's offset."""

    width: int
    bits: int
    mantissa: int
    bias: int
    group: int = 0
    # Group scales are e8m0 bytes (0), e4m3 bytes (3), or else floats.
    scale_mantissa: int = 23
    rounds: bool = False
    block: tuple[Any, ...] = ()  # a `Block`, as a literal

    @classmethod
    def parse(cls, text: str) -> "Packing":
        return cls(**{name: blocks.as_literal(value) for name, value in json.loads(text).items()})

    @property
    def text(self) -> str:
        """The packing as an argument of an op."""
        return json.dumps(asdict(self))

    def values(
        self,
        codes: Tensor,
        group_scales: Tensor | None = None,
        offsets: Tensor | None = None,
        table: Tensor | None = None,
    ) -> Tensor:
        """Float32 ``[N, width]``. With a ``table``, a code is the index of its level."""
        if self.block:
            return self._from_blocks(blocks.Block.of(self.block), codes, table)
        values = self.levels(codes, table)
        if group_scales is None:
            return values
        scales = spread(self.scales(group_scales), self.group, self.width)
        if self.rounds:
            values, scales = (values * scales).round().clamp(-127, 127), torch.ones_like(scales[:, :1])
        if offsets is None:
            return values * scales
        return spread(offsets.float(), self.group, self.width).addcmul(values, scales)

    def _from_blocks(self, block: blocks.Block, codes: Tensor, table: Tensor | None) -> Tensor:
        stored, groups = block.split(codes), block.columns // self.group
        fields = blocks.read(stored, block.codes, block.columns).unflatten(2, (groups, self.group))
        values = fields.float() - self.bias if table is None else table[fields.int()]
        values = values * block.scales.read(stored, groups)[..., None]
        if block.offsets:
            values = values + block.offsets.read(stored, groups)[..., None]
        return values.flatten(1)

    def levels(self, codes: Tensor, table: Tensor | None = None) -> Tensor:
        if codes.dtype != torch.uint8:
            return codes.float()
        fields = unpack(codes, self.bits, self.width)
        if table is None and not self.mantissa:
            return fields.float() - self.bias
        if table is None:
            table = _small_floats(self.bits, self.mantissa, self.bias, codes.device)
        return table[fields.int()]

    def scales(self, stored: Tensor) -> Tensor:
        if self.scale_mantissa == 0:
            return (stored.int() << 23).view(torch.float32)
        if self.scale_mantissa == 3:
            return _small_floats(*ELEMENTS["e4m3"][:3], stored.device)[stored.int()]
        return stored.float()


def _small_floats(bits: int, mantissa: int, bias: int, device: torch.device) -> Tensor:
    """The value of each code. Not every card can convert these types, and a NaN's code gives a number."""
    codes = torch.arange(2**bits, dtype=torch.int32, device=device)
    exponent, fraction = (codes & (2 ** (bits - 1) - 1)) >> mantissa, codes & (2**mantissa - 1)
    step = ((exponent.clamp(min=1) + (127 - bias - mantissa)) << 23).view(torch.float32)
    magnitude = torch.where(exponent > 0, fraction + 2**mantissa, fraction) * step
    return torch.where(codes >> (bits - 1) > 0, -magnitude, magnitude)


def spread(scales: Tensor, group: int, length: int, dim: int = -1) -> Tensor:
    """Each scale for every member of its group, or a single scale as it is."""
    if length <= group:
        return scales
    # A shift, because Inductor's CPU code splits a loop whose index is divided. In torch 2.11 it then skips
    # a short last group, and sometimes fails to compile.
    members = torch.arange(length, device=scales.device)
    return scales.index_select(
        dim, members // group if group & (group - 1) else members >> (group.bit_length() - 1)
    )


def round_up(size: int, multiple: int) -> int:
    return (size + multiple - 1) // multiple * multiple


def row_bytes(width: int, bits: int) -> int:
    return width if bits == 8 else -(-width // ROW_MULTIPLE) * ROW_MULTIPLE * bits // 8


def _planes(bits: int) -> list[tuple[int, int]]:
    """Each plane's bits, and how many lower bits come before it."""
    return [(plane, bits & -2 * plane) for plane in (4, 2, 1) if bits & plane]


def pack(fields: Tensor, bits: int) -> Tensor:
    """Rows of unsigned codes, a byte each, as packed rows."""
    if bits == 8:
        return fields
    fields = F.pad(fields, (0, -fields.shape[1] % ROW_MULTIPLE))
    planes = []
    for plane, lower in _planes(bits):
        own, share = (fields >> lower) & (2**plane - 1), 8 // plane
        planes.append(sum(own[:, place::share] << (place * plane) for place in range(share)))
    return torch.cat(planes, dim=1)  # type: ignore[arg-type]


def unpack(codes: Tensor, bits: int, width: int) -> Tensor:
    """The first ``width`` codes of each row, a byte each. The rows may have any padding."""
    if bits == 8:
        return codes
    columns, padded = torch.arange(width, device=codes.device), codes.shape[1] * 8 // bits
    planes = []
    for plane, lower in _planes(bits):
        held = codes.index_select(1, (columns * plane + padded * lower) >> 3)
        planes.append(((held >> (columns * plane & 7).to(torch.uint8)) & (2**plane - 1)) << lower)
    return sum(planes[1:], planes[0])
