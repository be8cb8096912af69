"""Launch the kernel that quantizes weights by rows. It runs outside Inductor, with a tile for each width."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.hardware import Target
from qinductor.ops.codes import SMALLEST_SCALE, largest_code
from qinductor.templates import rows

_VALUES_A_THREAD, _WARP = 32, 32


class _ReadOnly:
    """Stands for a tensor in a launch. Asking the tensor for its pointer would count as a write to it."""

    def __init__(self, tensor: Tensor) -> None:
        self.address, self.dtype = _torch.address_of(tensor), tensor.dtype

    def data_ptr(self) -> int:
        return self.address


def accepts(target: Target, codes: Tensor, rotation: int) -> bool:
    runs = codes.is_cuda and not target.why_no_templates and target.multiplies(codes.dtype)
    return runs and codes.shape[1] <= rows.MAX_WIDTH and rotation <= rows.MAX_ROTATION


def constants(width: int, floats: torch.dtype, codes: torch.dtype, rotation: int) -> dict[str, float]:
    warps = next((w for w in (1, 2, 4, 8) if width <= w * _WARP * _VALUES_A_THREAD), 16)
    return {
        "WIDTH": width,
        "BLOCK": 8 * _WARP * warps,
        "GROUP": rotation,
        "IS_BFLOAT16": floats == torch.bfloat16,
        "LARGEST": largest_code(codes),
        "FLOOR": SMALLEST_SCALE,
        "num_warps": warps,
    }


def quantize(matrices: Sequence[Tensor], codes: Tensor, scales: Tensor, rotation: int) -> None:
    """Fill codes and scales with the matrices, one below the other."""
    kernel = importlib.import_module("qinductor.templates.device.weights").quantize_rows  # it needs Triton
    first = 0
    with torch.cuda.device_of(codes):
        for matrix in map(Tensor.contiguous, matrices):
            settings = constants(matrix.shape[1], matrix.dtype, codes.dtype, rotation)
            kernel[(len(matrix),)](_ReadOnly(matrix), codes, scales, first, **settings)
            first += len(matrix)
