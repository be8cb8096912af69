"""Read the LoRAs that ComfyUI would merge into a layer's weight on every call, as one pair of factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Factors(NamedTuple):
    """The weight is to grow by ``up @ down``."""

    up: Tensor
    down: Tensor


def factors_of(functions: Sequence[Any], shape: Sequence[int], like: Tensor) -> Factors | None:
    """None unless all of a layer's ``weight_function`` are plain LoRAs."""
    if not all(getattr(function, "is_lowvram_patch", False) for function in functions):
        return None
    patches = [patch for function in functions for patch in function.patches[function.key]]
    found = [factors for patch in patches if (factors := _read(shape, like, *patch))]
    if not found or len(found) < len(patches):
        return None
    return Factors(torch.cat([x.up for x in found], 1), torch.cat([x.down for x in found]))


def _read(
    shape: Sequence[int], like: Tensor, strength: float, adapter: Any, kept: float, part: Any, function: Any
) -> Factors | None:
    """``kept`` scales the weight itself. A ``part`` is a dimension, a start and a length within it."""
    if type(adapter).__name__ != "LoRAAdapter" or kept != 1 or function is not None:
        return None
    up, down, alpha, *others = adapter.weights
    dim, start, rows = part or (0, 0, shape[0])
    is_plain = all(other is None for other in others) and up.dim() == down.dim() == 2
    if not is_plain or dim != 0 or (len(up), up.shape[1], down.shape[1]) != (rows, len(down), shape[1]):
        return None
    up = up.to(like.device).float() * (strength * (1 if alpha is None else alpha / len(down)))
    return Factors(F.pad(up, (0, 0, start, shape[0] - start - rows)).to(like), down.to(like))
