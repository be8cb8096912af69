"""One layer as a checkpoint holds it, and the checks on its way out of the file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops.packing import round_up

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class UnsupportedLayout(ValueError):
    """A layer does not suit a layout. Whoever knows the layer's name adds it."""


@dataclass
class SerializedLayer:
    """``tensors`` are named as they follow the layer's name, and are removed as they are taken."""

    description: Mapping[str, Any]
    tensors: dict[str, Tensor]
    shape: tuple[int, ...] | None = None  # the weight's, if a module tells it

    def setting(self, name: str, default: Any) -> Any:
        nested = self.description.get("params")
        value = self.description.get(name, nested.get(name, default) if isinstance(nested, dict) else default)
        if type(value) is not type(default):
            raise UnsupportedLayout(f"{name} is {value!r}, and must be like {default!r}")
        return value

    def matrix_shape(self, per_byte: int = 1) -> tuple[int, int]:
        """``[N, K]``. Without a module, it may include the padding."""
        stored = self.tensors["weight"].shape
        if len(stored) != 2 or len(self.shape or stored) != 2:
            raise UnsupportedLayout(
                f"only matrices can be in this format, and its weight is {list(self.shape or stored)}"
            )
        n, k = self.shape or (stored[0], stored[1] * per_byte)
        return n, k

    def check_shape(self, shape: Sequence[int]) -> None:
        if self.shape not in (None, tuple(shape)):
            raise UnsupportedLayout(
                f"its weight has the shape {list(shape)}, and must have {list(self.shape or ())}"
            )

    def rotation(self, width: int) -> int:
        group = self.setting("convrot_groupsize", 256)
        if group not in [4**power for power in range(8)] or width % group:
            raise UnsupportedLayout(
                f"convrot_groupsize {group} is not a power of 4 that divides {width} inputs"
            )
        return int(group)

    def take(self, name: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        if name not in self.tensors:
            raise UnsupportedLayout(f"its {name} is missing")
        tensor = self.tensors.pop(name)
        if tensor.dtype not in dtypes:
            raise UnsupportedLayout(
                f"its {name} is {tensor.dtype}, and must be {' or '.join(map(str, dtypes))}"
            )
        if shapes and list(tensor.shape) not in map(list, shapes):
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise UnsupportedLayout(f"its {name} has the shape {list(tensor.shape)}, and must have {wanted}")
        return tensor

    def take_number(self, name: str) -> Tensor:
        """A float32 ``[1]``."""
        return self.take(name, FLOATS, [], [1], [1, 1]).float().reshape(1)

    def take_row_scales(self, name: str, n: int) -> tuple[Tensor, bool]:
        """A float32 ``[N]``, and whether the file has one scale for all rows."""
        scales = self.take(name, FLOATS, [], [1], [1, 1], [n], [n, 1]).float()
        return scales.reshape(-1).expand(n).contiguous(), scales.dim() == 0 or scales.numel() < n

    def take_input_scale(self) -> dict[str, Tensor]:
        return {"input_scale": self.take_number("input_scale")} if "input_scale" in self.tensors else {}


def resized(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """A contiguous matrix of bytes or codes, cropped or padded with zeros."""
    if matrix.shape == (rows, columns):
        return matrix.contiguous()
    more = (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])
    return F.pad(matrix.view(torch.uint8), more).contiguous().view(matrix.dtype)


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, 128), round_up(columns, 4)


def swizzle(scales: Tensor) -> Tensor:
    """The order in which ComfyUI's files hold group scales: tiles of 128 × 4, as cuBLAS reads them."""
    rows, columns = swizzled_shape(*scales.shape)
    tiles = resized(scales, rows, columns).view(rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(stored: Tensor, rows: int, columns: int) -> Tensor:
    tiles = stored.view(len(stored) // 128, stored.shape[1] // 4, 32, 4, 4)
    return resized(tiles.transpose(1, 3).reshape(stored.shape), rows, columns)
