"""Rewrite a graph so that patterns meet fewer forms of the same math. No value changes."""

import operator

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import calls, effects, nodes
from qinductor.passes.context import Context
from qinductor.passes.normalize import widths, writes


def canonicalize(graph: Graph, context: Context) -> None:
    for node in graph.find_nodes(op="call_method", target="t_"):
        _transpose_out_of_place(node)
    effects.mark_untraced_facts(graph)
    widths.specialize_widths(graph)
    widths.specialize_cuts(graph)
    for rule in (
        _drop_whole_slice,
        writes.compute_then_write,
        _expand_addcmul,
        _name_the_dtype,
        _view_to_reshape,
    ):
        for node in list(graph.nodes):
            if nodes.is_inference(node):
                rule(node)
    for node in graph.find_nodes(op="call_function", target=torch.empty_like):
        writes.stack_written_lanes(node)
    for write in graph.find_nodes(op="call_method", target="copy_"):
        if not _torch.is_erased(write):
            writes.join_written_halves(write)
    for x in graph.find_nodes(op="placeholder"):
        writes.write_once_at_end(x)
    effects.number_segments(graph)


def _transpose_out_of_place(node: Node) -> None:
    """``x.t_()`` on a temporary becomes ``x.t()``. Until then, ``x`` was traced in the shape it ends with."""
    traced = nodes.value(node)
    same = [other for other in node.graph.nodes if nodes.value(other) is traced]
    earlier = [other for other in same if other < node]
    once = [other for other in same if calls.reshapes_in_place(other)] == [node]
    if once and earlier and nodes.name_of(earlier[0]) and not effects.has_effect(earlier[0]):
        with _torch.tracing(traced):
            before = traced.t()
        node.target = "t"
        for other in earlier:
            other.meta["example_value"] = before
            other.replace_all_uses_with(node, lambda user: user > node)


def _drop_whole_slice(node: Node) -> None:
    """A write to ``x[:]`` is one to ``x``."""
    if nodes.name_of(node) == "getitem" and node.args[1] == slice(None) and nodes.is_float(node.args[0]):
        node.replace_all_uses_with(node.all_input_nodes[0])
        node.graph.erase_node(node)


def _expand_addcmul(node: Node) -> None:
    found = nodes.name_of(node) == "addcmul" and nodes.arguments(node, "input", "tensor1", "tensor2")
    if (
        found
        and all(map(nodes.is_float, found))
        and all(nodes.value(x).dtype == nodes.value(node).dtype for x in found[1:])
    ):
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
