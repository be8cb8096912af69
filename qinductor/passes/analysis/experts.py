"""Find the products of a mixture of experts: grouped, or batched over experts that are picked by index."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import effects, linears, matcher, nodes
from qinductor.passes.analysis.linears import Linear
from qinductor.passes.context import Weight
from qinductor.reporting import Layer

_GROUPED = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")
_STEPS_TO_ROUTING = 8


@dataclass(frozen=True, kw_only=True)
class Experts(Linear):
    """Its features are one expert's. A row is in a group of ``ends``, or has one of ``picked``."""

    count: int
    rows: Node
    matrices: Node
    ends: Node | None = None
    picked: Node | None = None

    @property
    def operands(self) -> tuple[Any, Any, Any]:
        return self.rows, self.matrices, None

    @property
    def sum_length(self) -> Any:
        return self.in_features

    @property
    def weight_rows(self) -> int:
        return self.count * self.out_features

    @property
    def fans(self) -> tuple[Any, Any]:
        """One launch serves all experts, so narrow ones gain too."""
        return self.count * self.in_features, self.count * self.out_features

    def for_report(self, scheme: str | None = None, reason: str | None = None, rotation: int = 1) -> Layer:
        return replace(super().for_report(scheme, reason, rotation), kind=f"bank of {self.count}")


def find_experts(graph: Graph) -> Iterator[Experts]:
    for node in list(graph.nodes):
        name = nodes.name_of(node) or _torch.describe_op(node.target).name
        if name in _GROUPED:
            found = nodes.arguments(node, "input", "weight", offs=None, bias=None, out_dtype=None)
            if found and found[2] is not None and found[3] is None and nodes.value(found[0]).dim() == 2:
                yield from _of_bank(node, found[0], found[1], inputs_last=False, ends=found[2])
        elif name == "bmm" and (found := nodes.arguments(node, "input", "mat2")):
            for side, (picking, x) in enumerate((found, found[::-1])):
                bank, index = picked_rows(picking)
                if index is not None and nodes.equal([nodes.value(x).shape[2 - side]], [1]):
                    yield from _of_bank(node, x, bank, inputs_last=not side, picked=index, by=(picking,))


def picked_rows(node: Node) -> tuple[Node, Node | None]:
    """``x`` and ``index`` for ``x[index]``, if that is a list of numbers."""
    index: Any = node.args[1] if nodes.name_of(node) == "getitem" else None
    traced = nodes.value(index)
    is_list = isinstance(traced, Tensor) and traced.dim() == 1 and traced.dtype in (torch.int32, torch.int64)
    return (node.all_input_nodes[0], index) if is_list else (node, None)


def _of_bank(
    node: Node, x: Node, matrices: Node, *, inputs_last: bool, by: tuple[Node, ...] = (), **routing: Any
) -> Iterator[Experts]:
    path = [*by]
    while (source := matcher.passes_through(matrices, may_round=True)) or _swaps_last_two(matrices):
        path.append(matrices)
        matrices, inputs_last = source or matrices.all_input_nodes[0], inputs_last != (source is None)
    stored, traced = linears.stored_weight(matrices), nodes.value(matrices)
    order = (0, 1, 2) if inputs_last else (0, 2, 1)
    is_known = stored.bank and stored.order == order if stored else linears.is_held(matrices)
    is_in_step = all(effects.same_segment(step, node) for step in by)
    if is_known and is_in_step and traced.dim() == 3 and nodes.has_static_shape(traced):
        name, (count, n, k) = linears.name_for(matrices, node), (int(traced.shape[dim]) for dim in order)
        weight = None if stored else Weight(name, matrices, order, bank=True)
        yield Experts(
            node,
            name,
            k,
            n,
            weight,
            (*path, matrices),
            stored,
            count=count,
            rows=x,
            matrices=matrices,
            **routing,
        )


def _swaps_last_two(node: Node) -> bool:
    view, base = nodes.value(node), nodes.value(nodes.viewed(node))
    if not isinstance(base, Tensor) or (base.dim(), base.dtype) != (3, view.dtype):
        return False
    return nodes.equal(
        [*view.shape, *view.stride()], [x[dim] for x in (base.shape, base.stride()) for dim in (0, 2, 1)]
    )


def find_routers(graph: Graph) -> set[Node]:
    """The layers whose scores choose among experts, in a graph that has a bank of them."""
    counts = {node.meta["experts"] for node in graph.nodes if "experts" in node.meta}
    if not counts:
        return set()
    ranked = _layers_before(graph, ("max", "argmax", "sort", "argsort"))  # which have other uses too
    widths = {node: nodes.value(node).shape[-1] for node in ranked}
    return _layers_before(graph, ("topk",)) | {
        node for node in ranked if any(nodes.equal([widths[node]], [count]) for count in counts)
    }


def _layers_before(graph: Graph, names: tuple[str, ...]) -> set[Node]:
    reached = {node for node in graph.nodes if nodes.name_of(node) in names}
    for _ in range(_STEPS_TO_ROUTING):
        reached |= {x for node in reached if linears.operands(node)[1] is None for x in node.all_input_nodes}
    return {node for node in reached if linears.operands(node)[1] is not None}
