"""Under Dynamo a quantized ``weight`` is an op's result, and a write to that would be lost.

So a graph that writes to it, or hands it to code that might, is not compiled, whatever the backend.
"""

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from qinductor import _torch
from qinductor.layouts.weight import EFFECTIVE_WEIGHT


def traced_weight(parts: list[Tensor], form: str, dtype: torch.dtype) -> Tensor:
    weight = EFFECTIVE_WEIGHT(parts, form, dtype)
    if torch.compiler.is_dynamo_compiling():
        _watch_last_weight()
    return weight


@torch.compiler.assume_constant_result
def _watch_last_weight() -> bool:
    """Dynamo runs this while it traces."""
    node = next(node for node in reversed(_torch.graph_so_far().nodes) if node.target is EFFECTIVE_WEIGHT)
    _torch.reset_version(node.meta["example_value"])
    _torch.before_backend(_refuse_writes)
    return True


def _refuse_writes(gm: GraphModule) -> None:
    for graph in (module.graph for module in gm.modules() if isinstance(module, GraphModule)):
        decoded = graph.find_nodes(op="call_function", target=EFFECTIVE_WEIGHT)
        weights = {id(x.untyped_storage()) for node in decoded for x in _values(node)}
        for node in graph.nodes:
            aliases = [x for x in _values(node) if id(x.untyped_storage()) in weights]
            if any(map(_torch.version, aliases)):
                _torch.leave_uncompiled("it writes to a quantized weight, and the write would be lost")
            if aliases and graph is gm.graph and any(user.op == "output" for user in node.users):
                _torch.leave_uncompiled("it hands a quantized weight out, and a write to that would be lost")


def _values(node: Node) -> list[Tensor]:
    return [x for x in _torch.tensors_in(node.meta.get("example_value")) if not _torch.is_subclass(x)]
