"""Layouts: how a quantized weight is stored, and which one a scheme means on a device."""

from collections.abc import Callable

import torch

from qinductor.hardware import Target
from qinductor.layouts.per_row import PerRow, rotation_for
from qinductor.reporting import QinductorError

__all__ = ["PerRow", "for_scheme", "names"]


def _fp8(target: Target, in_features: int, rotate: bool) -> PerRow:
    if target.fp8 is None:
        raise QinductorError(
            f"qinductor: scheme 'fp8' needs FP8 matrix instructions, and {target.name} has none. "
            f"Use scheme 'auto', which picks {target.auto_scheme!r} here."
        )
    return PerRow(target.fp8)


def _int8(target: Target, in_features: int, rotate: bool) -> PerRow:
    return PerRow(torch.int8, rotation_for(in_features) if rotate else 1)


_SCHEMES: dict[str, Callable[[Target, int, bool], PerRow]] = {"fp8": _fp8, "int8": _int8}


def names() -> tuple[str, ...]:
    return tuple(_SCHEMES)


def for_scheme(scheme: str, target: Target, in_features: int, *, rotate: bool) -> PerRow:
    return _SCHEMES[scheme](target, in_features, rotate)
