"""Compute an unfused LoRA's term in its layer's GEMM, so that it is never written out."""

from collections.abc import Iterator
from functools import partial
from itertools import accumulate
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import recipe_of, set_recipe
from qinductor.passes.fusion.columns import Product
from qinductor.passes.products.limits import has_many_rows, runs_on_cuda, runs_on_templates

# Up to here a term costs an H100's tensor cores a third or less of what writing and reading it would.
_MAX_RANK = 128


def absorb_adapters(graph: Graph, context: Context) -> None:
    """``arrange_adapters`` has left each term as ``linear(hidden, up)``, added to views of its layer.

    It has noted the term on that layer, and ``quantize_linears`` has listed each GEMM's widths and terms.
    """
    gemms = [
        node for node in graph.nodes if "layers_and_terms" in node.meta and node.target is fused.scaled_mm
    ]
    products = [x for x in map(Product.at, gemms) if x and _pays(x, context)]
    if not any(has_many_rows(product.node) for product in products):
        return
    terms = {term for product in products for term in _terms_that_fit(product)}
    # The parts of a `join` must keep one form, so they lose their terms all together or not at all.
    while torn := [term for term in terms if any(_is_torn(reader, terms) for reader in _readers(term))]:
        terms.difference_update(torn)
    for product in products:
        layers = [
            (width, term if term in terms else None) for width, term in product.node.meta["layers_and_terms"]
        ]
        if any(term for _, term in layers):
            _add_low_rank(product, layers)
            context.fusions["gemm+lora"] += sum(term is not None for _, term in layers)
    views = {view for term in terms for view in nodes.aliases(term)}
    for reader in sorted({reader for term in terms for reader in _readers(term)}):
        _drop_terms(reader)
    nodes.erase_unused(views)


def _pays(product: Product, context: Context) -> bool:
    """The CUDA GEMM multiplies each column by its own layer's factors, and the templates by those of all."""
    ranks = [_rank(term) for _, term in product.node.meta["layers_and_terms"] if term]
    if ranks and runs_on_cuda(product, context):
        return max(ranks) <= _MAX_RANK
    return (
        bool(ranks)
        and runs_on_templates(product.x, product.dtype, context)
        and len(ranks) * max(ranks) <= _MAX_RANK
    )


def _rank(term: Node) -> int:
    """With its padding."""
    return -(-int(nodes.value(term.args[1]).shape[1]) // prims.LOW_RANK_STEP) * prims.LOW_RANK_STEP


def _terms_that_fit(product: Product) -> Iterator[Node]:
    layers = product.node.meta["layers_and_terms"]
    if any(width % prims.LOW_RANK_STEP for width, _ in layers):
        return
    for term in (term for _, term in layers if term):
        hidden, up = term.all_input_nodes
        is_ready = not {hidden, up} & nodes.dependents([product.node], before=term)
        known = all("adds_adapters" in x.meta or x.target is fused.map_rows for x in _readers(term))
        fits = nodes.value(up).dtype == product.dtype
        if fits and is_ready and known and effects.same_segment(product.node, term):
            yield term


def _readers(term: Node) -> set[Node]:
    views = nodes.aliases(term)
    return {reader for view in views for reader in nodes.readers(view) if reader not in views}


def _is_torn(reader: Node, terms: set[Node]) -> bool:
    if reader.target is not fused.map_rows:
        return False
    views = {view for term in terms for view in nodes.aliases(term)}
    return any(
        call.prim is prims.adapt and call.args[1] not in views for call in recipes.calls(recipe_of(reader))
    )


def _add_low_rank(product: Product, layers: list[tuple[int, Node | None]]) -> None:
    """Zeros give all layers one rank. One without an adapter has only zeros, and needs no ``down``."""
    at = product.node
    emit = partial(nodes.emit, at)
    factors = {term: term.all_input_nodes for _, term in layers if term}
    nodes.hoist([factor for both in factors.values() for factor in both], at)
    rank = max(map(_rank, factors))

    def padded(x: Node) -> Node:
        missing = rank - int(nodes.value(x).shape[-1])
        return emit(F.pad, x, (0, missing)) if missing else x

    like = next(iter(factors.values()))[1]
    ups = [
        padded(factors[term][1]) if term else emit("new_zeros", like, [width, rank]) for width, term in layers
    ]
    downs = [padded(hidden) for hidden, _ in factors.values()]
    down, up = nodes.emit_cat(at, downs, -1), nodes.emit_cat(at, ups, 0)
    columns = accumulate((width for width, _ in layers), initial=0)
    starts = [start for start, (_, term) in zip(columns, layers, strict=False) if term]
    set_recipe(
        at, Call(prims.low_rank, (product.recipe, down, up), {"rank": rank, "starts": tuple(starts[1:])})
    )


def _drop_terms(reader: Node) -> None:
    if reader.target is fused.map_rows:
        set_recipe(reader, recipes.bypassing(recipe_of(reader), [prims.adapt]))
    else:
        base: Any = reader.args[0]
        effects.substitute(reader, nodes.emit(reader, "to", base, nodes.value(reader).dtype))
        nodes.erase_unused([reader])
