"""Read the calls of ``scaled_dot_product_attention``, and tell self-attention from the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_int, statically_known_true

from qinductor import _torch, hardware
from qinductor.ops import fused
from qinductor.ops.attention import WIDEST, WIDTH_STEP
from qinductor.passes.analysis import matcher, nodes
from qinductor.passes.context import Context

_OPTIONAL = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None, "enable_gqa": False}
_PERMUTES = ("permute", "transpose")


@dataclass(frozen=True)
class Attention:
    """A call of ``scaled_dot_product_attention``."""

    node: Node

    @classmethod
    def all_in(cls, graph: Graph) -> list["Attention"]:
        return [cls(node) for node in graph.nodes if nodes.name_of(node) == "scaled_dot_product_attention"]

    @property
    def heads(self) -> list[Node]:
        """q, k and v."""
        return self._arguments[:3]

    @property
    def _arguments(self) -> list[Any]:
        return nodes.arguments(self.node, "query", "key", "value", **_OPTIONAL) or []

    @property
    def options(self) -> dict[str, Any]:
        return dict(zip(_OPTIONAL, self._arguments[3:], strict=True))

    def given(self, name: str) -> Any:
        return self.options[name]

    @property
    def scale(self) -> float | None:
        """None if it depends on data."""
        if self.given("scale") is None:
            return guard_int(nodes.value(self.heads[0]).shape[-1]) ** -0.5
        return matcher.constant(self.given("scale"))

    @property
    def is_causal(self) -> bool:
        return bool(nodes.value(self.given("is_causal")))

    @property
    def target(self) -> hardware.Target:
        return hardware.target_of(nodes.value(self.node).device)

    def why_not_plain(self) -> str | None:
        """Why it is not inference on four-dimensional floats."""
        if not self._arguments or not all(map(nodes.is_float, (self.node, *self.heads))):
            return "its operands are not plain floats"
        if nodes.needs_gradient(self.node):
            return "gradients pass through it"
        if any(nodes.value(x).dim() != 4 for x in self.heads):
            return "its operands are not [batch, heads, tokens, width]"
        unknown = any(free_unbacked_symbols(nodes.value(x)) for x in self.heads)
        return "its sizes depend on data" if unknown else None

    def why_untouched(self) -> str | None:
        """Why no kernel of ours may give its result."""
        if why := self.why_not_plain():
            return why
        return None if matcher.is_number(self.given("dropout_p"), 0) else "it has dropout"

    @property
    def is_self_attention(self) -> bool:
        """Known once ``mark_self_attention`` has run."""
        return bool(self.node.meta.get("self_attention"))

    def why_no_tile(self, fewest: int = 1) -> str | None:
        """Why the kernels could not take one head of it."""
        q, k, v = map(nodes.value, self.heads)
        for width in (guard_int(x.shape[-1]) for x in (q, v)):
            if width % WIDTH_STEP or width > WIDEST:
                return f"its heads are {width} wide, not a multiple of {WIDTH_STEP} up to {WIDEST}"
        if any(
            statically_known_true(x.numel() == 0) or statically_known_true(x.shape[2] < fewest)
            for x in (q, k, v)
        ):
            return f"it has fewer than {fewest} queries or keys"
        if not (self.scale or 0) > 0:
            return "its scale is not a positive constant"
        return self.target.why_no_templates if self.target.is_gpu else None


def mark_self_attention(graph: Graph, context: Context) -> None:
    """Mark the calls whose keys are the queries' own tokens: in this call, or under a schedule in all.

    They may follow a cached prefix. A prompt may happen to be as long as an image. But then the queries
    come of an input that the keys do not, which shows if the graph has the layer that makes the keys.
    """
    calls = [call for call in Attention.all_in(graph) if not (call.why_untouched() or call.is_causal)]
    if not calls:
        return
    inputs: dict[Node, frozenset[Node]] = {}
    projected: set[Node] = set()
    for node in graph.nodes:
        sources = [source for source in node.all_input_nodes if nodes.tensors(source)]
        inputs[node] = frozenset().union(*map(inputs.__getitem__, sources))
        if node.op == "placeholder" and not _torch.is_static(node):
            inputs[node] = frozenset(node for x in nodes.tensors(node) if x.dim() > 2)
        is_layer = nodes.name_of(node) == "linear" or node.target is fused.scaled_mm
        if is_layer or projected.intersection(sources):
            projected.add(node)
    for call in calls:
        q, k, v = call.heads
        lengths = [nodes.value(x).shape[2] for x in (q, k)] + _last_part(v)
        queries, *keys = lengths if context.scheduled else map(_torch.hint, lengths)
        if (k not in projected or inputs[q] <= inputs[k]) and queries in keys:
            call.node.meta["self_attention"] = context.has_self_attention = True


def _last_part(head: Node) -> list[Any]:
    """The number of tokens in the last part of a head, if it is joined of several."""
    source, order = source_of(head)
    if nodes.name_of(source) == "repeat_interleave":  # of the heads
        source = source.all_input_nodes[0]
    found = nodes.arguments(source, "tensors", dim=0) if nodes.name_of(source) == "cat" else None
    if not found or found[1] not in (order[2], order[2] - 4) or not isinstance(found[0], Sequence):
        return []
    return [nodes.value(found[0][-1]).shape[order[2]]]


def source_of(head: Node) -> tuple[Node, list[int]]:
    """The first node that holds a head's values, and the permutation that makes the head of it."""
    source, order = head, [0, 1, 2, 3]
    for view, parent in views_behind(head):
        source = parent
        order = [_order_of(view)[dim] for dim in order]
    return source, order


def views_behind(node: Node) -> Iterator[tuple[Node, Node]]:
    """Each node on the way back that only reorders the dimensions of its parent, if it does anything."""
    while node.args and isinstance(parent := node.args[0], Node) and _order_of(node):
        yield node, parent
        node = parent


def _order_of(node: Node) -> list[int]:
    """The parent's dimension behind each of a node's four; empty if it is not just such a view."""
    parent: Any = node.args[0]
    if nodes.is_reshape(node) and nodes.same_shape(node, parent):
        return [0, 1, 2, 3]
    if nodes.name_of(node) not in _PERMUTES or len(node.all_input_nodes) > 1:
        return []
    with _torch.real_tensors():
        numbered = torch.empty(0, 1, 2, 3, device="meta")
        return list(getattr(numbered, nodes.name_of(node))(*node.args[1:], **node.kwargs).shape)
