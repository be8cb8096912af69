"""Spell out what a quantized tensor subclass does in a linear layer, as AOTAutograd would do later."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from qinductor import _torch
from qinductor.ops import codes
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context


def open_subclasses(graph: Graph, context: Context) -> None:
    for node in list(graph.nodes):
        found = nodes.name_of(node) == "linear" and nodes.arguments(node, "input", "weight", bias=None)
        if found and _holds_codes(found[1]) and not nodes.needs_gradient(node):
            x, weight, bias = found
            if nodes.is_float(x) and (bias is None or nodes.is_float(bias)):
                _open(node, x, weight, bias)


def _holds_codes(weight: Node) -> bool:
    parts = _torch.parts_of(nodes.value(weight)).values()
    plain = not any(map(_torch.is_subclass, parts))
    return weight.op == "placeholder" and plain and any(part.dtype in codes.EIGHT_BIT for part in parts)


def _open(node: Node, x: Node, weight: Node, bias: Node | None) -> None:
    traced = nodes.value(weight)
    parts = _torch.parts_of(traced)

    def linear(x: Tensor, bias: Tensor | None, *tensors: Tensor) -> Tensor:
        return F.linear(x, _torch.with_parts(traced, dict(zip(parts, tensors, strict=True))), bias)

    inner = _torch.trace_to_aten(linear, nodes.value(x), nodes.value(bias), *parts.values())
    (result,) = inner.output_node().all_input_nodes
    expected = nodes.value(node)
    alike = result.meta["val"].dtype == expected.dtype and nodes.equal(
        result.meta["val"].stride(), expected.stride()
    )
    if not alike or inner.find_nodes(op="get_attr"):
        return
    arguments = [x, bias, *(nodes.emit(node, getattr, weight, name) for name in parts)]
    copies: dict[Node, Any] = dict(zip(inner.find_nodes(op="placeholder"), arguments, strict=True))
    for call in inner.nodes:
        if call.op == "call_function":
            args, kwargs = map_arg((call.args, call.kwargs), copies.__getitem__)
            target = call.target
            if operands := _torch.int_mm_operands(target, args):
                target, args = _torch.int_mm, operands
            copies[call] = nodes.insert(node, target, args, kwargs, call.meta.get("val"))
    # The copy stands apart from any write that made the result, and takes the place of the layer's output.
    effects.substitute(node, nodes.emit(node, "clone", copies[result]))
    nodes.erase_unused([node, *(copy for copy in copies.values() if copy not in (x, bias))])
