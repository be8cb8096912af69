"""Layouts: how a quantized weight is stored, and which one a scheme means on a device."""

from collections.abc import Callable

import torch

from qinductor.hardware import Target
from qinductor.layouts.blocks import Blocks
from qinductor.layouts.per_row import PerRow, rotation_for
from qinductor.reporting import QinductorError

__all__ = ["Layout", "PerRow", "for_scheme", "names"]

# A layout's `group` is the number of columns that share a scale, in weights and activations; 0 for a row.
Layout = PerRow | Blocks


def _fp8(target: Target, scheme: str) -> torch.dtype:
    if target.fp8 is None:
        raise QinductorError(
            f"qinductor: scheme {scheme!r} needs FP8 matrix instructions, and {target.name} has none. "
            f"Use scheme 'auto', which picks {target.auto_scheme!r} here."
        )
    return target.fp8


_SCHEMES: dict[str, Callable[[Target, int], Layout]] = {
    "fp8": lambda target, rotation: PerRow(_fp8(target, "fp8")),
    "fp8_block": lambda target, rotation: Blocks(_fp8(target, "fp8_block")),
    "int8": lambda target, rotation: PerRow(torch.int8, rotation),
}


def names() -> tuple[str, ...]:
    return tuple(_SCHEMES)


def for_scheme(scheme: str, target: Target, in_features: int, *, rotate: bool) -> Layout:
    return _SCHEMES[scheme](target, rotation_for(in_features) if rotate else 1)
