"""Concatenate parts of kernels' outputs for attention without a copy, by allocating those outputs end to end.

A double block joins the q, k and v of two streams, each a third of the columns of its own GEMM. At batch 1,
with one output right behind the other in memory, each of the three is a single strided view. A part that no
kernel of ours writes, such as a prefix of cached keys, is copied into rows that are left free for it.
"""

from collections.abc import Sequence
from itertools import accumulate, combinations, compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from qinductor import _torch
from qinductor._torch import V, ir
from qinductor.lowerings import views
from qinductor.lowerings.buffers import contiguous_layout, hint
from qinductor.ops import attention, fused

# In elements, as attention kernels and TMA need.
_ALIGNMENT = 8
_SOURCES = (fused.scaled_mm, fused.map_rows)


def _cat(pieces: list[Tensor], dim: int, in_place: list[bool]) -> Tensor:
    return torch.cat(pieces, dim)


torch.library.custom_op("qinductor::zero_copy_cat", _cat, mutates_args=()).register_fake(_cat)
_ZERO_COPY_CAT = torch.ops.qinductor.zero_copy_cat.default


def mark_concatenations(graph: Graph) -> None:
    """Mark each ``cat`` whose result may share memory with its inputs, because all of them are only read."""
    by_sources: dict[tuple[Node | None, ...], list[Node]] = {}
    for cat in graph.find_nodes(op="call_function", target=torch.ops.aten.cat.default):
        bases = map(views.base, cat.args[0])
        by_sources.setdefault(tuple(x if x.target in _SOURCES else None for x in bases), []).append(cat)
    for sources, cats in by_sources.items():
        kernels = [source for source in sources if source]
        readers = [reader for kernel in kernels for reader in views.readers(kernel) if reader not in cats]
        if (
            len(set(kernels)) == len(kernels) > 0
            and all(reader.target in fused.DEFINITIONS or _is_attention(reader) for reader in readers)
            and all(_is_attention(reader) for cat in cats for reader in views.readers(cat))
            and (all(sources) or _can_share_free_rows(cats, sources.index(kernels[0])))
        ):
            for cat in cats:
                call = _torch.bound_arguments(cat)
                cat.target, cat.kwargs = _ZERO_COPY_CAT, {}
                cat.args = (call["tensors"], call["dim"], [source is not None for source in sources])


def _can_share_free_rows(cats: Sequence[Node], at: int) -> bool:
    """Whether all copies can be made before the first ``cat``, into columns of their own.

    ``at`` is the position of a kernel's piece.
    """
    calls = [*map(_torch.bound_arguments, cats)]
    spans = []
    for call in calls:
        piece = call["tensors"][at].meta["val"]
        dims = (dim for dim in range(piece.dim()) if dim != call["dim"] % piece.dim())
        length = 1 + sum((piece.size(dim) - 1) * piece.stride(dim) for dim in dims)
        spans.append((piece.storage_offset(), piece.storage_offset() + length))
    apart = all(
        statically_known_true(a[1] <= b[0]) or statically_known_true(b[1] <= a[0])
        for a, b in combinations(spans, 2)
    )
    return apart and all(views.base(piece) < min(cats) for call in calls for piece in call["tensors"])


def _is_attention(node: Node) -> bool:
    return _torch.is_attention(node) or node.target in attention.FUSED_OPS


@_torch.register_lowering(_ZERO_COPY_CAT, type_promotion_kind=None)
def zero_copy_cat(pieces: list[Any], dim: int, in_place: list[bool]) -> Any:
    dim %= len(pieces[0].get_size())
    if not _fit_end_to_end(pieces, dim, in_place):
        return _torch.lower_cat(pieces, dim)
    own = [*compress(pieces, in_place)]
    first, lengths = own[0].get_layout(), [piece.get_size()[dim] for piece in pieces]
    *starts, total = accumulate((length * first.stride[dim] for length in lengths), initial=0)
    buffers = [V.graph.get_buffer(piece.get_name()) for piece in own]
    whole = _allocate_end_to_end(buffers, [*compress(starts, in_place)], total)
    if whole is None:
        return _torch.lower_cat(pieces, dim)
    for piece, start, is_there in zip(pieces, starts, in_place, strict=True):
        if not is_there:
            _copy_into(whole, piece, _view(whole, piece.get_size(), first.stride, start + first.offset))
    sizes = [*first.size[:dim], sum(lengths), *first.size[dim + 1 :]]
    return ir.TensorBox(_view(whole, sizes, first.stride, first.offset))


def _fit_end_to_end(pieces: list[Any], dim: int, in_place: list[bool]) -> bool:
    own, lengths = [*compress(pieces, in_place)], [piece.get_size()[dim] for piece in pieces]
    if len({piece.get_dtype() for piece in pieces}) > 1 or free_unbacked_symbols(lengths):
        return False
    if hint(sum(lengths)) > 2 * hint(sum(compress(lengths, in_place))):
        return False  # free rows are as wide as the kernel's, so they would take more memory than the copy
    if not all(_continues(own[0], piece, dim) for piece in own):
        return False
    # The heads of an expanded piece would share one place for their copies.
    return all(in_place) or 0 not in _places(own[0].get_layout(), dim)[1:]


def _continues(first: Any, piece: Any, dim: int) -> bool:
    """Whether a piece lies in its buffer as the first does in its own, and spans it along ``dim``."""
    if not ir.is_storage_and_layout(piece):
        return False
    storage, layout = ir.as_storage_and_layout(piece, freeze=False)
    if free_unbacked_symbols(storage.get_size()):
        return False  # the first kernel may run, and need the memory, before this size is known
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


def _allocate_end_to_end(buffers: Sequence[Any], starts: Sequence[Any], total: Any) -> Any:
    """Inductor's own concatenation, in one dimension: that one would copy buffers with fixed strides.

    None if another ``cat`` has given the buffers other places.
    """
    if isinstance(buffers[0].layout, ir.NonOwningLayout):
        whole = buffers[0].layout.view.data
        places = [*(buffer.layout.view.get_layout().offset for buffer in buffers), whole.get_numel()]
        agree = map(V.graph.sizevars.statically_known_equals, places, [*starts, total])
        return whole if all(agree) else None
    layout = contiguous_layout(buffers[0].get_device(), buffers[0].get_dtype(), [total])
    kernel = ir.ConcatKernel(name=None, layout=layout, inputs=list(buffers))
    whole = ir.StorageBox(kernel)
    for buffer, start in zip(buffers, starts, strict=True):
        buffer.layout = ir.NonOwningLayout(_view(whole, buffer.get_size(), buffer.get_stride(), start))
    kernel.name = V.graph.register_buffer(kernel)
    V.graph.register_operation(kernel)
    return whole


def _copy_into(whole: Any, piece: Any, place: Any) -> None:
    whole.data.inputs.append(ir.ConcatKernel.realize_into(ir.ExternKernel.copy_input(piece), place))


def _view(storage: Any, sizes: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
    layout = ir.FixedLayout(storage.get_device(), storage.get_dtype(), sizes, strides, offset)
    return ir.ReinterpretView(data=storage, layout=layout)
