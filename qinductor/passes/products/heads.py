"""Norm and turn the heads of q and k in their GEMM, wherever their columns lie in it."""

from collections.abc import Sequence
from functools import partial

from torch.fx import Graph, Node

from qinductor.cuda.sm90 import gemm
from qinductor.ops import prims
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion import columns
from qinductor.passes.fusion.columns import Product
from qinductor.passes.fusion.heads import Heads, grouped_by_products
from qinductor.passes.products.limits import has_many_rows, runs_on_cuda


def absorb_heads(graph: Graph, context: Context) -> None:
    groups = grouped_by_products(graph)
    # A short stream goes with a long one, so that their outputs can be joined without a copy.
    if any(has_many_rows(stream.product.node) for passes in groups for stream in passes[0].streams):
        for passes in groups:
            # An earlier group may have replaced one of the products.
            passes = [heads for old in passes if (heads := Heads.at(old.node))]
            streams = range(len(passes[0].streams)) if passes else ()
            if passes and passes[0].joins_in_place and all(_fits(passes, at, context) for at in streams):
                _absorb(passes, context)


def _span(product: Product) -> tuple[int, int]:
    """The columns that are cut into heads. Any others are better off with the widest tile."""
    cut = [own for own in product.views.values() if own.head]
    return min(own.start for own in cut), max(own.stop for own in cut)


def _fits(passes: Sequence[Heads], at: int, context: Context) -> bool:
    product = passes[0].streams[at].product
    start, stop = _span(product)
    if (
        not runs_on_cuda(product, context)
        or not product.splits_at(start, stop)
        or (stop - start) % gemm.PIECE
    ):
        return False
    for heads in passes:
        stream = heads.streams[at]
        own = stream.columns
        given = {stream.weight, *heads.rope.args[1:], *(x.product.x for x in heads.streams)}
        aligned = own.head in gemm.HEADS and own.head < stop - start and (own.start - start) % own.head == 0
        is_ready = not given & nodes.dependents([product.node], before=heads.node)
        alone = product.readers_of(own) == [heads.node] and effects.same_segment(product.node, heads.node)
        if not (aligned and is_ready and alone):
            return False
    return True


def _absorb(passes: Sequence[Heads], context: Context) -> None:
    passes = sorted(passes, key=lambda heads: heads.streams[0].columns.start)
    tables = {heads.node: _tables(heads) for heads in passes}
    turned: dict[Node, list[Node]] = {heads.node: [] for heads in passes}
    for at, product in enumerate(stream.product for stream in passes[0].streams):
        start, stop = _span(product)
        steps = partial(_with_heads, passes=passes, at=at, first=start, tables=tables)
        result = product.hand_over(start, stop, steps, context)
        for view, own in product.views.items():
            if own.within(start, stop):
                columns.redirect(view, own.emit(product.node, result, start))
        for heads in passes:
            turned[heads.node].append(heads.streams[at].columns.emit(heads.node, result, start))
    for heads in passes:
        effects.substitute(heads.node, nodes.emit_cat(heads.node, turned[heads.node], heads.token_dim))
        context.fusions["gemm+norm+rope"] += 1
    nodes.erase_with_inputs([*turned, *(x for both in tables.values() for pair in both for x in pair)])
    for stream in passes[0].streams:
        stream.product.erase()


def _tables(heads: Heads) -> list[tuple[Node, ...]]:
    """Those of each stream. Each head loads them again, so they are cast to 16 bits."""
    at = heads.node
    narrow = (nodes.emit(at, "to", table, nodes.value(at).dtype) for table in heads.rope.args[1:])
    return list(zip(*(heads.by_stream(table, at) for table in narrow), strict=True))


def _with_heads(
    recipe: Call, passes: Sequence[Heads], at: int, first: int, tables: dict[Node, list[tuple[Node, ...]]]
) -> Call:
    """The recipe of stream number ``at``, for a GEMM that begins at column ``first``."""
    turns: list[tuple[Heads, dict[str, int]]] = []
    for heads in passes:
        stream = heads.streams[at]
        limits = {"start": stream.columns.start - first, "stop": stream.columns.stop - first}
        recipe = Call(prims.head_norm, (recipe, stream.weight), {"eps": stream.eps, **limits})
        if turns and turns[-1][1]["stop"] == limits["start"] and turns[-1][0].turns_like(heads):
            turns[-1][1]["stop"] = limits["stop"]
        else:
            turns.append((heads, limits))
    for heads, limits in turns:
        recipe = Call(prims.PRIMS[f"head_{heads.rope.prim.name}"], (recipe, *tables[heads.node][at]), limits)
    return recipe
