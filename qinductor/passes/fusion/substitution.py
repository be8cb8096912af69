"""Offer calls to the ops that are registered for them. Unless one wins, the graph stays as it is."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.ops import fused, registry
from qinductor.ops.registry import Candidate
from qinductor.passes.analysis import effects, nodes
from qinductor.passes.context import Context
from qinductor.reporting import Kernel


def substitute_fused_ops(graph: Graph, context: Context) -> None:
    wanted = [op for op in fused.DEFINITIONS if registry.registered(op)]
    for node in [node for node in graph.nodes if node.target in wanted]:
        substitute(node, context)


def substitute(node: Node, context: Context) -> None:
    call = _torch.bound_arguments(node)
    if winner := offer(node.target, [call], context):
        result = emit_call(node, winner, call, call["site"], context)
        if isinstance(nodes.value(node), Sequence):
            for part in list(node.users):
                effects.substitute(part, nodes.emit(node, operator.getitem, result, part.args[1]))
                node.graph.erase_node(part)
        else:
            effects.substitute(node, result)
        node.graph.erase_node(node)


def offer(target: Any, calls: Sequence[Mapping[str, Any]], context: Context) -> Candidate | None:
    """The op that wins these calls, whose tensors are nodes."""
    traced = [{name: _traced(argument) for name, argument in call.items()} for call in calls]
    return context.selector.winner(target, traced, context.notes) if context.selector else None


def _traced(argument: Any) -> Any:
    return [*map(nodes.value, argument)] if isinstance(argument, list | tuple) else nodes.value(argument)


def emit_call(at: Node, winner: Candidate, call: Mapping[str, Any], site: int, context: Context) -> Node:
    """If the op is traced into fused ops, their entry in the report takes the place of this one."""
    result = nodes.emit(at, winner.op, **winner.takes(call))
    shape = " x ".join(map(str, nodes.tensors(result)[0].shape))
    context.kernels[site] = Kernel(registry.name_of(winner.target), shape, winner.name)
    return result
