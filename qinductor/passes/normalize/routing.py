"""Use the range of the indices from ``topk``, with which a mixture of experts routes its tokens.

Models guard against numbers beyond the last expert, and each guard is a pass over all tokens.
"""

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
            for indices in nodes.results(node, 1) if count > 0 else ():
                _simplify(indices, count)


def _simplify(indices: Node, count: int) -> None:
    """For indices below ``count``. Unless they are written, reshapes, sorts and clamps keep them so."""
    in_range, clamps = [indices], list[Node]()
    for node in in_range:
        clamps += [user for user in _calls_on(node, "clamp", "clamp_") if _is_idle_clamp(user, count)]
        in_range += [x for x in node.users if x in clamps or (nodes.is_reshape(x) and x.args[0] is node)]
        in_range += [values for sort in _calls_on(node, "sort") for values in nodes.results(sort, 0)]
    uses = [(user, alias) for node in in_range for alias in nodes.aliases(node) for user in alias.users]
    if any(calls.may_write(user, alias) for user, alias in uses if user not in clamps):
        return
    for node in reversed(in_range):  # narrowing a sort gives its readers another node
        for test in _calls_on(node, "ge"):
            limit = matcher.constant(test.args[1]) if test.args[1:] else None
            if limit is not None and limit >= count:
                _drop_fills(test)
        if count <= 2**15 and (_torch.hint(nodes.value(node).numel()) or 0) > _LONG_SORT:
            for sort in _calls_on(node, "sort"):
                _narrow_sort(sort, torch.uint8 if count <= 2**8 else torch.int16)
    for clamp in reversed(clamps):
        clamp.replace_all_uses_with(clamp.all_input_nodes[0])
        clamp.graph.erase_node(clamp)


def _calls_on(x: Node, *names: str) -> list[Node]:
    """Those that take it as their first argument, and have no ``out``."""
    users = (user for user in x.users if user.args[:1] == (x,) and "out" not in user.kwargs)
    return [user for user in users if nodes.name_of(user) in names]


def _is_idle_clamp(node: Node, count: int) -> bool:
    found = nodes.arguments(node, "input", min=None, max=None)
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
        if _gives_way(fill):
            x = fill.all_input_nodes[0]
            x.meta["example_value"] = nodes.value(fill)  # on whose memory later views were traced
            fill.replace_all_uses_with(x)
            fill.graph.erase_node(fill)
    nodes.erase_unused(masks)


def _gives_way(fill: Node) -> bool:
    """Whether the source of a fill can stand for it. That of a copy must be a temporary with no other use."""
    x, name = fill.all_input_nodes[0], nodes.name_of(fill)
    if name not in ("masked_fill", "masked_fill_") or not all(map(nodes.is_inference, (x, fill))):
        return False
    is_shared = x.op == "placeholder" or any(calls.may_alias(x, base) for base in x.all_input_nodes)
    is_alike = nodes.same_shape(x, fill) and nodes.equal(nodes.value(x).stride(), nodes.value(fill).stride())
    return name == "masked_fill_" or (len(x.users) == 1 and is_alike and not is_shared)


def _narrow_sort(sort: Node, dtype: torch.dtype) -> None:
    keys, values = sort.all_input_nodes[0], nodes.results(sort, 0)
    if len(values) + len(nodes.results(sort, 1)) < len(sort.users):
        return
    sort.replace_input_with(keys, nodes.emit(sort, "to", keys, dtype))
    for narrow in values:
        users, traced = [*narrow.users], nodes.value(narrow)
        wide = nodes.insert(narrow.next, "to", [narrow, traced.dtype], {}, traced)
        narrow.replace_all_uses_with(wide, users.__contains__)
        with _torch.tracing(traced):
            narrow.meta["example_value"] = traced.to(dtype)
