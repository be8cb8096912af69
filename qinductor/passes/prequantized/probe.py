"""Run part of a graph on made-up rows, to learn what it computes however it is spelled.

Scale rules and roundings are written in too many ways to list: with logarithms, with bit masks, with tables.
But all are made of pointwise ops, reshapes and a reduction over each group, and such a part means the same on
any number of groups of any length. So it can be run on a small matrix that has a row for each group.
"""

import heapq
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from qinductor.ops import codes
from qinductor.passes.analysis import effects, matcher, nodes

_POINTWISE = {
    *("abs", "neg", "sign", "signbit", "reciprocal", "log2", "exp2", "pow", "ldexp", "nan_to_num"),
    *("add", "sub", "rsub", "mul", "div", "round", "floor", "ceil", "bucketize", "where", "masked_fill"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "xor", "invert", "lshift", "rshift"),
    *("bitwise_and", "bitwise_or", "bitwise_left_shift", "bitwise_right_shift"),
}
_REDUCTIONS = {"amax": torch.amax, "max": torch.amax, "amin": torch.amin, "min": torch.amin}
_FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
_DTYPES = (*nodes.FLOATS, *codes.EIGHT_BIT, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64)

# How a node's result comes from the results of other nodes.
_Step = Callable[[Callable[[Node], Any]], Any]


def reduced(node: Node) -> Node | None:
    """The tensor of which a node takes the greatest or least along the last dimension."""
    if nodes.name_of(node) not in _REDUCTIONS or not node.args or not nodes.is_float(node.args[0]):
        return None
    x: Any = node.args[0]
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", node.kwargs.get("axis"))
    return x if nodes.is_last_dim(dim, nodes.value(x).dim()) else None


class Cone:
    """All that is computed from ``root`` in groups of ``group`` values, within the segment of ``at``."""

    def __init__(self, root: Node, group: int, at: Node) -> None:
        self.root, self.group = root, group
        self.total = nodes.value(root).numel()
        self.per_group: set[Node] = set()  # the nodes that depend on the root only through a reduction
        self._steps: dict[Node, _Step] = {}
        self._constants: dict[Node, Any] = {}
        waiting = sorted(root.users)
        while waiting:
            node = heapq.heappop(waiting)
            fits = node not in self._steps and node.op != "output" and effects.same_segment(node, at)
            if fits and (step := self._step(node)):
                self._steps[node] = step
                if reduced(node) or all(x in self.per_group for x in self.inputs(node)):
                    self.per_group.add(node)
                for user in node.users:
                    heapq.heappush(waiting, user)

    @property
    def members(self) -> list[Node]:
        return sorted(self._steps)

    @property
    def constants(self) -> list[Node]:
        return [node for node, value in self._constants.items() if isinstance(value, Tensor)]

    def inputs(self, node: Node) -> list[Node]:
        """The members that a member reads."""
        read = node.all_input_nodes[
            : 1 if _keeps_values(node) or nodes.name_of(node) == "expand_as" else None
        ]
        return [x for x in read if x is self.root or x in self._steps]

    def ancestors(self, node: Node) -> list[Node]:
        """A member, and the members that it is computed from."""
        found = [node]
        for known in found:
            found += [x for x in self.inputs(known) if x not in found and x is not self.root]
        return found

    def has_one_in(self, node: Node, count: int) -> bool:
        """Whether a node has a value for every ``count`` of the root's."""
        traced = nodes.value(node)
        return isinstance(traced, Tensor) and nodes.equal([traced.numel() * count], [self.total])

    def run(self, rows: Tensor) -> Callable[[Node], Tensor]:
        """A function that gives each member's result if the groups are ``rows``. Floats stay in float32."""

        @cache
        def result(node: Node) -> Any:
            if node is self.root:
                return rows
            return self._steps[node](result) if node in self._steps else self._constants[node]

        return result

    def _step(self, node: Node) -> _Step | None:
        traced, name = nodes.value(node), nodes.name_of(node)
        first = node.all_input_nodes[0]
        is_member = first is self.root or first in self._steps
        if is_member and reduced(node):
            whole = self.has_one_in(first, 1) and nodes.equal(nodes.value(first).shape[-1:], [self.group])
            return (lambda result: _REDUCTIONS[name](result(first), -1, True)) if whole else None
        if not isinstance(traced, Tensor) or traced.dtype not in _DTYPES or effects.has_effect(node):
            return None
        if is_member and not isinstance(nodes.value(first), Tensor):
            # `max` along a dimension gives values and indices.
            return (lambda result: result(first)) if node.args[1] in (0, "values") else None
        if is_member and (step := self._moves(node, first)):
            return step
        if name not in _POINTWISE or (name in ("max", "min") and len(node.all_input_nodes) != 2):
            return None
        if not all(self._is_operand(x, node) for x in node.all_input_nodes):
            return None
        function: Any = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
        return lambda result: function(*map_arg(node.args, result), **map_arg(node.kwargs, result))

    def _moves(self, node: Node, x: Node) -> _Step | None:
        """The step of a node that casts or rearranges ``x``."""
        name, before, after = nodes.name_of(node), nodes.value(x), nodes.value(node)
        dtype = _dtype_for(node)
        if _keeps_values(node):
            return lambda result: result(x).to(dtype)
        if name == "view" and before.dtype.itemsize == after.dtype.itemsize != 2:
            return lambda result: result(x).view(dtype)
        repeats = _repeats_columns(node) and self.has_one_in(x, self.group) and self.has_one_in(node, 1)
        if repeats or (name in ("expand", "expand_as") and self._spreads(x, node)):
            return lambda result: result(x)
        halves = x not in self.per_group and self.has_one_in(x, 1) and self.has_one_in(node, 2)
        if halves and (lane := _lane(node)) is not None:
            return lambda result: result(x)[:, lane::2]
        return None

    def _spreads(self, x: Node, node: Node) -> bool:
        """Whether broadcasting ``x`` to a node's shape gives each value that of its own group."""
        small, large = nodes.value(x), nodes.value(node)
        columns = nodes.equal([*small.shape[-1:], *large.shape[-1:]], [1, self.group])
        return columns and self.has_one_in(x, self.group) and self.has_one_in(node, 1)

    def _is_operand(self, x: Node, node: Node) -> bool:
        if x is self.root or x in self._steps:
            traced = nodes.value(x)
            return isinstance(traced, Tensor) and (
                nodes.equal([traced.numel()], [nodes.value(node).numel()]) or self._spreads(x, node)
            )
        value = self._constant(x, node)
        is_table = isinstance(value, Tensor) and value.numel() > 1
        return value is not None and is_table == (nodes.name_of(node) == "bucketize")

    def _constant(self, node: Node, user: Node) -> Any:
        """The value of a node that is the same in every call, or None."""
        if not isinstance(nodes.value(node), Tensor):
            value = matcher.constant(node)
        elif not effects.same_segment(node, user):
            value = None
        elif _keeps_values(node):
            value = self._constant(node.all_input_nodes[0], user)
            value = None if value is None else value.to(_dtype_for(node))
        else:
            value = _literal(node)
        self._constants[node] = value
        return value


def _keeps_values(node: Node) -> bool:
    return nodes.is_reshape(node) or nodes.is_cast(node) or bool(matcher.passes_through(node, may_round=True))


def _literal(node: Node) -> Tensor | None:
    """The one value of a tensor that is full of it, or a table that is written out in the code."""
    name = nodes.name_of(node)
    value: Any = _FILLS.get(name)
    if name in ("full", "full_like", "new_full", "tensor", "new_tensor", "scalar_tensor") and node.args:
        value = node.kwargs.get("fill_value", node.args[-1])
    literal = all(isinstance(x, int | float) for x in (value if isinstance(value, list | tuple) else [value]))
    return torch.tensor(value, dtype=_dtype_for(node), device="cpu") if literal else None


def _dtype_for(node: Node) -> torch.dtype:
    dtype: torch.dtype = nodes.value(node).dtype
    return torch.float32 if dtype in nodes.FLOATS else dtype


def _repeats_columns(node: Node) -> bool:
    found = nodes.name_of(node) == "repeat_interleave" and nodes.arguments(node, "input", "repeats", "dim")
    return bool(found and isinstance(found[1], int) and nodes.is_last_dim(found[2], nodes.value(node).dim()))


def _lane(node: Node) -> int | None:
    """Which half a node takes: 0 for ``x[..., 0::2]``, or for ``x[..., 0]`` of pairs; 1 for the other."""
    index = node.args[1] if nodes.name_of(node) == "getitem" else None
    shape = nodes.value(node.args[0]).shape if index is not None else ()
    if not isinstance(index, tuple) or not (... in index or len(index) == len(shape)):
        return None
    lanes = {0: [slice(0, None, 2), slice(None, None, 2)], 1: [slice(1, None, 2)]}
    in_pairs = nodes.equal(shape[-1:], [2])
    return next(
        (n for n, slices in lanes.items() if index[-1] in slices or (in_pairs and index[-1] == n)), None
    )
