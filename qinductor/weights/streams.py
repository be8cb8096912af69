"""Wait for weights that another stream is still copying.

Dynamo traces an offloading hook's ``stream.synchronize()`` into the block's graph. There it comes after our
reading of the weights, and torch 2.11 drops it altogether. So the graph's waits are also done before it runs.
"""

from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from qinductor import _torch

_WAITS = ("synchronize", "wait_stream", "wait_event")


def after_waits(graph: Graph, compiled: Callable[..., Any]) -> Callable[..., Any]:
    waits = [_deferred(node) for node in graph.nodes if _is_wait(node)]
    if not waits:
        return compiled

    def call(*args: Any) -> Any:
        for wait in waits:
            wait()
        return compiled(*args)

    return call


def _is_wait(node: Node) -> bool:
    """A method of a stream, or in later releases an op on the streams' numbers."""
    if node.op == "call_method":
        return node.target in _WAITS and not node.kwargs and all(map(_torch.fetches_object, node.args))
    op = _torch.describe_op(node.target)
    return op.namespace == "streams" and op.name.startswith(_WAITS) and not node.all_input_nodes


def _deferred(argument: Any) -> Callable[[], Any]:
    """A function that computes a node's value. It holds no node, so the graph may be freed."""
    if not isinstance(argument, Node):
        return lambda: argument
    target, parts = argument.target, [*map(_deferred, argument.args)]

    def compute() -> Any:
        first, *rest = (part() for part in parts)
        return getattr(first, target)(*rest) if isinstance(target, str) else target(first, *rest)

    return compute
