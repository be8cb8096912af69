"""The types of GGUF files, whose blocks are taken apart into codes and scales with the same values.

They are not registered, and so are no schemes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from qinductor.layouts.base import Layout
from qinductor.ops import packing

PREFIX = "gguf_"
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True)
class Gguf(Layout):
    has_signed_scales = True


class _Numbers(NamedTuple):
    """A block's scales or offsets: the two bytes of a float16, and perhaps how many of it each group has."""

    step: Tensor
    counts: Tensor | None = None

    def stored(self) -> Tensor:
        steps = self.step.flatten(1)
        if self.counts is None:
            return (steps[:, 0::2].short() | steps[:, 1::2].short() << 8).view(torch.float16)
        return torch.cat([self.counts.flatten(1), steps.view(torch.int8)], 1)


class Type(NamedTuple):
    layout: Gguf
    sizes: tuple[int, ...]  # of a block's fields, in bytes
    take_apart: Callable[..., tuple[Tensor, _Numbers, _Numbers | None]]  # to codes, scales and offsets

    @property
    def columns(self) -> int:
        """Of one block."""
        return packing.STEP_COLUMNS if self.layout.group_scale == "int8" else self.layout.group

    def parts(self, rows: Tensor) -> dict[str, Tensor]:
        """For rows of blocks, as bytes."""
        blocks = rows.unflatten(1, (-1, sum(self.sizes)))
        codes, scales, offsets = self.take_apart(*blocks.split([*self.sizes], 2))
        return {
            "codes": packing.pack(codes.flatten(1), self.layout.codes.bits).contiguous(),
            "scales": rows.new_ones(len(rows), dtype=torch.float32),
            "group_scales": scales.stored(),
            **({"offsets": offsets.stored()} if offsets else {}),
            **({"table": rows.new_tensor(_NONLINEAR, dtype=torch.float32)} if self.layout.levels else {}),
        }


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each ``run`` of bytes holds as many values in its lowest bits, then the next ones above those."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(-1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(-3)


def _five_bits(high: Tensor, low: Tensor, run: int) -> Tensor:
    return _fields(low, 4, max(run, 16)) | _fields(high, 1, run) << 4


def _signed_six_bits(low: Tensor, high: Tensor) -> Tensor:
    return (low | high << 4).to(torch.int8) - 32


def _scales_and_minima(step: Tensor, least: Tensor, packed: Tensor) -> tuple[_Numbers, _Numbers]:
    """Sixteen numbers of six bits. The later four of each kind keep their top bits above the earlier four."""
    early, low = packed[..., :8], _fields(packed[..., 8:], 4, 4)
    both = torch.stack([early & 63, low | early >> 6 << 4], -2).to(torch.int8)
    return _Numbers(step, both[..., :4].flatten(-2)), _Numbers(least, -both[..., 4:].flatten(-2))


def _q2_k(packed: Tensor, codes: Tensor, step: Tensor, least: Tensor) -> tuple[Tensor, _Numbers, _Numbers]:
    scales, minima = (packed & 15).to(torch.int8), (packed >> 4).to(torch.int8)
    return _fields(codes, 2, 32), _Numbers(step, scales), _Numbers(least, -minima)


def _q3_k(high: Tensor, low: Tensor, packed: Tensor, step: Tensor) -> tuple[Tensor, _Numbers, None]:
    counts = _signed_six_bits(_fields(packed[..., :8], 4, 8), _fields(packed[..., 8:], 2, 4))
    return _fields(low, 2, 32) | _fields(high, 1, 32) << 2, _Numbers(step, counts), None


def _q6_k(low: Tensor, high: Tensor, counts: Tensor, step: Tensor) -> tuple[Tensor, _Numbers, None]:
    return _fields(low, 4, 64) | _fields(high, 2, 32) << 4, _Numbers(step, counts.view(torch.int8)), None


def _iq4_xs(step: Tensor, high: Tensor, low: Tensor, codes: Tensor) -> tuple[Tensor, _Numbers, None]:
    return (
        _fields(codes, 4, 16),
        _Numbers(step, _signed_six_bits(_fields(low, 4, 1), _fields(high, 2, 1))),
        None,
    )


def _layout(name: str, element: str, group: int = 32) -> Gguf:
    levels = _NONLINEAR if name.startswith("iq") else ()
    scale = "int8" if name.endswith(("_k", "_xs")) else "float16"
    offsets = element.startswith("uint") and not levels
    return Gguf(PREFIX + name, element, group=group, group_scale=scale, offsets=offsets, levels=levels)


# By GGUF's names. In the lambdas, `d` is a block's scale, `m` its minimum, and `h` and `q` hold its codes.
TYPES = {
    kind.layout.name.removeprefix(PREFIX).upper(): kind
    for kind in (
        Type(_layout("q8_0", "int8"), (2, 32), lambda d, q: (q.view(torch.int8), _Numbers(d), None)),
        Type(_layout("q4_0", "int4"), (2, 16), lambda d, q: (_fields(q, 4, 16), _Numbers(d), None)),
        Type(_layout("iq4_nl", "uint4"), (2, 16), lambda d, q: (_fields(q, 4, 16), _Numbers(d), None)),
        Type(
            _layout("q4_1", "uint4"),
            (2, 2, 16),
            lambda d, m, q: (_fields(q, 4, 16), _Numbers(d), _Numbers(m)),
        ),
        Type(_layout("q5_0", "int5"), (2, 4, 16), lambda d, h, q: (_five_bits(h, q, 1), _Numbers(d), None)),
        Type(
            _layout("q5_1", "uint5"),
            (2, 2, 4, 16),
            lambda d, m, h, q: (_five_bits(h, q, 1), _Numbers(d), _Numbers(m)),
        ),
        Type(_layout("q2_k", "uint2", 16), (16, 64, 2, 2), _q2_k),
        Type(_layout("q3_k", "int3", 16), (32, 64, 12, 2), _q3_k),
        Type(
            _layout("q4_k", "uint4"),
            (2, 2, 12, 128),
            lambda d, m, packed, q: (_fields(q, 4, 32), *_scales_and_minima(d, m, packed)),
        ),
        Type(
            _layout("q5_k", "uint5"),
            (2, 2, 12, 32, 128),
            lambda d, m, packed, h, q: (_five_bits(h, q, 32), *_scales_and_minima(d, m, packed)),
        ),
        Type(_layout("q6_k", "int6", 16), (128, 64, 16, 2), _q6_k),
        Type(_layout("iq4_xs", "uint4"), (2, 2, 4, 128), _iq4_xs),
    )
}
