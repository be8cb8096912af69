"""Concatenate parts of GEMM outputs for attention without a copy, by allocating those outputs end to end.

A double block joins the q, k and v of two streams, each a third of the columns of its own GEMM. At batch 1,
with one output right behind the other in memory, each of the three is a single strided view.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qinductor import _torch
from qinductor._torch import V, ir
from qinductor.lowerings import views
from qinductor.lowerings.buffers import contiguous_layout
from qinductor.ops import attention, fused

# In elements, as attention kernels and TMA need.
_ALIGNMENT = 8


def _cat(pieces: list[Tensor], dim: int = 0) -> Tensor:
    return torch.cat(pieces, dim)


torch.library.custom_op("qinductor::zero_copy_cat", _cat, mutates_args=()).register_fake(_cat)
_ZERO_COPY_CAT = torch.ops.qinductor.zero_copy_cat.default


def mark_concatenations(graph: Graph) -> None:
    """Mark each ``cat`` whose result may share memory with its inputs, because all of them are only read."""
    by_sources: dict[tuple[Node, ...], list[Node]] = {}
    for cat in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        by_sources.setdefault(tuple(map(views.base, cat.args[0])), []).append(cat)
    for gemms, cats in by_sources.items():
        if (
            len(set(gemms)) == len(gemms) > 1
            and all(gemm.target is fused.scaled_mm for gemm in gemms)
            and all(r in cats or r.target in fused.DEFINITIONS for gemm in gemms for r in views.readers(gemm))
            and all(_is_attention(reader) for cat in cats for reader in views.readers(cat))
        ):
            for cat in cats:
                cat.target = _ZERO_COPY_CAT


def _is_attention(node: Node) -> bool:
    return _torch.is_attention(node) or node.target in attention.FUSED_OPS


@_torch.register_lowering(_ZERO_COPY_CAT, type_promotion_kind=None)
def zero_copy_cat(pieces: list[Any], dim: int = 0) -> Any:
    dim %= len(pieces[0].get_size())
    if not all(_continues(pieces[0], piece, dim) for piece in pieces):
        return _torch.lower_cat(pieces, dim)
    first = pieces[0].get_layout()
    sizes = [*first.size]
    sizes[dim] = sum(piece.get_size()[dim] for piece in pieces)
    whole = _allocate_end_to_end([V.graph.get_buffer(piece.get_name()) for piece in pieces])
    return ir.TensorBox(_view(whole, sizes, first.stride, first.offset))


def _continues(first: Any, piece: Any, dim: int) -> bool:
    """Whether a piece lies in its GEMM's output as the first does in its own, and spans it along ``dim``."""
    if not ir.is_storage_and_layout(piece):
        return False
    storage, layout = ir.as_storage_and_layout(piece, freeze=False)
    if free_unbacked_symbols(storage.get_size()):
        return False  # the first GEMM may run, and need the memory, before this size is known
    places = _places(layout, dim)
    sizevars = V.graph.sizevars
    return (
        isinstance(storage.data, ir.TemplateBuffer | ir.ExternKernelOut)
        and storage.get_dtype() == layout.dtype == first.get_dtype()
        and places == _places(first.get_layout(), dim)
        and sizevars.statically_known_equals(layout.size[dim] * layout.stride[dim], storage.get_numel())
        and layout.stride[-1] == 1
        and all(sizevars.statically_known_multiple_of(place, _ALIGNMENT) for place in places)
    )


def _places(layout: Any, dim: int) -> list[Any]:
    """The offset, the stride along ``dim``, and every other stride between rows."""
    others = (at for at, size in enumerate(layout.size[:-1]) if at != dim and size != 1)
    return [layout.offset, *(layout.stride[at] for at in (dim, *others))]


def _allocate_end_to_end(buffers: Sequence[Any]) -> Any:
    """Inductor's own concatenation, in one dimension: that one would copy buffers with fixed strides."""
    if isinstance(buffers[0].layout, ir.NonOwningLayout):  # another of their `cat`s came first
        return buffers[0].layout.view.data
    *starts, total = accumulate((buffer.get_numel() for buffer in buffers), initial=0)
    layout = contiguous_layout(buffers[0].get_device(), buffers[0].get_dtype(), [total])
    kernel = ir.ConcatKernel(name=None, layout=layout, inputs=list(buffers))
    whole = ir.StorageBox(kernel)
    for buffer, start in zip(buffers, starts, strict=True):
        buffer.layout = ir.NonOwningLayout(_view(whole, buffer.get_size(), buffer.get_stride(), start))
    kernel.name = V.graph.register_buffer(kernel)
    V.graph.register_operation(kernel)
    return whole


def _view(storage: Any, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    layout = ir.FixedLayout(storage.get_device(), storage.get_dtype(), sizes, strides, offset)
    return ir.ReinterpretView(data=storage, layout=layout)
