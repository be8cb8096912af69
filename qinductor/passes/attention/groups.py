"""Find the keys and values that a group of heads shares, behind the copies that a model makes of them."""

from typing import NamedTuple

import torch
from torch.fx import Node

from qinductor import _torch
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.attention.sdpa import Attention, source_of

_COPIES = ("repeat_interleave", "permute", "transpose", "select")


class _Repeat(NamedTuple):
    source: Node
    copies: int | None  # the dimension along which the source is expanded, if it is
    order: list[int]  # the permutation that makes it [B, H, S, D]
    heads: int | torch.SymInt

    def emit(self, at: Node) -> Node:
        single = self.source if self.copies is None else nodes.emit(at, "select", self.source, self.copies, 0)
        return nodes.emit(at, "permute", single, self.order)


def has_groups(call: Attention) -> bool:
    """Whether each head of the keys and values serves one or more heads of queries, in its own sample."""
    q, k, v = (nodes.value(x).shape for x in call.heads)
    return 0 < _torch.hint(k[1]) <= _torch.hint(q[1]) and nodes.tie([q[0], *k[:3]], [k[0], *v[:3]])


def why_no_groups(call: Attention) -> str | None:
    return None if has_groups(call) else "its operands are broadcast"


def emit_heads(call: Attention, dtype: torch.dtype | None) -> list[Node]:
    """q, k and v as ``attend`` takes them: with no repeats, and in ``dtype`` if there is one."""
    heads = [call.heads[0], *(emit_shared_heads(call) or call.heads[1:])]
    own, shared = (nodes.value(x).shape[1] for x in heads[:2])
    nodes.tie([own], [_torch.hint(own) // _torch.hint(shared) * shared])  # a kernel has one size of group
    return [
        x if dtype in (None, nodes.value(x).dtype) else nodes.emit(call.node, "to", x, dtype) for x in heads
    ]


def emit_shared_heads(call: Attention) -> list[Node] | None:
    """The keys and values before their heads were repeated, if both were, and equally often."""
    k, v = (_repeat_behind(head, call.node) for head in call.heads[1:])
    if k and v and has_groups(call) and nodes.tie([k.heads], [v.heads]):
        return [k.emit(call.node), v.emit(call.node)]
    return None


def erase_with_copies(call: Node) -> None:
    """Erase a call of attention, and the views and repeats that only it used."""
    nodes.erase_with_inputs([call], also=(nodes.name_of(call), *_COPIES))


def _repeat_behind(head: Node, at: Node) -> _Repeat | None:
    """A ``repeat_interleave`` of the heads, or a reshape that merges them with an expanded dimension."""
    repeat, order = source_of(head)
    source, dim = next(iter(repeat.all_input_nodes), None), order[1]
    if source is None or not nodes.is_float(source):
        return None
    before, copies = nodes.value(source), None
    if nodes.name_of(repeat) == "repeat_interleave":
        found = nodes.arguments(repeat, "input", "repeats", dim=None, output_size=None)
        if not found or isinstance(nodes.value(found[1]), torch.Tensor) or found[2] not in (dim, dim - 4):
            return None
    elif nodes.is_reshape(repeat) and before.dim() == 5 and nodes.equal([before.stride(dim + 1)], [0]):
        sizes, copies = before.shape, dim + 1
        merged = [*sizes[:dim], sizes[dim] * sizes[copies], *sizes[copies + 1 :]]
        if not nodes.equal(merged, nodes.value(repeat).shape):
            return None
    else:
        return None
    if not effects.same_segment(repeat, at) and any(map(effects.may_be_written, (source, repeat))):
        return None
    return _Repeat(source, copies, order, before.shape[dim])
