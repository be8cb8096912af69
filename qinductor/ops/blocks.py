"""Rows of blocks, each of which holds its own codes, scales and offsets. GGUF's types are such blocks.

``templates/device/blocks.py`` reads them by the same descriptions.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Field(NamedTuple):
    """Where a block keeps some bits of a list of integers. A field of eight bits is signed.

    From byte ``start`` on, each ``run`` of bytes holds as many values at bit ``shift``, and then the next
    ones above those. All but ``start`` and a field of six bits are powers of two, or zero.
    """

    start: int
    bits: int
    run: int
    lower: int = 0  # how many lower bits other fields hold
    shift: int = 0
    half: int = -1  # 0 or 1 if it serves only that half of the list

    def places(self, count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """For each of a list's values: its byte, its lowest bit, and its mask."""
        index = torch.arange(count, dtype=torch.int32, device=device)
        mask = torch.full_like(index, 2**self.bits - 1)
        if self.half >= 0:
            index, mask = index & (count // 2 - 1), mask * (index >> _log2(count // 2) ^ self.half ^ 1)
        # Shifts, because Inductor takes minutes to analyse so many divisions in an index.
        share, runs = 8 // self.bits, index >> _log2(self.run)
        byte = self.start + (runs >> _log2(share)) * self.run + (index & (self.run - 1))
        return byte, (self.shift + (runs & (share - 1)) * self.bits).byte(), mask.byte()


def read(blocks: Tensor, fields: tuple[Field, ...], count: int) -> Tensor:
    """``count`` integers from each block."""
    pieces = []
    for field in fields:
        byte, shift, mask = field.places(count, blocks.device)
        piece = (blocks.index_select(-1, byte) >> shift & mask) << field.lower
        pieces.append(piece.view(torch.int8) if field.bits == 8 else piece)
    return sum(pieces[1:], pieces[0])


def write(blocks: Tensor, fields: tuple[Field, ...], values: Tensor) -> None:
    """Into bits that are still zero."""
    for field in fields:
        byte, shift, mask = field.places(values.shape[-1], blocks.device)
        blocks.index_add_(-1, byte.long(), (values.int() >> field.lower & mask).byte() << shift)


class Numbers(NamedTuple):
    """A block's scales or offsets: a float16, and perhaps how many of it each group has."""

    step: int  # its first byte
    counts: tuple[Field, ...] = ()
    bias: int = 0  # of the counts
    sign: int = 1

    def steps(self, blocks: Tensor) -> Tensor:
        low, high = (blocks[..., self.step + at, None].short() for at in (0, 1))
        return (low | high << 8).view(torch.float16).float()

    def read(self, blocks: Tensor, groups: int) -> Tensor:
        steps = self.steps(blocks) * self.sign
        return steps * (read(blocks, self.counts, groups).float() - self.bias) if self.counts else steps

    def write(self, blocks: Tensor, numbers: Tensor) -> Tensor:
        """Returns them as they are stored. Counted ones are rounded away from zero, and have one sign.

        As in the format itself, a step beyond the range of float16 becomes zero or infinite.
        """
        step = numbers = numbers * self.sign
        if self.counts:
            bits = max(field.lower + min(field.bits, 7) for field in self.counts)
            numbers, most = numbers.clamp(min=0), 2**bits - 1 - self.bias
            # Even the least steps of float16 must reach the largest number.
            step = (numbers.amax(-1, keepdim=True) * (1 + 2.0**-10) / most + 2.0**-24).half()
            write(blocks, self.counts, (numbers / step).ceil() + self.bias)
        blocks[..., self.step : self.step + 2] = step.half().view(torch.uint8)
        return self.read(blocks, numbers.shape[-1])


class Block(NamedTuple):
    columns: int
    size: int  # in bytes, an even number
    codes: tuple[Field, ...]
    scales: Numbers
    offsets: Numbers | tuple[()] = ()

    @classmethod
    def of(cls, plain: tuple[Any, ...]) -> "Block":
        def fields(plain: Any) -> tuple[Field, ...]:
            return tuple(Field(*field) for field in plain)

        columns, size, codes, *numbers = plain
        rest = (x and Numbers(x[0], fields(x[1]), *x[2:]) for x in numbers)
        return cls(columns, size, fields(codes), *rest)

    def split(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, (-1, self.size))


def as_literal(value: Any) -> Any:
    """With plain tuples for all its sequences, so that its text can stand in a kernel."""
    return tuple(map(as_literal, value)) if isinstance(value, list | tuple) else value


def _log2(power: int) -> int:
    return power.bit_length() - 1
