"""Find the time embedding and the modulation layers by how their rows reach the tokens.

They have a row for each sample or timestep, so they take little time, and their rounding errors do not
average out over tokens.
"""

from torch import Tensor
from torch.fx import Graph, Node

from qinductor import _torch
from qinductor.passes.analysis import effects, matcher, nodes

_ACTIVATIONS = ("silu", "gelu", "tanh", "sigmoid")
_KEEPS_ROWS = ("linear", "addmm", "add", "mul", "sub", "cat", "stack", "where", *_ACTIVATIONS)
_GATHERS = ("index_select", "getitem", "index", "gather", "take_along_dim", "embedding")
_REPEATS = ("repeat_interleave", "repeat", "tile", "expand", "expand_as", "broadcast_to", "where")


def find_conditioning(graph: Graph) -> set[Node]:
    """The nodes whose rows only ever reach the output by being broadcast or gathered over tokens."""
    found: set[Node] = set()
    applied: set[Node] = set()  # those that only scale or shift another tensor, value by value
    unused: set[Node] = set()
    for node in reversed(graph.nodes):
        if not nodes.tensors(node):
            continue
        users = [user for user in nodes.readers(node) if user not in unused]
        if not users:
            if not effects.has_effect(node):
                unused.add(node)
            continue
        if all(_applies(user, node) or (user in applied and _keeps_values_apart(user)) for user in users):
            applied.add(node)
        if all(
            _broadcasts(user, node)
            or (user in applied and _spreads(user, node))
            or (user in found and _keeps_rows(user, node))
            for user in users
        ):
            found.add(node)
    return found


def _long_dims(traced: Tensor) -> int:
    return sum(not nodes.equal([size], [1]) for size in traced.shape[1:])


def _broadcasts(user: Node, node: Node) -> bool:
    if nodes.name_of(user) not in ("add", "mul") or not (nodes.is_float(user) and nodes.is_float(node)):
        return False
    small, large = nodes.value(node), nodes.value(user)
    # Such as [B, 1, C] among tokens, or [B, C, 1, 1] among pixels.
    a_row_a_sample = small.dim() in (1, large.dim()) and _long_dims(small) <= 1
    return a_row_a_sample and not nodes.equal([small.numel()], [large.numel()])


def _spreads(user: Node, node: Node) -> bool:
    """Whether a call hands each row to many tokens. Doubling tokens, or putting them in order, does not."""
    if nodes.name_of(user) not in (*_GATHERS, *_REPEATS) or not (
        nodes.is_float(user) and nodes.is_float(node)
    ):
        return False
    before, after = (_torch.hint(nodes.value(x).numel()) for x in (node, user))
    is_table = _long_dims(nodes.value(node)) <= 1
    return None not in (before, after) and after > before * (1 if is_table else 2)


def _applies(user: Node, node: Node) -> bool:
    """Whether a node scales or shifts a tensor that is no smaller."""
    if nodes.name_of(user) not in ("add", "sub", "mul") or not nodes.is_float(node):
        return False
    others = (x for x in user.all_input_nodes if x is not node and nodes.is_float(x))
    size = _torch.hint(nodes.value(node).numel())
    return size is not None and any((_torch.hint(nodes.value(x).numel()) or 0) >= size for x in others)


def _keeps_values_apart(user: Node) -> bool:
    """A product with a smaller tensor is left out, since that is how RoPE reads repeated keys."""
    scales = nodes.name_of(user) == "mul" and sum(map(nodes.is_float, user.all_input_nodes)) == 1
    return scales or _moves(user) or nodes.name_of(user) in ("add", "sub", "where", *_ACTIVATIONS)


def _keeps_rows(user: Node, node: Node) -> bool:
    picks = nodes.name_of(user) in _GATHERS and nodes.is_float(node) and _long_dims(nodes.value(node)) <= 1
    found = nodes.name_of(user) == "sum" and nodes.arguments(user, "input", "dim")
    sums_rows = bool(
        found and nodes.is_last_dim(found[1], nodes.value(node).dim())
    )  # as a LoRA's factor does
    return picks or sums_rows or _moves(user) or nodes.name_of(user) in _KEEPS_ROWS


def _moves(user: Node) -> bool:
    return bool(nodes.viewed(user) or nodes.is_reshape(user) or matcher.passes_through(user, may_round=True))
