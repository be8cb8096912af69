"""What a node may do besides computing its value, and so what a rewrite must not move code across."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch.fx import Graph, Node

from qinductor.ops import fused
from qinductor.passes.analysis import calls, nodes

_SEES_STRIDES = {"as_strided", "stride", "storage_offset", "view", "view_as_complex", "data_ptr"}


def has_effect(node: Node) -> bool:
    """Whether a node may write to a tensor or switch a mode, such as autocast. Unknown code counts."""
    # A call such as `requires_grad_` changes its tensor and writes no value.
    changes_tensor = nodes.name_of(node) in ("requires_grad_", "detach_")
    return changes_tensor or not calls.has_result(node) or bool(calls.written(node))


def mark_untraced_facts(graph: Graph) -> None:
    """Mark the nodes of which the traced value does not tell the whole truth."""
    # Dynamo keeps one fake tensor for each real one, so it shows only the shape that the tensor ends with.
    reshaped = {id(nodes.value(node.args[0])) for node in graph.nodes if calls.reshapes_in_place(node)}
    dual = False
    for node in graph.nodes:
        dual |= nodes.name_of(node) in ("_make_dual", "make_dual")
        node.meta.update(reshaped_in_place=id(nodes.value(node)) in reshaped, may_be_dual=dual)
    inputs = graph.find_nodes(op="placeholder")
    holders = Counter(storage for node in inputs for storage in nodes.storages(node))
    for node in inputs:
        node.meta["shares_memory"] = any(holders[storage] > 1 for storage in nodes.storages(node))


def number_segments(graph: Graph) -> None:
    """Number the stretches between effects. Within one, a node may run at any later point."""
    segment = 0
    for node in graph.nodes:
        effect = has_effect(node)
        node.meta["segment"] = segment + effect
        segment += 2 * effect


@contextmanager
def ignored(graph: Graph) -> Iterator[None]:
    """Put all nodes in one segment for a while, to see what would match then."""
    segments = {node: node.meta.pop("segment", None) for node in graph.nodes}
    yield
    for node, segment in segments.items():
        node.meta["segment"] = segment


def same_segment(a: Node, b: Node) -> bool:
    return a.meta.get("segment") == b.meta.get("segment")


def may_be_written(node: Node) -> bool:
    """Whether the graph may write to a node's memory, through whichever tensor."""
    return any(calls.may_write(user, alias) for alias in _may_share_memory(node) for user in alias.users)


def is_surely_written(node: Node) -> bool:
    """Unknown code does not count."""
    return any(alias in calls.written(user) for alias in nodes.aliases(node) for user in alias.users)


def _may_share_memory(node: Node) -> list[Node]:
    """The node, its views, what it is a view of, and theirs in turn."""
    found, seen = [node], {node}
    for known in found:
        near = [user for user in known.users if user not in seen and calls.may_alias(user, known)]
        near += [x for x in known.all_input_nodes if x not in seen and calls.may_alias(known, x)]
        if known.meta.get("shares_memory"):
            inputs = known.graph.find_nodes(op="placeholder")
            near += [x for x in inputs if x not in seen and nodes.storages(x) & nodes.storages(known)]
        found += near
        seen.update(near)
    return found


def strides_matter(node: Node) -> bool:
    """Whether the program could tell if a node's values lay differently in memory."""
    users = (user for alias in nodes.aliases(node) for user in alias.users)
    return any(map(_sees_strides, users)) or may_be_written(node)


def _sees_strides(user: Node) -> bool:
    """The graph's caller and other people's kernels may count on strides; qinductor's ops take any."""
    name = nodes.name_of(user)
    return name in _SEES_STRIDES if name else user.target not in fused.DEFINITIONS


def substitute(old: Node, new: Node) -> None:
    """Give a node's users another with its values, in its strides if they matter. Earlier users keep it."""
    if not nodes.equal(nodes.value(new).stride(), nodes.value(old).stride()) and strides_matter(old):
        new = nodes.emit_like(max(old, new.next), new, nodes.value(old))
    # Views of the old node were traced on its memory, and must stay recognisable as views.
    new.meta["example_value"] = nodes.value(old)
    old.replace_all_uses_with(new, lambda user: user > new)
