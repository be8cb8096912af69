"""Offer the code around attention to registered block ops. Only fused ops are matched, never arithmetic."""

import operator
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import block_ops, fused, prims
from qinductor.ops.recipe import Call, is_call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import columns, substitution
from qinductor.passes.fusion.absorb import recipe_of
from qinductor.passes.fusion.columns import Columns, Product
from qinductor.passes.fusion.heads import Heads, Stream, grouped_by_products


def substitute_block_ops(graph: Graph, context: Context) -> None:
    if context.selector is None:
        return
    for found in grouped_by_products(graph):
        if len(found) == 2:
            q, k = sorted(found, key=lambda heads: heads.streams[0].columns.start)
            _offer_prepare(q, k, context)
    for node in sorted(graph.find_nodes(op="call_function", target=fused.scaled_mm)):
        if down := node.users and Product.at(node):
            _offer_finish(down, context)


def _quantize_behind(product: Product) -> Any:
    """The plain ``quantize`` that feeds a product and nothing else."""
    source: Any = product.x.args[0] if product.x.target is operator.getitem else None
    is_quantize = isinstance(source, Node) and source.target is fused.quantize
    if not is_quantize or _torch.bound_arguments(source)["rule"]:
        return None
    private = set(source.users) == {product.x, product.x_scales}
    return (
        source if private and all({*nodes.readers(part)} == {product.node} for part in source.users) else None
    )


def _offer_prepare(q: Heads, k: Heads, context: Context) -> None:
    at, pairs = max(q.node, k.node), list(zip(q.streams, k.streams, strict=True))
    if not q.turns_like(k) or not q.joins_in_place:
        return
    if not all(_is_projection(*pair, {q.node, k.node}, at) for pair in pairs):
        return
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
    tables = zip(*(q.by_stream(table, at) for table in q.rope.args[1:]), strict=True)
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
        effects.substitute(heads.node, nodes.emit_cat(at, parts, q.token_dim))
    nodes.erase_with_inputs([q.node, k.node])
    for stream in q.streams:
        stream.product.erase()
    context.fusions["ssb_prepare"] += len(calls)


def _is_projection(q: Stream, k: Stream, passes: set[Node], at: Node) -> bool:
    """Whether k follows q in a product, v has room behind them, and only the passes read the first two."""
    product, first = q.product, q.columns
    quantize = _quantize_behind(product)
    if not (quantize and product.is_plain and effects.same_segment(quantize, at)) or q.eps != k.eps:
        return False
    v = (first.start + 2 * first.width, first.start + 3 * first.width)
    others = (own for view, own in product.views.items() if set(columns.value_readers(view)) - passes)
    return (
        k.columns == Columns(first.stop, first.width, first.head, first.heads_first)
        and product.splits_at(first.start, v[1])
        and all(own.within(*v) or not own.within(first.start, v[1]) for own in others)
    )


def _prepare_call(
    q: Stream, k: Stream, rope: prims.Primitive, tables: list[Node], at: Node, context: Context
) -> Any:
    product, start = q.product, q.columns.start
    quantize = _torch.bound_arguments(_quantize_behind(product))
    w, w_scales, bias = product.weights(at, start, start + 3 * q.columns.width)
    call = {name: quantize[name] for name in ("operands", "recipe")}
    call |= {"w": w, "dtype": product.dtype, "w_scales": w_scales}
    call |= {"bias": bias, "q_weight": q.weight, "k_weight": k.weight, "eps": q.eps, "rope": rope.name}
    sites = [quantize["site"], product.site, next(context.sites), next(context.sites)]
    return call | {"tables": tables, "fast_accum": product.fast_accum, "sites": sites}


def _hand_over(stream: Stream, results: Sequence[Node], at: Node, context: Context) -> list[Node]:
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
    if is_call(hidden, prims.rotate):
        hidden, rotation = hidden.args[0], hidden.constants["group"]
    if is_call(hidden, prims.concat) and len(hidden.args) == 2:
        attended, hidden = hidden.args
    if not is_call(hidden, prims.gelu, prims.gelu_tanh) or any(
        isinstance(x, Call) for x in (attended, *hidden.args)
    ):
        return
    up, tail = Product.behind(hidden.args[0]), _tail(down.recipe)
    if not (up and up.is_plain and tail) or not effects.same_segment(up.node, at) or up.dtype != down.dtype:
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
    if not is_call(recipe, prims.add, prims.gate_residual) or not is_call(recipe.args[0], prims.rescale):
        return None
    _, *gate, residual = recipe.args
    joined = is_call(residual, prims.join) and residual.constants["dim"] == -2
    parts = list(residual.args) if joined else [residual]
    in_memory = all(isinstance(x, Node) for x in gate + parts)
    return {"gate": next(iter(gate), None), "residual": parts} if in_memory else None
