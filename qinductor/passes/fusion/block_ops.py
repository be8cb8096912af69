"""Offer the code around attention to registered block ops. Only fused ops are matched, never arithmetic."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import block_ops, fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import columns, substitution
from qinductor.passes.fusion.absorb import recipe_of
from qinductor.passes.fusion.columns import Columns, Product


def substitute_block_ops(graph: Graph, context: Context) -> None:
    if context.selector is None:
        return
    by_products: dict[tuple[Node, ...], list[_Heads]] = {}
    for heads in filter(None, map(_Heads.at, graph.find_nodes(op="call_function", target=fused.map_rows))):
        by_products.setdefault(tuple(stream.product.node for stream in heads.streams), []).append(heads)
    for found in by_products.values():
        if len(found) == 2:
            q, k = sorted(found, key=lambda heads: heads.streams[0].columns.start)
            _offer_prepare(q, k, context)
    for node in sorted(graph.find_nodes(op="call_function", target=fused.scaled_mm)):
        if down := node.users and Product.at(node):
            _offer_finish(down, context)


@dataclass(frozen=True)
class _Stream:
    product: Product
    view: Node
    weight: Node
    eps: float

    @property
    def columns(self) -> Columns:
        return self.product.views[self.view]


@dataclass(frozen=True)
class _Heads:
    """A pass that norms the heads of q or of k, in one stream or several, and turns them."""

    node: Node
    rope: Call
    streams: list[_Stream]

    @classmethod
    def at(cls, node: Node) -> "_Heads | None":
        rope = recipe_of(node)
        if not _is_call(rope, prims.rope, prims.rope_matrix) or nodes.value(node).dim() != 4:
            return None
        normed, *tables = rope.args
        streams = []
        for norm in normed.args if _is_call(normed, prims.join) else [normed]:
            plain = _is_call(norm, prims.rms_norm) and all(isinstance(x, Node) for x in (*norm.args, *tables))
            if not (product := plain and Product.behind(norm.args[0])):
                return None
            streams.append(_Stream(product, norm.args[0], norm.args[1], norm.constants["eps"]))
        heads = cls(node, rope, streams)
        along_tokens = normed.constants.get("dim", heads.token_dim) == heads.token_dim
        apart = len({stream.product.node for stream in streams}) == len(streams)
        return heads if along_tokens and apart and all(map(heads.fits, streams)) else None

    @property
    def token_dim(self) -> int:
        return -2 if self.streams[0].columns.heads_first else -3

    def fits(self, stream: _Stream) -> bool:
        traced, own = nodes.value(self.node), stream.columns
        tables = [(1, 1, 1, *nodes.value(table).shape)[-3:] for table in self.rope.args[1:]]
        wanted = [1, 1, own.head]
        wanted[self.token_dim] = traced.shape[self.token_dim]
        return (
            own.heads_first == self.streams[0].columns.heads_first
            and stream.product.dtype == traced.dtype
            and nodes.equal(nodes.value(stream.weight).shape, [own.head])
            and all(nodes.equal(table, wanted) for table in tables)
        )


def _is_call(recipe: recipes.Recipe, *wanted: prims.Primitive) -> bool:
    return isinstance(recipe, Call) and recipe.prim in wanted


def _quantize_behind(product: Product) -> Any:
    """The plain ``quantize`` that feeds a product and nothing else."""
    source: Any = product.x.args[0] if product.x.target is operator.getitem else None
    is_quantize = isinstance(source, Node) and source.target is fused.quantize
    if not is_quantize or _torch.bound_arguments(source)["rule"]:
        return None
    private = set(source.users) == {product.x, product.x_scales}
    return source if private and all(set(part.users) == {product.node} for part in source.users) else None


def _offer_prepare(q: _Heads, k: _Heads, context: Context) -> None:
    at, pairs = max(q.node, k.node), list(zip(q.streams, k.streams, strict=True))
    same_rope = q.rope.prim is k.rope.prim and nodes.same_values(q.rope.args[1:], k.rope.args[1:])
    if not same_rope or not all(_is_projection(*pair, {q.node, k.node}, at) for pair in pairs):
        return
    if len(pairs) > 1 and nodes.static_size(nodes.value(at).shape[0]) != 1:
        return  # q and k would have to be joined by copies, which the timing would not count
    # The op stands where the later RoPE stood, so what reads the products before that must wait.
    views = [view for stream in q.streams for view in stream.product.views]
    waiting = nodes.dependents(
        (reader for view in views for reader in columns.value_readers(view)), before=at
    )
    given = [*q.rope.args[1:], *(stream.weight for stream in (*q.streams, *k.streams))]
    for stream in q.streams:
        given += [stream.product.node, *_quantize_behind(stream.product).all_input_nodes]
    if waiting.intersection(given):
        return

    start = at.prev
    tables = zip(*(_by_stream(table, q, at) for table in q.rope.args[1:]), strict=True)
    calls = [
        _prepare_call(*pair, q.rope.prim, list(own), at, context)
        for pair, own in zip(pairs, tables, strict=True)
    ]
    winner = substitution.offer(block_ops.ssb_prepare, calls, context)
    if winner is None:
        nodes.erase_unused(nodes.between(start, at))
        return
    for node in sorted(waiting, reverse=True):
        at.append(node)
    turned = []
    for stream, call in zip(q.streams, calls, strict=True):
        result = substitution.emit_call(at, winner, call, stream.product.site, context)
        turned.append(
            _hand_over(stream, [nodes.emit(at, operator.getitem, result, i) for i in range(5)], at, context)
        )
    for heads, parts in zip((q, k), zip(*turned, strict=True), strict=True):
        effects.substitute(
            heads.node, nodes.emit(at, torch.cat, parts, q.token_dim) if len(parts) > 1 else parts[0]
        )
    nodes.erase_with_inputs([q.node, k.node])
    for stream in q.streams:
        stream.product.erase()
    context.fusions["ssb_prepare"] += len(calls)


def _is_projection(q: _Stream, k: _Stream, passes: set[Node], at: Node) -> bool:
    """Whether k follows q in a product, v has room behind them, and only the passes read the first two."""
    product, first = q.product, q.columns
    quantize = _quantize_behind(product)
    if not quantize or not effects.same_segment(quantize, at) or q.eps != k.eps:
        return False
    v = (first.start + 2 * first.width, first.start + 3 * first.width)
    others = (own for view, own in product.views.items() if set(columns.value_readers(view)) - passes)
    return (
        k.columns == Columns(first.stop, first.width, first.head, first.heads_first)
        and product.splits_at(first.start, v[1])
        and all(own.within(*v) or not own.within(first.start, v[1]) for own in others)
    )


def _by_stream(table: Node, heads: _Heads, at: Node) -> list[Node]:
    """The table without a dimension for heads, and cut into the tokens of each stream."""
    emit = partial(nodes.emit, at)
    table = emit(operator.getitem, table, (None,) * (4 - nodes.value(table).dim()))
    table = emit("select", table, -5 - heads.token_dim, 0)
    if len(heads.streams) == 1:
        return [table]
    tokens = {stream.product.node: nodes.value(stream.product.node).shape[1] for stream in heads.streams}
    sizes = [size if isinstance(size, int) else emit("size", node, 1) for node, size in tokens.items()]
    parts = emit("split", table, sizes, 1)
    return [emit(operator.getitem, parts, index) for index in range(len(heads.streams))]


def _prepare_call(
    q: _Stream, k: _Stream, rope: prims.Primitive, tables: list[Node], at: Node, context: Context
) -> Any:
    product, start = q.product, q.columns.start
    quantize = _torch.bound_arguments(_quantize_behind(product))
    w, w_scales, bias = product.weights(at, start, start + 3 * q.columns.width)
    call = {name: quantize[name] for name in ("operands", "recipe")}
    call |= {"w": w, "dtype": product.dtype, "w_scales": w_scales}
    call |= {"bias": bias, "q_weight": q.weight, "k_weight": k.weight, "eps": q.eps, "rope": rope.name}
    sites = [quantize["site"], product.site, next(context.sites), next(context.sites)]
    return call | {"tables": tables, "fast_accum": product.fast_accum, "sites": sites}


def _hand_over(stream: _Stream, results: Sequence[Node], at: Node, context: Context) -> list[Node]:
    """Point the product's other readers at the op's results. Returns its q and k, as heads."""
    q, k, v, codes, scales = results
    product, first = stream.product, stream.columns
    v_start = first.stop + first.width
    for view, own in product.views.items():
        if own.within(v_start, v_start + first.width):
            columns.redirect(view, own.emit(at, v, v_start))
    product.keep_all_but(first.start, v_start + first.width, at, (codes, scales), product.site, context)
    return [first.emit(at, turned, first.start) for turned in (q, k)]


def _offer_finish(down: Product, context: Context) -> None:
    at, quantize = down.node, _quantize_behind(down)
    if not quantize:
        return
    hidden, rotation, attended = recipe_of(quantize), 1, None
    if _is_call(hidden, prims.rotate):
        hidden, rotation = hidden.args[0], hidden.constants["group"]
    if _is_call(hidden, prims.concat) and len(hidden.args) == 2:
        attended, hidden = hidden.args
    if not _is_call(hidden, prims.gelu, prims.gelu_tanh) or any(
        isinstance(x, Call) for x in (attended, *hidden.args)
    ):
        return
    up, tail = Product.behind(hidden.args[0]), _tail(down.recipe)
    if not up or not tail or not effects.same_segment(up.node, at) or up.dtype != down.dtype:
        return
    own = up.views[hidden.args[0]]
    shared = any(
        other.within(own.start, own.stop) for view, other in up.views.items() if view is not hidden.args[0]
    )
    private = columns.value_readers(hidden.args[0]) == [quantize] and attended is not hidden.args[0]
    separable = private and not (own.head or shared) and up.splits_at(own.start, own.stop)
    if not separable or up.fast_accum != down.fast_accum:
        return

    start, site = at.prev, next(context.sites)
    call = {"x": up.x, "x_scales": up.x_scales, "w": down.w, "dtype": down.dtype, "w_scales": down.w_scales}
    call["up"], call["up_scales"], call["up_bias"] = up.weights(at, own.start, own.stop)
    call |= {"activation": hidden.prim.name, "attended": attended, "rotation": rotation, **tail}
    sites = [site, _torch.bound_arguments(quantize)["site"], down.site]
    call |= {"bias": down.bias, "fast_accum": down.fast_accum, "sites": sites}
    winner = substitution.offer(block_ops.ssb_finish, [call], context)
    if winner is None:
        nodes.erase_unused(nodes.between(start, at))
        return
    effects.substitute(at, substitution.emit_call(at, winner, call, down.site, context))
    context.kernels[site] = context.kernels[down.site]
    up.keep_all_but(own.start, own.stop, up.node, (up.x, up.x_scales), site, context)
    nodes.erase_with_inputs([at])
    up.erase()
    context.fusions["ssb_finish"] += 1


def _tail(recipe: Call) -> dict[str, Any] | None:
    """The gate and the residual's parts, if nothing else follows ``rescale``."""
    if recipe.prim is prims.rescale:
        return {"gate": None, "residual": []}
    if not _is_call(recipe, prims.add, prims.gate_residual) or not _is_call(recipe.args[0], prims.rescale):
        return None
    _, *gate, residual = recipe.args
    joined = _is_call(residual, prims.join) and residual.constants["dim"] == -2
    parts = list(residual.args) if joined else [residual]
    in_memory = all(isinstance(x, Node) for x in gate + parts)
    return {"gate": next(iter(gate), None), "residual": parts} if in_memory else None
