"""Run the norm of q or k and its rotary embedding as one pass.

This is not a consumer of the GEMM, because in a double block one RoPE covers the outputs of two.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch.nn.functional as F
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor import _torch
from qinductor.ops import prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.analysis.matcher import End, Match, Op, Operand
from qinductor.passes.context import Context
from qinductor.passes.fusion import patterns
from qinductor.passes.fusion.absorb import Absorption, emit_pass, has_static_rows
from qinductor.passes.fusion.columns import Columns, columns_of

# Up to this many values a pass takes the time of its launch, and Inductor can join it with its neighbours.
_FEW_VALUES = 1 << 18
# `rope_halves` finds a column's partner in the same tile.
_HALVED_HEADS = (16, 32, 64, 128, 256)

_WITH_REST = Op("cat", tensors=[Operand("turned"), End(Operand("x"), -1, last=True)], dim=patterns.LAST_DIM)
_FIRST_COLUMNS = End(Operand("x"), -1, last=False)
_TWICE = Op("cat", tensors=[Operand("half"), Operand("half")], dim=patterns.LAST_DIM)


def fuse_head_norm_and_rope(graph: Graph, context: Context) -> None:
    # Going backwards meets the cast that ends a RoPE before the RoPE, so the cast is absorbed too.
    for node in reversed(list(graph.nodes)):
        if nodes.is_inference(node) and not _torch.is_erased(node):
            for rope, absorption in _ropes_at(node):
                fits = rope.prim is not prims.rope_halves or rope.constants["head"] in _HALVED_HEADS
                if fits and any(fuse(rope, absorption, context) for fuse in (_across_heads, _by_head)):
                    break


def _ropes_at(node: Node) -> Iterator[tuple[Call, Absorption]]:
    """The readings as a RoPE. One that turns only the first columns has tables narrower than its rows."""
    yield from Absorption(node).readings(node, prims.ROPES.__contains__)
    for joined in _WITH_REST.match(node, Match(node)):
        absorption = Absorption(node).taking([*joined.computed, *joined.passed])
        kinds = (prims.rope, prims.rope_halves)
        for rope, grown in absorption.readings(joined.bound["turned"], kinds.__contains__):
            for found in _FIRST_COLUMNS.match(rope.args[0], joined):
                x = found.bound["x"]
                if nodes.same_shape(x, node) and nodes.static_size(nodes.value(x).shape[-1]) % 2 == 0:
                    head = {"head": nodes.static_size(nodes.value(x).shape[-1])} if rope.constants else {}
                    whole = Call(rope.prim, (x, *rope.args[1:]), {**rope.constants, **head})
                    yield whole, grown.taking(found.passed)


def _by_head(rope: Call, absorption: Absorption, context: Context) -> bool:
    """Each head is a row of the pass."""
    at = absorption.at
    normed, absorption = absorption.grow(rope.args[0], (*prims.NORMS, prims.adapt, prims.join).__contains__)
    recipe = replace(rope, args=(normed, *rope.args[1:]))
    if not (recipes.has(recipe, prims.NORMS) or _is_slow_alone(recipe)) or not has_static_rows(recipe):
        return False
    recipe = replace(rope, args=(normed, *_tables(rope, at)))
    absorption.finish(emit_pass(recipe, at, nodes.value(at), context))
    context.count_fusion(recipe, "{}")
    return True


def _across_heads(rope: Call, absorption: Absorption, context: Context) -> bool:
    """The norm comes before the split into heads, so a row of the pass holds all of a token's."""
    at, rows = absorption.at, rope.args[0]
    while (base := nodes.viewed(rows)) and effects.same_segment(rows, at) and not effects.has_effect(rows):
        rows, absorption = base, absorption.taking([rows])
    heads = columns_of(nodes.value(rope.args[0]), nodes.value(rows)) if nodes.is_inference(rows) else None
    if not (heads and heads.head and nodes.equal([heads.width], nodes.value(rows).shape[-1:])):
        return False
    normed, absorption = absorption.grow(rows, (*prims.NORMS, prims.adapt).__contains__)
    if not recipes.has(normed, prims.NORMS) or not has_static_rows(normed):
        return False
    recipe = replace(rope, args=(normed, *(_along_row(table, heads, at) for table in _tables(rope, at))))
    result = emit_pass(recipe, at, nodes.value(rows), context, nodes.value(at).dtype)
    absorption.finish(heads.emit(at, result, 0))
    context.count_fusion(recipe, "{}")
    return True


def _tables(rope: Call, at: Node) -> list[Node]:
    """With a value for every column of a head. Those that are not turned have an angle of zero."""
    tables = [patterns.as_node(table, at) for table in rope.args[1:]]
    missing = int(nodes.value(rope.args[0]).shape[-1] - nodes.value(tables[0]).shape[-1])
    if not missing:
        return tables
    return [nodes.emit(at, F.pad, x, (0, missing), value=v) for x, v in zip(tables, (1, 0), strict=True)]


def _along_row(table: Node, heads: Columns, at: Node) -> Recipe:
    """A table for heads, read in place as one for whole rows. If each head has its own, a copy would cost."""
    shape: tuple[int, ...] = (heads.width // heads.head, heads.head)
    if twice := next(_TWICE.match(table, Match(at)), None):
        table, shape = twice.bound["half"], (shape[0], 2, heads.head // 2)
    if not nodes.equal([nodes.value(table).stride(-1)], [1]):
        table = nodes.emit(at, "contiguous", table)  # each head loads it again, which must go in vectors
    table = nodes.emit_with_rank(at, table, nodes.value(at).dim())
    table = nodes.emit(at, "transpose", table, -2, -3) if heads.heads_first else table
    return Call(prims.as_row, (nodes.emit(at, "unsqueeze", table, -2) if twice else table,), {"shape": shape})


def _is_slow_alone(rope: Call) -> bool:
    """Whether a RoPE reads much that lies in memory anyway, which Inductor does well below memory's speed."""
    x = recipes.encode(rope)[0][0]
    if rope.prim is prims.rope or recipes.has(rope, [prims.join]):
        return False
    while base := nodes.viewed(x):
        x = base
    in_memory = nodes.name_of(x) in ("linear", "rms_norm")
    return in_memory and not statically_known_true(nodes.value(x).numel() <= _FEW_VALUES)
