"""Read modulation that differs from token to token out of the few rows that it is picked from."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg

from qinductor import _torch
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.recipe import Call, Recipe
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import recipe_of, set_recipe

_MODULATIONS = (prims.modulate, prims.multiply, prims.gate_residual)
_OPS = (fused.quantize, fused.quantize_and_keep, fused.scaled_mm, fused.map_rows)
# Arithmetic that gives the same before a lookup as after it, if its other arguments are numbers.
_ELEMENTWISE = ("add", "sub", "mul", "neg", "tanh", "sigmoid")


class _Lookup(NamedTuple):
    """The operands of ``gather``."""

    table: Node
    rows: Node  # the number of each token's row


def absorb_lookups(graph: Graph, context: Context) -> None:
    """Inductor would write each scale, shift and gate out for every token, only to have it read back."""
    for node in [node for node in graph.nodes if node.target in _OPS]:
        before = node.all_input_nodes
        recipe = _with_lookups(recipe_of(node), node, context)
        if recipes.has(recipe, [prims.gather]):
            set_recipe(node, recipe)
            nodes.erase_with_inputs(before, also=("where", "index_select", *_ELEMENTWISE))


def _with_lookups(recipe: Recipe, at: Node, context: Context) -> Recipe:
    # In a `join`, each part's index would be read for the rows of the others too.
    if not isinstance(recipe, Call) or recipe.prim is prims.join:
        return recipe
    args = [_with_lookups(arg, at, context) for arg in recipe.args]
    for position, operand in enumerate(args):
        if position and recipe.prim in _MODULATIONS and (lookup := _emit_lookup(operand, at)):
            args[position] = Call(prims.gather, tuple(lookup))
            context.fusions["gathered modulation"] += 1
    return Call(recipe.prim, tuple(args), recipe.constants)


def _emit_lookup(node: Any, at: Node) -> _Lookup | None:
    if not isinstance(node, Node) or not nodes.is_inference(node) or not effects.same_segment(node, at):
        return None
    name, sources = nodes.name_of(node), node.all_input_nodes
    if name == "where":
        return _emit_choice(node, at)
    if len(sources) == 1 and (name in _ELEMENTWISE or nodes.is_cast(node)):
        lookup = _emit_lookup(sources[0], at)
        if lookup:
            args, kwargs = map_arg((node.args, node.kwargs), lambda _: lookup.table)
            return lookup._replace(table=nodes.emit(at, node.target, *args, **kwargs))
    if nodes.is_reshape(node) and _keeps_rows(sources[0], node):
        return _emit_lookup(sources[0], at)
    return _emit_indexing(node, at)


def _keeps_rows(before: Node, after: Node) -> bool:
    """Whether a reshape only adds dimensions in front, as broadcasting would."""
    shape = nodes.value(before).shape
    return nodes.equal(nodes.value(after).shape[-len(shape) :], shape)


def _emit_choice(node: Node, at: Node) -> _Lookup | None:
    """``where(mask, a, b)`` with a mask for each token, and rows that are the same for all."""
    found = nodes.arguments(node, "condition", "input", "other")
    result = nodes.value(node)
    if not found or result.dim() < 2 or not all(map(nodes.is_inference, found[1:])):
        return None
    mask, *rows = (nodes.value(x) for x in found)
    by_token = mask.dtype == torch.bool and nodes.equal(mask.shape[-2:], [result.shape[-2], 1])
    shared = all(nodes.equal((1, *x.shape)[-2:], [1, result.shape[-1]]) for x in rows)
    if not (by_token and shared) or any(x.dtype != result.dtype for x in rows):
        return None
    alike = nodes.emit(at, torch.broadcast_tensors, *(nodes.emit_with_rank(at, x, 2) for x in found[:0:-1]))
    table = nodes.emit_cat_as(
        at, [nodes.emit(at, operator.getitem, alike, part) for part in (0, 1)], -2, result.dtype
    )
    return _Lookup(table, nodes.emit(at, "to", found[0], torch.int32))


def _emit_indexing(node: Node, at: Node) -> _Lookup | None:
    """``table.index_select(-2, index)``, or ``table[index]`` on a matrix."""
    name = nodes.name_of(node)
    if name == "index_select" and (found := nodes.arguments(node, "input", "dim", "index")):
        table, dim, index = found
        picks_rows = dim in (-2, nodes.value(table).dim() - 2)
    elif name == "getitem" and isinstance(node.args[1], Node):
        table, index = node.args
        picks_rows = nodes.is_float(table) and nodes.value(table).dim() == 2
    else:
        return None
    rows, picked = nodes.value(table), nodes.value(index)
    if not picks_rows or rows.dim() < 2 or not nodes.tensors(index) or not picked.dim():
        return None
    counts = _torch.hint(rows.shape[-2]) or 0, _torch.hint(picked.numel()) or 0
    if picked.dtype not in (torch.int32, torch.int64) or not 1 < counts[0] < counts[1]:
        return None
    # The same lookup among the rows' numbers checks the bounds, and takes negative numbers as torch does.
    index = nodes.emit(
        at, node.target, _emit_row_numbers(table, at), *([0] if name == "index_select" else []), index
    )
    return _Lookup(table, nodes.emit(at, "unsqueeze", index, -1))


def _emit_row_numbers(table: Node, at: Node) -> Node:
    rows = nodes.value(table)
    kind: dict[str, Any] = {"dtype": torch.int32, "device": rows.device}
    with _torch.tracing(rows):
        traced = torch.arange(rows.shape[-2], **kind)
    return nodes.insert(at, torch.arange, [nodes.emit(at, "size", table, -2)], kind, traced)
