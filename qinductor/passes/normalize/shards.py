"""Turn a linear layer of DTensors into one of this rank's own shards, which the other passes can take.

Every collective stays where the model has it. A layer that DTensor would first redistribute is left alone.
"""

import math
import operator
import re
import sys
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import nodes
from qinductor.passes.context import Context


def open_sharded_linears(graph: Graph, context: Context) -> None:
    """The weights and biases then stand for their local shard."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    linears = {node: found for node in graph.nodes if (found := _local_operands(node))}
    while shared := [
        n for n, (_, *held) in linears.items() if any(h and h.users.keys() - linears for h in held)
    ]:
        del linears[shared[0]]
    inputs = {node for _, *held in linears.values() for node in held if node}
    for node in inputs:
        node.meta.update(example_value=_torch.local_shard(nodes.value(node)), is_shard=True)
        _torch.mark_static(node)
    for node in linears:
        _open(node, *_operands(node))


def _is_dtensor(node: Any) -> bool:
    from torch.distributed.tensor import DTensor

    return isinstance(nodes.value(node), DTensor)


def _operands(node: Node) -> list[Any]:
    found = nodes.name_of(node) == "linear" and nodes.arguments(node, "input", "weight", bias=None)
    return found or []


def _local_operands(node: Node) -> list[Any] | None:
    """A layer's input, weight and bias, if each rank computes its part of the result from its own parts."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    found = _operands(node)
    if not found or not all(map(_is_dtensor, filter(None, found))) or nodes.needs_gradient(node):
        return None
    if not all(held.op == "placeholder" and _torch.is_static(held) for held in filter(None, found[1:])):
        return None
    x, weight, bias, result = map(nodes.value, (*found, node))
    last = x.dim() - 1
    # The placements of input, weight and result along one dimension of the mesh, and that of the bias.
    ways: dict[Any, Any] = {
        (Replicate(), Shard(0), Shard(last)): Shard(0),
        (Shard(last), Shard(1), Partial()): Replicate(),
    }
    ways |= {(rows, Replicate(), rows): Replicate() for rows in (Replicate(), *map(Shard, range(last)))}
    biases = tuple(map(ways.get, zip(x.placements, weight.placements, result.placements, strict=True)))
    fits = None not in biases and (bias is None or (bias.dim() == 1 and bias.placements == biases))
    return (
        found if fits and weight.dim() == 2 and (nodes.has_static_shape(result) or _is_even(result)) else None
    )


def _is_even(traced: Any) -> bool:
    """Whether the whole shape follows from the shard's."""
    shape = list(_torch.local_shard(traced).shape)
    for placement, ranks in zip(traced.placements, traced.device_mesh.shape, strict=True):
        if placement.is_shard():
            shape[placement.dim] *= ranks
    return nodes.equal(shape, traced.shape)


def _open(node: Node, x: Node, weight: Node, bias: Node | None) -> None:
    traced = nodes.value(node)
    summed = zip(traced.device_mesh.shape, traced.placements, strict=True)
    ranks = math.prod(count for count, placement in summed if placement.is_partial())
    if bias and ranks > 1:
        bias = nodes.emit(node, operator.truediv, bias, ranks)
    local, passed = _local(x, node)
    y = nodes.emit(node, F.linear, local, weight, bias)
    whole = nodes.insert(node, _wrapper(traced), (y,), {}, traced)
    node.replace_all_uses_with(whole)
    nodes.erase_unused([node, *passed, *_skip_round_trips(whole, y)])


def _wrapper(traced: Any) -> Any:
    """A mesh and its placements cannot be a node's arguments in every release of torch."""
    from torch.distributed.tensor import DTensor

    mesh, placements = traced.device_mesh, traced.placements
    whole: Any = {"shape": traced.shape, "stride": traced.stride()} if nodes.has_static_shape(traced) else {}

    def from_local(local: Tensor) -> Tensor:
        return DTensor.from_local(local, mesh, placements, run_check=False, **whole)

    return from_local


def _method(node: Node) -> str:
    """Dynamo of torch 2.11 wraps DTensor's methods in functions, with names such as ``prim_to_local``."""
    name = getattr(node.target, "__name__", node.target) if node.op != "placeholder" else ""
    return re.sub("^prim[ _]", "", str(name))


def _moves_nothing(node: Node) -> bool:
    if _method(node) != "redistribute" or not _is_dtensor(node):
        return False
    before, after = nodes.value(node.args[0]), nodes.value(node)
    return (before.placements, before.dtype) == (after.placements, after.dtype)


def _local(x: Any, at: Node) -> tuple[Node, list[Node]]:
    """The shard of a DTensor, and the nodes that were passed on the way to it."""
    if _moves_nothing(x):
        local, passed = _local(x.args[0], at)
        return local, [x, *passed]
    if _method(x) == "from_local" and x.args:
        return x.args[0], [x]
    return nodes.insert(at, "to_local", (x,), {}, _torch.local_shard(nodes.value(x))), []


def _skip_round_trips(whole: Node, local: Node) -> Sequence[Node]:
    """Hand the shard straight to the nodes that unwrap it again. Returns what may now be unused."""
    passed = [whole]
    for user in list(whole.users):
        if _moves_nothing(user):
            passed += _skip_round_trips(user, local)
        elif _method(user) == "to_local":
            local.meta["example_value"] = nodes.value(user)  # of which later views were traced
            user.replace_all_uses_with(local)
            passed.append(user)
    return passed
