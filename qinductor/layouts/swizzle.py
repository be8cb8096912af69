"""The order in which ComfyUI's files hold group scales: tiles of 128 × 4, as cuBLAS reads them."""

from torch import Tensor

from qinductor.layouts.serialized import resized
from qinductor.ops.packing import round_up


def swizzled_shape(rows: int, columns: int) -> tuple[int, int]:
    return round_up(rows, 128), round_up(columns, 4)


def swizzle(scales: Tensor) -> Tensor:
    rows, columns = swizzled_shape(*scales.shape)
    tiles = resized(scales, rows, columns).view(rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(1, 3).reshape(rows, columns)


def unswizzle(stored: Tensor, rows: int, columns: int) -> Tensor:
    tiles = stored.view(len(stored) // 128, stored.shape[1] // 4, 32, 4, 4)
    return resized(tiles.transpose(1, 3).reshape(stored.shape), rows, columns)
