"""How floats become codes and scales. The Triton device functions are in ``templates/device/codes.py``."""

import json
import struct
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops import prims
from qinductor.ops.packing import spread

# An all-zero row gets this scale, whose reciprocal is still finite.
SMALLEST_SCALE = 1e-30
SMALLEST_NORMAL = 2.0**-126

# As a type of codes this stands for pairs of e2m1 codes, the even column in the low nibble.
FP4 = torch.uint8
EIGHT_BIT = (torch.int8, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)

# Halfway between e2m1's magnitudes: 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


def largest_code(dtype: torch.dtype) -> float:
    if dtype == FP4:
        return 6.0
    return torch.finfo(dtype).max if dtype.is_floating_point else float(torch.iinfo(dtype).max)


@dataclass(frozen=True)
class QuantSpec:
    """``scale = max(amax / divisor + offset, floor)`` and ``code = round(clamp(x / scale, low, high))``.

    A NaN or an infinity ends up in the scale, and a scale of zero gives codes of zero.
    """

    low: float
    high: float
    divisor: float
    offset: float = 0.0
    floor: float = SMALLEST_SCALE
    # The columns that share a scale, a power of two; 0 for the whole row. The last group may be short.
    group: int = 0
    # With 7 or 10 bits of mantissa the scale is rounded to bfloat16 or float16 before the floor applies.
    # With 3 it is rounded to e4m3 after the floor, and stored as that byte.
    # With none it is e8m0: rounded down to a power of two, and stored as a byte, the exponent plus 127.
    mantissa: int = 23
    # Which way an e2m1 magnitude goes from a midpoint: -1 down, 1 up, 0 to the even code like other types.
    ties: int = 0
    # What stands for the amax of a group of zeros, which some specs give a scale of 1.
    amax_of_zeros: float = 0.0
    # Whether an e8m0 scale is stored as a float32 instead.
    widened: bool = False

    @classmethod
    def filling(cls, dtype: torch.dtype, **changes: Any) -> "QuantSpec":
        """The spec that gives the largest magnitude the largest code."""
        limit = largest_code(dtype)
        return replace(cls(-limit, limit, limit), **changes)

    @classmethod
    def shifting(cls, dtype: torch.dtype, **changes: Any) -> "QuantSpec":
        """The spec whose scale is the least power of two that leaves every value below the largest code."""
        return cls.filling(dtype, divisor=largest_code(dtype) / 2, mantissa=0, **changes)

    @classmethod
    def saturating(cls, dtype: torch.dtype) -> "QuantSpec":
        """The spec whose scale is 1, for values that are scaled already."""
        return cls.filling(dtype, divisor=2.0**100, floor=1.0)

    @classmethod
    def parse(cls, text: str, dtype: torch.dtype) -> "QuantSpec":
        return cls(**json.loads(text)) if text else cls.filling(dtype)

    @property
    def text(self) -> str:
        """The spec as an argument of an op."""
        return json.dumps(asdict(self))

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.float32 if self.mantissa > 3 or self.widened else torch.uint8

    @property
    def exponent_shift(self) -> int:
        """Added to a float's bits, it borrows from the exponent just where dividing by ``divisor`` would."""
        return to_bits(1.0) - to_bits(self.divisor)

    @property
    def least_exponent(self) -> int:
        return to_bits(self.floor) >> 23

    def widths(self, width: int, dtype: torch.dtype) -> tuple[int, int]:
        """The length of a row of codes and of a row of scales."""
        return width // 2 if dtype == FP4 else width, -(-width // self.group) if self.group else 1


def to_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def from_bits(bits: int) -> float:
    return struct.unpack("<f", bits.to_bytes(4, "little"))[0]


def quantize(x: Tensor, dtype: torch.dtype, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """The codes and scales of a float32 ``x``."""
    width = x.shape[-1]
    group = min(spec.group or width, width)
    groups = (F.pad(x, (0, -width % group)) if width % group else x).unflatten(-1, (-1, group))
    scales, reciprocals = scales_for(groups.abs().amax(-1), spec)
    scaled = x * spread(reciprocals, group, width)
    codes = round_to_codes(scaled, dtype, spec)
    return (codes[..., 0::2] | codes[..., 1::2] << 4 if dtype == FP4 else codes).contiguous(), scales


def scales_for(amax: Tensor, spec: QuantSpec) -> tuple[Tensor, Tensor]:
    """The scales as they are stored, and their reciprocals."""
    if spec.amax_of_zeros:
        amax = torch.where(amax == 0, spec.amax_of_zeros, amax)
    if not spec.mantissa:
        exponents = ((amax.view(torch.int32) + spec.exponent_shift) >> 23).clamp(min=spec.least_exponent)
        reciprocals = ((254 - exponents) << 23).view(torch.float32)
        exponents = torch.where(amax < torch.inf, exponents, 255)
        return (exponents << 23).view(torch.float32) if spec.widened else exponents.to(
            torch.uint8
        ), reciprocals
    if spec.mantissa == 3:
        scales = (amax / spec.divisor).clamp(spec.floor, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return scales, scales.view(torch.float8_e4m3fn).float().reciprocal()
    scales = prims.rounded(amax / spec.divisor + spec.offset, mantissa=spec.mantissa).clamp(min=spec.floor)
    return scales, scales.clamp(min=SMALLEST_NORMAL).reciprocal()


def round_to_codes(scaled: Tensor, dtype: torch.dtype, spec: QuantSpec) -> Tensor:
    """FP4 codes are not yet packed in pairs."""
    scaled = scaled.clamp(spec.low, spec.high)
    if dtype != FP4:
        return (scaled if dtype.is_floating_point else scaled.round()).to(dtype)
    codes, magnitudes = (scaled.view(torch.int32) < 0) * 8, scaled.abs()
    for below, midpoint in enumerate(E2M1_MIDPOINTS):
        rounds_up = spec.ties > 0 if spec.ties else below % 2
        codes = codes + (magnitudes >= midpoint if rounds_up else magnitudes > midpoint)
    return codes.to(FP4)
