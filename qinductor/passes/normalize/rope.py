"""Rewrite the RoPEs that no pattern can match as they stand, into forms that have one."""

import operator
from functools import partial

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.analysis.matcher import End, Lane, Match, MergedPairs, Op, Operand
from qinductor.passes.context import Context
from qinductor.passes.fusion.patterns import NEW_LAST_DIM

_X, _COS, _SIN = Operand("x"), Operand("cos"), Operand("sin")
_EVEN, _ODD = Lane(_X, 0), Lane(_X, 1)
_LANES = [Op("sub", input=_EVEN * _COS, other=_ODD * _SIN), _EVEN * _SIN + _ODD * _COS]
_BY_LANES = MergedPairs(Op("stack", tensors=_LANES, dim=NEW_LAST_DIM))
_FIRST, _SECOND = End(_X, -2, last=False), End(_X, -2, last=True)
_HALVES = [End(_X * _COS, -2, last=False) + -_SIN * _SECOND, End(_X * _COS, -2, last=True) + _SIN * _FIRST]
_BY_HALVES = Op("cat", tensors=_HALVES, dim=-2)


def normalize_rope(graph: Graph, context: Context) -> None:
    for node in list(graph.nodes):
        if _torch.is_erased(node):
            continue
        if nodes.name_of(node) == "view_as_real":
            _from_complex(node)
        elif nodes.name_of(node) in ("flatten", "reshape") and nodes.is_inference(node):
            _from_lanes(node)
            _from_halves(node)


def _from_complex(node: Node) -> None:
    """``view_as_real(view_as_complex(pairs) * turns)``, as in Qwen-Image."""
    (product,) = node.all_input_nodes
    found = nodes.name_of(product) == "mul" and nodes.arguments(product, "input", "other")
    for numbers, turns in (found, found[::-1]) if found and nodes.is_inference(node) else ():
        if nodes.name_of(numbers) == "view_as_complex" and isinstance(nodes.value(turns), torch.Tensor):
            (pairs,) = numbers.all_input_nodes
            fits = nodes.value(turns).dtype == torch.complex64 and not nodes.value(turns).is_conj()
            alone = len(product.users) == 1 and effects.same_segment(product, node)
            if fits and alone and nodes.same_shape(pairs, node):
                table = nodes.emit(node, torch.view_as_real, turns)
                cos, sin = (nodes.emit(node, "select", table, -1, lane) for lane in (0, 1))
                effects.substitute(node, _turn(node, pairs, table, _stack_second_column(node, cos, sin)))
                nodes.erase_unused([node, product, numbers])
                return


def _from_lanes(node: Node) -> None:
    """``even * cos - odd * sin`` and ``even * sin + odd * cos``, interleaved again, as in Wan."""
    for found in _BY_LANES.match(node, Match(node)):
        x, cos, sin = map(found.bound.__getitem__, ("x", "cos", "sin"))
        alone = all(len(part.users) == 1 for part in found.computed)
        if alone and nodes.same_shape(x, node) and nodes.same_shape(cos, sin) and nodes.value(cos).dim():
            wide = [nodes.emit(node, "float", table) for table in (cos, sin)]
            first = nodes.emit(node, torch.stack, wide, -1)
            turned = emit_by_matrices(node, x, first, _stack_second_column(node, *wide))
            effects.substitute(node, nodes.emit(node, "to", turned, nodes.value(node).dtype))
            nodes.erase_unused([node, *found.computed, *found.passed])
            return


def _from_halves(node: Node) -> None:
    """Each head as ``[2, D / 2]``, with tables of half its width and a sum for each half, as in LTX-2."""
    for found in () if _torch.is_erased(node) else _BY_HALVES.match(node.all_input_nodes[0], Match(node)):
        halves, *tables = map(found.bound.__getitem__, ("x", "cos", "sin"))
        (*rows, count, width), emit = nodes.value(halves).shape, partial(nodes.emit, node)
        fits = all(nodes.equal(nodes.value(table).shape[-2:], [1, width]) for table in tables)
        whole = nodes.equal([count, *nodes.value(node).shape], [2, *rows, 2 * width])
        inner = {node, *found.computed, *found.passed}
        if fits and whole and all(inner.issuperset(nodes.readers(part)) for part in found.computed):
            source = (
                halves.args[0] if nodes.is_reshape(halves) and effects.same_segment(halves, node) else halves
            )
            x = emit("float", source if nodes.same_shape(source, node) else emit("flatten", halves, -2))
            cos, sin = (emit(torch.cat, [emit("squeeze", table, -2)] * 2, -1) for table in tables)
            _replace_rounded(node, emit_by_halves(node, x, cos, sin))
            nodes.erase_unused(inner)
            return


def _replace_rounded(old: Node, new: Node) -> None:
    """If the old node is only rearranged and then cast to fewer bits, the new one is cast first."""
    chain = [old]
    while not (cast := matcher.rounding_of(chain[-1])):
        user, *others = [*nodes.readers(chain[-1])] or [old]
        rearranges = nodes.name_of(user) in ("reshape", "flatten", "swapaxes", "transpose", "permute")
        if others or user is old or not rearranges or not effects.same_segment(user, old):
            effects.substitute(old, nodes.emit(old, "to", new, nodes.value(old).dtype))
            return
        chain.append(user)
    new = nodes.emit(old, "to", new, nodes.value(cast).dtype)
    for step in chain[1:]:
        new = nodes.emit(step, step.target, new, *step.args[1:], **step.kwargs)
    effects.substitute(cast, new)
    nodes.erase_unused([cast, *chain[1:]])


def _stack_second_column(at: Node, cos: Node, sin: Node) -> Node:
    return nodes.emit(at, torch.stack, [nodes.emit(at, operator.neg, sin), cos], -1)


def _turn(at: Node, pairs: Node, on_even: Node, on_odd: Node) -> Node:
    emit = partial(nodes.emit, at)
    even, odd = (emit("narrow", pairs, -1, lane, 1) for lane in (0, 1))
    return emit(operator.add, emit(operator.mul, on_even, even), emit(operator.mul, on_odd, odd))


def emit_by_matrices(at: Node, x: Node, on_even: Node, on_odd: Node) -> Node:
    """``rope_matrix`` as its pattern spells it, in float32."""
    emit = partial(nodes.emit, at)
    return emit("flatten", _turn(at, emit("unflatten", emit("float", x), -1, (-1, 2)), on_even, on_odd), -2)


def emit_by_halves(at: Node, x: Node, cos: Node, sin: Node) -> Node:
    """``rope_halves`` as its pattern spells it."""
    emit, half = partial(nodes.emit, at), int(nodes.value(x).shape[-1]) // 2
    first, second = (emit("narrow", x, -1, start, half) for start in (0, half))
    swapped = emit(torch.cat, [emit(operator.neg, second), first], -1)
    return emit(operator.add, emit(operator.mul, x, cos), emit(operator.mul, swapped, sin))
