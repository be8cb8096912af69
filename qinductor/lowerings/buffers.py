"""Lay out a kernel's operands and results in memory."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch

from qinductor import _torch
from qinductor._torch import V, ir


def hint(size: Any) -> int:
    """A size as it is in the call being compiled. Adds no guard."""
    return V.graph.sizevars.optimization_hint(size)


def _realized(x: Any) -> Any:
    """A template takes a pointer's type from the buffer, so a view of another type must be a tensor too."""
    x = ir.ExternKernel.realize_input(x)
    if x.get_dtype() == V.graph.get_dtype(x.get_name()):
        return x
    return ir.ExternKernel.realize_input(
        ir.FallbackKernel.create(torch.ops.aten.view.dtype, x, x.get_dtype())
    )


def in_memory(x: Any) -> Any:
    """An operand with fixed strides whose rows load well: it is copied only if its columns lie apart."""
    x = _realized(x)
    flexible = isinstance(x.get_layout(), ir.FlexibleLayout)
    if flexible or (x.get_size()[-1] != 1 and x.get_stride()[-1] not in (0, 1, 2)):
        return dense(x)
    return x


def dense(x: Any) -> Any:
    """An operand that is contiguous and aligned, as TMA and libraries need."""
    x = _realized(x)
    if not _starts_aligned(x):
        x = ir.ExternKernel.copy_input(x)
    strides = ir.FlexibleLayout.contiguous_strides(x.get_size())
    x = ir.ExternKernel.realize_input(ir.ExternKernel.require_exact_strides(x, strides))
    ir.as_storage_and_layout(x, freeze=True)
    return x


def _starts_aligned(x: Any) -> bool:
    offset = x.get_layout().offset * x.get_dtype().itemsize
    return x.get_name() not in V.graph.unaligned_buffers and V.graph.sizevars.statically_known_multiple_of(
        offset, 16
    )


def has_aligned_rows(x: Any) -> bool:
    """Whether an operand in memory can be loaded 16 bytes at a time, or has one value a row."""
    *leading, (width, step) = [(1, 1), *zip(x.get_size(), x.get_stride(), strict=True)]
    strides = (_torch.Mod(stride, 8) for size, stride in leading if size != 1)
    aligned = (V.graph.sizevars.guard_or_false(sympy.Eq(rest, 0)) for rest in strides)
    return bool(width == 1 or (step == 1 and _starts_aligned(x) and all(aligned)))


def aligned(x: Any) -> Any:
    x = in_memory(x)
    return x if has_aligned_rows(x) else dense(x)


def contiguous_layout(device: torch.device, dtype: torch.dtype, sizes: Sequence[Any]) -> Any:
    return ir.FixedLayout(device, dtype, list(sizes), ir.FlexibleLayout.contiguous_strides(sizes))


def scratch(layout: Any) -> Any:
    """A new buffer, for a kernel to write as a mutated input."""
    box = _torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)
    return ir.ExternKernel.realize_input(box)


def view_in(buffer: torch.Tensor, node: Any) -> torch.Tensor:
    """A node's values, in an example of the whole buffer behind it."""
    layout = node.get_layout()
    return buffer.as_strided([*map(hint, layout.size)], [*map(hint, layout.stride)], hint(layout.offset))


def as_integers(layout: Any) -> Any:
    """Inductor would make an example in FP8 from one in float16, at three times its memory."""
    if layout.dtype.itemsize > 1:
        return layout
    return ir.FixedLayout(layout.device, torch.int8, layout.size, layout.stride, layout.offset)
