"""Spell out comfy-kitchen's fused norms and RoPEs, which ComfyUI calls, as the math that patterns know."""

import operator
import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.normalize import rope, writes

# A name tells of a norm that comes first, how columns are paired, a single input, and a write in place.
_ROPE = re.compile(r"(?:apply|rms)_rope(?P<halves>_split_half)?(?P<single>1)?(?P<in_place>_)?")
_NORMS = {"adaln": F.layer_norm, "rms_adaln": F.rms_norm}


def decompose_kitchen_ops(graph: Graph, context: Context) -> None:
    ops = {node: _torch.describe_op(node.target) for node in graph.nodes}
    names = {node: op.name for node, op in ops.items() if op.namespace == "comfy_kitchen"}
    found = {node: name for node, name in names.items() if name in _NORMS or _ROPE.fullmatch(name)}
    for node, name in found.items():
        first, *others = filter(nodes.tensors, node.all_input_nodes)
        if not nodes.is_inference(first) or not all(map(nodes.is_float, others)):
            continue
        if name in _NORMS:
            _modulate(node, _NORMS[name])
        elif form := _ROPE.fullmatch(name):
            _turn(node, form)
    if found:
        effects.number_segments(graph)


def _width(x: Node) -> int:
    return int(nodes.value(x).shape[-1])


def _modulate(node: Node, norm: Any) -> None:
    (x, scale, shift, eps), emit = _torch.bound_arguments(node).values(), partial(nodes.emit, node)
    scaled = emit(operator.mul, emit(norm, x, (_width(x),), eps=eps), emit(operator.add, 1, scale))
    effects.substitute(node, emit("to", emit(operator.add, scaled, shift), nodes.value(node).dtype))
    node.graph.erase_node(node)


def _turn(node: Node, form: re.Match[str]) -> None:
    """A table that is longer than the tokens is left to the op, which trims it."""
    arguments, count = [*_torch.bound_arguments(node).values()], 1 if form["single"] else 2
    inputs, (matrices, *rest) = arguments[:count], arguments[count:]
    weights, (eps, turned) = rest[:count], [*rest[count:], 0, 0][:2]
    unpacked = count == 1 or all(nodes.name_of(user) == "getitem" for user in node.users)
    widths = [int(nodes.value(turned)) or _width(x) for x in inputs]
    if not unpacked or not all(map(partial(_has_a_matrix_a_pair, matrices), inputs, widths)):
        return
    results, emit = [], partial(nodes.emit, node)
    for at, (x, width) in enumerate(zip(inputs, widths, strict=True)):
        if weights:
            x = emit(F.rms_norm, x, (_width(x),), weights[at] or weights[0], eps)
        front = x if width == _width(x) else emit(operator.getitem, x, (..., slice(None, width)))
        result = (_turn_halves if form["halves"] else _turn_pairs)(node, front, matrices)
        result = emit("to", result, nodes.value(inputs[at]).dtype)
        if front is not x:
            result = emit(torch.cat, [result, emit(operator.getitem, x, (..., slice(width, None)))], -1)
        results.append(result)

    users: dict[Node, Any] = {node: 0} if count == 1 else {user: user.args[-1] for user in node.users}
    for user, at in {} if form["in_place"] else users.items():
        effects.substitute(user, results[at])
    end = node.prev
    nodes.erase_unused([node, *users])
    for x, result in zip(inputs, results, strict=True) if form["in_place"] else ():
        writes.write(x, result, end.next)


def _has_a_matrix_a_pair(matrices: Node, x: Node, width: int) -> bool:
    rows, table = nodes.value(x).shape[:-1], nodes.value(matrices).shape
    sizes = zip(table[-4::-1], rows[::-1], strict=False)
    spreads = all(nodes.equal([own], [1]) or nodes.tie([own], [size]) for own, size in sizes)
    return spreads and len(table) <= len(rows) + 3 and nodes.equal(table[-3:], [width // 2, 2, 2])


def _turn_pairs(at: Node, x: Node, matrices: Node) -> Node:
    return rope.emit_by_matrices(
        at, x, *(nodes.emit(at, "select", matrices, -1, column) for column in (0, 1))
    )


def _turn_halves(at: Node, x: Node, matrices: Node) -> Node:
    """The diagonals stand for the cosines, and the other entries for the sines."""
    emit = partial(nodes.emit, at)
    a, b, c, d = (emit(operator.getitem, matrices, (..., row, column)) for row in (0, 1) for column in (0, 1))
    cos, sin = emit(torch.cat, [a, d], -1), emit(torch.cat, [emit(operator.neg, b), c], -1)
    return rope.emit_by_halves(at, emit("float", x), cos, sin)
