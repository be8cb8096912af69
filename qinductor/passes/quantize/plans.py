"""Operand plans: how a layout's bytes reach the matrix instructions of a device."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

from qinductor.hardware import Target
from qinductor.layouts import Layout
from qinductor.layouts.base import rotation_for
from qinductor.ops import codes, fused
from qinductor.ops.codes import QuantSpec

# The longest row whose sum of INT8 products cannot overflow.
MAX_INT8_SUM = 2**31 // 127**2


class Weights(Enum):
    """What the GEMM multiplies. The last three are written anew on each call, to scratch memory."""

    PLAIN = auto()  # the stored codes
    PACKED = auto()  # the stored bytes, which the GEMM's kernel takes apart
    WIDENED = auto()  # INT8 codes with the very values of the stored ones
    REQUANTIZED = auto()  # 8-bit codes with one scale a row, which are near the stored values
    DECODED = auto()  # floats


class Scaling(Enum):
    """What the input is divided by before its spec applies."""

    NONE = auto()
    STATIC = auto()  # the checkpoint's input scale, if it has one
    BY_ROW = auto()  # what brings a row within the range of e4m3 group scales


@dataclass(frozen=True)
class Input:
    """What becomes of a layer's input. Layers that agree in it share the work."""

    dtype: torch.dtype
    rotation: int
    spec: QuantSpec | None = None  # None if it stays in float
    scaling: Scaling = Scaling.NONE


@dataclass(frozen=True)
class OperandPlan:
    weights: Weights
    input: Input


def weight_only(layout: Layout, target: Target, dtype: torch.dtype, *, few_rows: bool) -> OperandPlan:
    floats = Input(dtype, layout.rotation)
    if layout.is_plain and target.multiplies(layout.codes.dtype):
        return OperandPlan(Weights.PLAIN, floats)
    return OperandPlan(Weights.PACKED if few_rows else Weights.DECODED, floats)


def with_codes(
    layout: Layout, target: Target, width: int, *, static: bool, rotate: bool
) -> OperandPlan | None:
    """The plan in which the input is quantized too. None if the device has no type that is worth it."""
    element = layout.codes
    if element.mantissa and target.fp8:
        return _with_floats(layout, target, target.fp8, width, static)
    if (element.mantissa and element.bits == 8) or width > MAX_INT8_SUM:
        return None
    if not layout.is_plain and target.why_no_templates:
        return None
    weights, rotation = Weights.PLAIN, layout.rotation
    integers = layout.rounds or not (layout.group or layout.levels or element.mantissa)
    if integers and not layout.offsets:
        weights = Weights.PLAIN if layout.is_plain else Weights.WIDENED
    else:
        weights = Weights.REQUANTIZED
        rotation = rotation_for(width) if rotate and rotation == 1 else rotation
    return OperandPlan(weights, Input(torch.int8, rotation, QuantSpec.filling(torch.int8)))


def by_rows(layout: Layout, target: Target, width: int, *, rotate: bool) -> OperandPlan | None:
    """``with_codes``, for a kernel that takes plain codes and applies no scale within its sum."""
    plan = with_codes(layout, target, width, static=False, rotate=rotate)
    if plan and plan.weights is Weights.PACKED and target.fp8:
        return OperandPlan(
            Weights.REQUANTIZED, Input(target.fp8, layout.rotation, QuantSpec.filling(target.fp8))
        )
    return plan


def _with_floats(layout: Layout, target: Target, fp8: torch.dtype, width: int, static: bool) -> OperandPlan:
    own, rotation = layout.codes.dtype, layout.rotation
    if layout.is_plain and target.multiplies(own):
        if static:
            return OperandPlan(Weights.PLAIN, Input(own, rotation, QuantSpec.saturating(own), Scaling.STATIC))
        spec = QuantSpec.filling(fp8, group=fused.BLOCK if layout.blocks else 0)
        return OperandPlan(Weights.PLAIN, Input(fp8, rotation, spec))
    if target.has_block_scaling and width % fused.MICROSCALED_BLOCK_K == 0 and not layout.offsets:
        match layout.element, layout.group, layout.group_scale:
            case "e4m3", 32, "e8m0":
                return OperandPlan(Weights.PACKED, Input(own, rotation, QuantSpec.shifting(own, group=32)))
            case "e2m1", 32, "e8m0":
                spec = QuantSpec.filling(codes.FP4, divisor=3.5, mantissa=0, group=32)
                return OperandPlan(Weights.PACKED, Input(own, rotation, spec))
            case "e2m1", 16, "e4m3":
                spec = QuantSpec.filling(codes.FP4, floor=2.0**-9, mantissa=3, group=16)
                return OperandPlan(Weights.PACKED, Input(own, rotation, spec, Scaling.BY_ROW))
    return OperandPlan(Weights.REQUANTIZED, Input(fp8, rotation, QuantSpec.filling(fp8)))
