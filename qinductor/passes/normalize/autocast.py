"""Drop the ``autocast`` switches that change nothing, since no fusion may cross a switch."""

import torch
from torch.fx import Graph, Node

from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context

# Arithmetic that `autocast` leaves alone on every device.
_UNTOUCHED = ("add", "sub", "mul", "neg", "view_as_complex", "view_as_real", "size")


def drop_idle_autocasts(graph: Graph, context: Context) -> None:
    for leave in [node for node in graph.nodes if nodes.name_of(node) == "_exit_autocast"]:
        (enter,) = leave.all_input_nodes
        if len(enter.users) == 1 and not leave.users and all(map(_is_untouched, nodes.between(enter, leave))):
            graph.erase_node(leave)
            graph.erase_node(enter)


def _is_untouched(node: Node) -> bool:
    name, given = nodes.name_of(node), [x for source in node.all_input_nodes for x in nodes.tensors(source)]
    if name in ("cat", "stack"):  # on a CPU, `autocast` widens their parts
        return all(x.dtype == torch.float32 for x in given)
    moves = nodes.is_reshape(node) or nodes.is_cast(node) or nodes.viewed(node)
    return bool(name and (name in _UNTOUCHED or moves or not given)) and not effects.has_effect(node)
