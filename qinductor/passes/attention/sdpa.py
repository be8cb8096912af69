"""Put the fused ops of attention in the place of ``scaled_dot_product_attention``."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_int, statically_known_true

from qinductor import _torch, hardware
from qinductor.ops import attention, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.attention import HEADS, LOG2_E, TOKENS
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import substitution
from qinductor.passes.fusion.absorb import recipe_of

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
        """Why its result may be neither approximated nor kept for later."""
        if why := self.why_not_plain():
            return why
        if nodes.value(self.given("is_causal")) is not False:
            return "it is causal"
        return None if matcher.is_number(self.given("dropout_p"), 0) else "it has dropout"

    @property
    def is_self_attention(self) -> bool:
        """Known once ``mark_self_attention`` has run."""
        return bool(self.node.meta.get("self_attention"))

    def why_no_kernel(self, context: Context) -> str | None:
        q, k, v = map(nodes.value, self.heads)
        if self.given("attn_mask") is not None:
            return "it has a mask"
        if not tie(q.shape[:2], k.shape[:2]) or not tie(k.shape[:3], v.shape[:3]):
            return "its queries share keys"
        return self.why_no_tile(fewest=max(min(TOKENS, context.options.min_features), 1))

    def why_no_tile(self, fewest: int = 1) -> str | None:
        """Why the kernels could not take one head of it."""
        q, k, v = map(nodes.value, self.heads)
        widths = {guard_int(x.shape[-1]) for x in (q, k, v)}
        if len(widths) > 1 or not widths <= set(HEADS):
            return f"its heads are {' and '.join(map(str, sorted(widths)))} wide, not one of {HEADS}"
        if any(
            statically_known_true(x.numel() == 0) or statically_known_true(x.shape[2] < fewest)
            for x in (q, k)
        ):
            return f"it has fewer than {fewest} queries or keys"
        if not (self.scale or 0) > 0:
            return "its scale is not a positive constant"
        return self.target.why_no_templates if self.target.is_gpu else None


def tie(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Whether sizes agree in this call; if so, a guard keeps them so. Each input may have its own symbols."""
    pairs = list(zip(these, those, strict=True))
    return all(_torch.hint(a) == _torch.hint(b) for a, b in pairs) and all(bool(a == b) for a, b in pairs)


def mark_self_attention(graph: Graph, context: Context) -> None:
    """Mark the calls whose keys are the queries' own tokens: in this call, or under a schedule in all.

    A prompt may happen to be as long as an image. But then the queries come of an input that the keys do not,
    which shows if the graph has the layer that makes the keys.
    """
    calls = [call for call in Attention.all_in(graph) if not call.why_untouched()]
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
        q, k, _ = call.heads
        lengths = [nodes.value(x).shape[2] for x in (q, k)]
        queries, keys = lengths if context.scheduled else map(_torch.hint, lengths)
        if (k not in projected or inputs[q] <= inputs[k]) and queries == keys:
            call.node.meta["self_attention"] = context.has_self_attention = True


def rewrite_attention(graph: Graph, context: Context, selection: Node | None = None) -> None:
    """Run attention in FP8 if that is asked for. Given an input with a ``Selection``, make it sparse."""
    wants_fp8, calls = context.options.attention == "fp8", Attention.all_in(graph)
    if wants_fp8 and not calls:
        context.notes.append("`attention` finds no call of scaled_dot_product_attention")
    for call in calls if wants_fp8 or selection else ():
        if why := call.why_untouched() or call.why_no_kernel(context):
            context.notes.append(f"attention stays exact: {why}")
            context.exact_attention.append(why)
            continue
        codes = call.target.fp8 if wants_fp8 else None
        if wants_fp8 and not codes:
            context.warnings.append(f"attention stays in float: {call.target.name} does not multiply FP8.")
        sparse = selection is not None and call.is_self_attention
        if sparse and not codes and call.target.is_gpu and nodes.value(call.node).dtype == torch.float32:
            context.notes.append("attention stays exact: the sparse kernels take 16-bit floats or FP8")
        elif codes or sparse:
            context.heeded.add("attention")
            _replace(call, codes, selection if sparse else None, context)
            if sparse or not selection:  # the dense variant counts the rest
                context.fusions["spike attention" if sparse else "fp8 attention"] += 1


def _replace(call: Attention, codes: torch.dtype | None, selection: Node | None, context: Context) -> None:
    at, (q, k, v), dtype, scale = call.node, call.heads, nodes.value(call.node).dtype, call.scale
    assert scale
    emit = partial(nodes.emit, at)

    def emit_fused(op: Any, recipe: Recipe, *arguments: Any) -> Node:
        return emit(op, *recipes.encode(recipe), *arguments, next(context.sites))

    k_sums, keys = emit_fused(attention.pool, k), nodes.value(k).shape[2]
    keys = keys if isinstance(keys, int) else emit("size", k, 2)
    kept = selection and emit(
        attention.SELECT_BLOCKS, emit_fused(attention.pool, q), k_sums, keys, scale, selection
    )
    scales: list[Node | None] = [None] * 3
    if codes:
        # A pooled head is read twice. Running its norm and RoPE twice would cost FLUX 25 µs on an H100.
        scaled = Call(prims.times, (q if selection else _prologue_of(q, at),), {"factor": scale * LOG2_E})
        # The softmax ignores what all keys have in common, so that need not take up their codes.
        mean = emit("div", emit("sum", k_sums, 2, True), keys)
        centred = Call(prims.rescale, (k, None, None, emit("neg", mean)))
        heads = ((scaled, False), (centred, False), (v, True))
        quantized = [emit_fused(attention.quantize_blocks, x, codes, transposed) for x, transposed in heads]
        operands = [emit(operator.getitem, x, 0) for x in quantized]
        scales, scale = [emit(operator.getitem, x, 1) for x in quantized], 1 / LOG2_E
    else:
        operands = [x if nodes.value(x).dtype == dtype else emit("to", x, dtype) for x in (q, k, v)]
    result = emit(attention.attend, *operands, scale, dtype, next(context.sites), *scales, kept)
    effects.substitute(at, result)
    nodes.erase_unused([at, q, *(parent for _, parent in _views_behind(q))])
    if not selection:
        substitution.substitute(result, context)


def _prologue_of(head: Node, at: Node) -> Recipe:
    """The recipe of a pass that makes a head for attention alone, turned as the head is. Else the head."""
    source, order = source_of(head)
    alone = all(len([*nodes.readers(x)]) == 1 for x in (head, *(parent for _, parent in _views_behind(head))))
    is_pass = source.target is fused.map_rows and effects.same_segment(source, at)
    if not (is_pass and alone) or order[-1] != 3:
        return head

    def turned(part: Recipe) -> Recipe:
        if isinstance(part, Call):
            constants = part.constants
            if part.prim is prims.join:
                constants = {"dim": order.index(int(constants["dim"]) % 4) - 4}
            return Call(part.prim, tuple(map(turned, part.args)), constants)
        if part is None or order == sorted(order):
            return part
        return nodes.emit(at, "permute", nodes.emit_with_rank(at, part, 4), order)

    return turned(recipe_of(source))


def source_of(head: Node) -> tuple[Node, list[int]]:
    """The first node that holds a head's values, and the permutation that makes the head of it."""
    source, order = head, [0, 1, 2, 3]
    for view, parent in _views_behind(head):
        source = parent
        order = [_order_of(view)[dim] for dim in order]
    return source, order


def _views_behind(node: Node) -> Iterator[tuple[Node, Node]]:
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
