"""Give the linear layers that diffusers loaded from GGUF the form of layers from ``load_``."""

import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from qinductor.layouts.gguf import TYPES
from qinductor.layouts.weight import EFFECTIVE_WEIGHT, QuantizedWeight
from qinductor.ops import fused
from qinductor.passes.analysis import linears, nodes
from qinductor.passes.context import Context


@fused.composite
def _gguf_parts(rows: Tensor, kind: str) -> list[Tensor]:
    return [*TYPES[kind].parts_of(rows).values()]


def open_gguf_weights(graph: Graph, context: Context) -> None:
    for node in [*filter(_is_in_gguf_layer, graph.nodes)]:
        weight = linears.operands(node)[1]
        steps = _ancestors(weight) if weight else []
        held = [step for step in steps if step.op == "placeholder"]
        # Dynamo guards the type, by which the layer has looked up its decoder.
        kind = (
            getattr(getattr(context.values[held[0]], "quant_type", None), "name", "")
            if len(held) == 1
            else ""
        )
        rows = next((step for step in steps if step.target is Tensor), None)  # the bytes without their class
        if kind not in TYPES or rows is None or nodes.value(rows).dtype != torch.uint8:
            continue
        layout, (n, k) = TYPES[kind], map(int, nodes.value(weight).shape)
        made = nodes.emit(node, _gguf_parts, rows, kind)
        parts = {
            name: rows if name == "codes" else nodes.emit(node, operator.getitem, made, at)
            for at, name in enumerate(layout.part_types(n, k))
        }
        for part in parts.values():
            part.meta["is_part"] = True
        text = QuantizedWeight(layout, (n, k), parts).text  # type: ignore[arg-type]
        node.replace_input_with(
            weight, nodes.emit(node, EFFECTIVE_WEIGHT, [*parts.values()], text, nodes.value(weight).dtype)
        )
        nodes.erase_unused(steps)


def _is_in_gguf_layer(node: Node) -> bool:
    _, module = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("", None))
    return nodes.name_of(node) == "linear" and getattr(module, "__name__", "") == "GGUFLinear"


def _ancestors(node: Node) -> list[Node]:
    found = [node]
    for step in found:
        found += [source for source in step.all_input_nodes if source not in found]
    return found
