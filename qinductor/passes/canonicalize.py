"""Respell a graph so that patterns meet fewer variants. No value changes."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes import effects, nodes

_OUT_OF_PLACE: dict[str, Callable[..., Any]] = {
    "iadd": operator.add,
    "imul": operator.mul,
    "add_": torch.add,
    "mul_": torch.mul,
    "addcmul_": torch.addcmul,
}


def canonicalize(graph: Graph) -> None:
    effects.mark_untraced_facts(graph)
    for rule in (_compute_then_write, _expand_addcmul, _name_the_dtype, _view_to_reshape):
        for node in list(graph.nodes):
            if nodes.is_float(node) and not nodes.needs_gradient(node):
                rule(node)
    effects.number_segments(graph)


def _compute_then_write(node: Node) -> None:
    """``x += y`` becomes ``x.copy_(x + y)``, and just ``x + y`` if nothing else can see the write."""
    function = _OUT_OF_PLACE.get(nodes.name_of(node))
    if function is None or not node.args or not all(map(nodes.is_float, node.all_input_nodes)):
        return
    target: Any = node.args[0]
    result = nodes.emit(node, function, *node.args, **node.kwargs)
    if nodes.value(result).dtype != nodes.value(node).dtype:
        result = nodes.emit(node, "to", result, nodes.value(node).dtype)
    if _is_private(target, node) and nodes.equal(nodes.value(result).stride(), nodes.value(node).stride()):
        # Later views were traced on the target's memory; its value keeps them recognisable as views.
        result.meta["example_value"] = nodes.value(target)
        _forget_storage(target)
        target.replace_all_uses_with(result, lambda user: user > node)
        node.replace_all_uses_with(result)
    else:
        node.replace_all_uses_with(nodes.emit(node, "copy_", target, result))
    node.graph.erase_node(node)


def _is_private(target: Node, write: Node) -> bool:
    """Whether a tensor is a temporary of the graph's own, of which no view exists at the write."""
    if not nodes.name_of(target) or effects.has_effect(target) or nodes.viewed(target):
        return False
    return not any(nodes.viewed(user) or effects.has_effect(user) for user in target.users if user < write)


def _forget_storage(node: Node) -> None:
    traced = nodes.value(node)
    with _torch.tracing(traced):
        node.meta["example_value"] = traced.new_empty_strided(traced.shape, traced.stride())


def _expand_addcmul(node: Node) -> None:
    found = nodes.name_of(node) == "addcmul" and nodes.arguments(node, "input", "tensor1", "tensor2")
    if found and all(nodes.is_float(x) and nodes.value(x).dtype == nodes.value(node).dtype for x in found):
        total = nodes.emit(node, operator.add, found[0], nodes.emit(node, operator.mul, *found[1:]))
        total.meta["example_value"] = nodes.value(node)
        node.replace_all_uses_with(total)
        node.graph.erase_node(node)


def _name_the_dtype(node: Node) -> None:
    """``x.type_as(y)`` and ``x.to(y)`` do not read ``y``, so they need not count among its users."""
    found = nodes.name_of(node) in ("type_as", "to") and nodes.arguments(node, "input", "other")
    if found and nodes.is_float(found[1]) and nodes.value(found[0]).device == nodes.value(node).device:
        node.op, node.target = "call_method", "to"
        node.args, node.kwargs = (found[0], nodes.value(node).dtype), {}


def _view_to_reshape(node: Node) -> None:
    """``reshape`` is ``view`` wherever that works, and survives a change in its input's strides."""
    if node.op == "call_method" and node.target in ("view", "view_as") and not node.kwargs:
        reinterprets = isinstance(node.args[1], torch.dtype)
        if not reinterprets and not effects.may_be_written(node):
            node.target = str(node.target).replace("view", "reshape")
