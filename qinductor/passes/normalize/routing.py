"""Use the range of the indices from ``topk``, with which a mixture of experts routes its tokens.

Models guard against numbers beyond the last expert, and each guard is a pass over all tokens.
"""

import operator

import torch
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import calls, matcher, nodes
from qinductor.passes.context import Context

# Longer lists are sorted by radix, in a pass for each byte.
_LONG_SORT = 4096


def simplify_routing(graph: Graph, context: Context) -> None:
    for node in [node for node in graph.nodes if nodes.name_of(node) == "topk"]:
        found = nodes.arguments(node, "input", "k", dim=-1, largest=True, sorted=True)
        if found and isinstance(found[2], int) and nodes.value(found[0]).dim():
            count = nodes.static_size(nodes.value(found[0]).shape[found[2]])
            for indices in _results(node, 1) if count > 0 else ():
                _simplify(indices, count)


def _simplify(indices: Node, count: int) -> None:
    held, clamps = [indices], []
    for node in held:
        users = [user for user in node.users if user.args and user.args[0] is node]
        clamps += [user for user in users if _is_idle_clamp(user, count)]
        held += [user for user in users if nodes.is_reshape(user) or user in clamps]
        held += [x for user in users if nodes.name_of(user) == "sort" for x in _results(user, 0)]
    uses = [(user, alias) for node in held for alias in nodes.aliases(node) for user in alias.users]
    if any(calls.may_write(user, alias) for user, alias in uses if user not in clamps):
        return
    for user in dict.fromkeys(user for user, node in uses if node in held and user.args[:1] == (node,)):
        name, length = nodes.name_of(user), _torch.hint(nodes.value(user.args[0]).numel()) or 0
        if name == "ge" and user.args[1:] and (matcher.constant(user.args[1]) or 0) >= count:
            _drop_fills(user)
        if name == "sort" and count <= 2**15 and length > _LONG_SORT:
            _narrow_sort(user, torch.uint8 if count <= 2**8 else torch.int16)
    for clamp in reversed(clamps):
        clamp.replace_all_uses_with(clamp.all_input_nodes[0])
        clamp.graph.erase_node(clamp)


def _results(node: Node, place: int) -> list[Node]:
    return [user for user in node.users if user.target is operator.getitem and user.args[1] == place]


def _is_idle_clamp(node: Node, count: int) -> bool:
    found = nodes.name_of(node) in ("clamp", "clamp_") and nodes.arguments(node, "input", min=None, max=None)
    if not found or not all(bound is None or type(bound) is int for bound in found[1:]):
        return False
    is_returned = node.graph.output_node() in {user for x in nodes.aliases(node) for user in x.users}
    return (found[1] or 0) <= 0 and (found[2] is None or found[2] >= count - 1) and not is_returned


def _drop_fills(never: Node) -> None:
    """For a mask that is false everywhere."""
    masks = nodes.aliases(never)
    if any(calls.may_write(user, mask) for mask in masks for user in mask.users):
        return
    for fill in [user for mask in masks for user in mask.users if user.args[1:2] == (mask,)]:
        x, name = fill.all_input_nodes[0], nodes.name_of(fill)
        # A copy may give way to its source only if that is a temporary which nothing else reads.
        is_private = (
            len(x.users) == 1
            and x.op != "placeholder"
            and not any(calls.may_alias(x, base) for base in x.all_input_nodes)
        )
        if name == "masked_fill_" or (name == "masked_fill" and is_private and nodes.same_shape(fill, x)):
            x.meta["example_value"] = nodes.value(fill)  # on whose memory later views were traced
            fill.replace_all_uses_with(x)
            fill.graph.erase_node(fill)
    nodes.erase_unused(masks)


def _narrow_sort(sort: Node, dtype: torch.dtype) -> None:
    keys, values = sort.all_input_nodes[0], _results(sort, 0)
    if len(values) + len(_results(sort, 1)) < len(sort.users):
        return
    sort.replace_input_with(keys, nodes.emit(sort, "to", keys, dtype))
    for narrow in values:
        users, traced = [*narrow.users], nodes.value(narrow)
        wide = nodes.insert(narrow.next, "to", [narrow, traced.dtype], {}, traced)
        narrow.replace_all_uses_with(wide, users.__contains__)
        with _torch.tracing(traced):
            narrow.meta["example_value"] = traced.to(dtype)
