"""Patterns over Dynamo's graph, written as the arithmetic they match.

Matching looks through nodes that keep their input's values, such as casts, tries both orders of ``+`` and
``*``, and never reaches back across a node with an effect.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, is_concrete_int

from qinductor.passes.analysis import effects, nodes

_CASTS = ("to", "type", "float", "half", "bfloat16", "contiguous", "clone", "detach", "_get_data_attr")


def passes_through(node: Any, *, may_round: bool) -> Node | None:
    """The input whose values a node returns: a cast, a copy, a division by 1, or dropout that is off."""
    name = nodes.name_of(node)
    if name == "dropout":
        found = nodes.arguments(node, "input", p=0.5, training=True, inplace=False)
        if not found or not (found[2] is False or is_number(found[1], 0)):
            return None
    elif name == "div":
        if node.args[1:] != (1,) or node.kwargs:
            return None
    elif name not in _CASTS:
        return None
    source = node.all_input_nodes[0]
    if not (nodes.is_float(source) and nodes.is_float(node)):
        return None
    before, after = nodes.value(source), nodes.value(node)
    exact = after.dtype in (before.dtype, torch.float32)
    return source if before.device == after.device and (exact or may_round) else None


def unwrap(node: Node, at: Node, *, may_round: bool) -> tuple[Node, list[Node]]:
    """The earliest node that gives ``at`` the same values as ``node``, and the nodes in between."""
    passed = []
    while (source := passes_through(node, may_round=may_round)) and effects.same_segment(node, at):
        if _cuts_gradient(node, source):
            break
        passed.append(node)
        node = source
    return node, passed


def rounding_of(node: Node) -> Node | None:
    """The cast to fewer bits that is all that reads a node, if nothing with an effect comes first."""
    cast, *others = [*nodes.readers(node)] or [node]
    rounds = passes_through(cast, may_round=True) is node and not passes_through(cast, may_round=False)
    return cast if rounds and not others and effects.same_segment(cast, node) else None


def constant(argument: Any) -> Any:
    """The number an argument stands for, or None. Under ``dynamic=True`` even an epsilon is a graph input."""
    traced = nodes.value(argument)
    if isinstance(traced, torch.SymFloat) and traced.node.has_hint():
        return guard_scalar(traced)
    if isinstance(traced, torch.SymInt) and is_concrete_int(traced):
        return int(traced)
    return traced if isinstance(traced, int | float) else None


def is_number(argument: Any, number: Any) -> bool:
    """Adds a guard only if so: a float that changes between calls must not cause recompiles."""
    traced = nodes.value(argument)
    return (
        not (isinstance(traced, torch.SymFloat) and traced.node.hint != number)
        and constant(argument) == number
    )


def _cuts_gradient(node: Node, source: Node) -> bool:
    return nodes.name_of(node) in ("detach", "_get_data_attr") and nodes.value(source).requires_grad


@dataclass(frozen=True)
class Match:
    """A match so far."""

    root: Node
    bound: Mapping[str, Any] = field(default_factory=dict)
    computed: tuple[Node, ...] = ()  # the arithmetic that was matched
    passed: tuple[Node, ...] = ()  # casts and views on the way

    def passing(self, more: Sequence[Node]) -> "Match":
        return replace(self, passed=(*self.passed, *more))

    def binding(self, name: str, value: Any) -> Iterator["Match"]:
        if self.bound.get(name, value) == value:
            yield replace(self, bound={**self.bound, name: value})


class Pattern:
    def match(self, value: Any, found: Match) -> Iterator[Match]:
        """Every way in which a node's argument fits this pattern."""
        raise NotImplementedError

    def __add__(self, other: Any) -> "Pattern":
        return Either(Op("add", input=self, other=other), Op("add", input=other, other=self))

    def __mul__(self, other: Any) -> "Pattern":
        return Either(Op("mul", input=self, other=other), Op("mul", input=other, other=self))

    def __neg__(self) -> "Pattern":
        return Op("neg", input=self)

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Pattern":
        """A torch function of patterns is the pattern of that call."""
        signature = inspect.signature(torch.overrides.get_testing_overrides()[function])
        given = signature.bind(*args, **kwargs or {}).arguments
        parameters: dict[str, Any] = {
            name: given[name] if p.default is p.empty else Default(p.default, given.get(name, p.default))
            for name, p in signature.parameters.items()
        }
        return Op(function.__name__, **parameters)


def match(pattern: Any, value: Any, found: Match) -> Iterator[Match]:
    """Match a pattern, a list of patterns or a literal."""
    if isinstance(pattern, Pattern):
        yield from pattern.match(value, found)
    elif isinstance(pattern, list):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            if not pattern:
                yield found
                return
            for first in match(pattern[0], value[0], found):
                yield from match(pattern[1:], value[1:], first)
    elif not isinstance(value, Node):
        if value == pattern:
            yield found
    elif pattern is not None and is_number(value, pattern):
        yield found


@dataclass
class Operand(Pattern):
    """Any float tensor, or None where the op allows it. The same name must meet the same values."""

    name: str

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if value is None:
            yield from found.binding(self.name, None)
        elif nodes.is_float(value):
            source, passed = unwrap(value, found.root, may_round=False)
            yield from found.passing(passed).binding(self.name, source)


@dataclass
class Constant(Pattern):
    name: str

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if value is None or (value := constant(value)) is not None:
            yield from found.binding(self.name, value)


class Either(Pattern):
    def __init__(self, *options: Any) -> None:
        self.options = options

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        for option in self.options:
            yield from match(option, value, found)


@dataclass
class Default:
    """A parameter that the model may leave out."""

    value: Any
    pattern: Any


class Op(Pattern):
    """A call of a torch function or method. The parameters are given in the order of its signature."""

    def __init__(self, name: str, /, where: Callable[[Node], bool] | None = None, **parameters: Any) -> None:
        self.name, self.where = name, where
        self.required = [key for key, p in parameters.items() if not isinstance(p, Default)]
        self.defaults = {key: p.value for key, p in parameters.items() if isinstance(p, Default)}
        self.patterns = [p.pattern if isinstance(p, Default) else p for p in parameters.values()]

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if not nodes.is_float(value):
            return
        node, passed = unwrap(value, found.root, may_round=True)
        if nodes.name_of(node) != self.name or not effects.same_segment(node, found.root):
            return
        arguments = nodes.arguments(node, *self.required, **self.defaults)
        if arguments is not None and (self.where is None or self.where(node)):
            found = replace(found.passing(passed), computed=(*found.computed, node))
            yield from match(self.patterns, arguments, found)


@dataclass
class Test(Pattern):
    """An argument that is not a tensor, judged along with the root of the match."""

    accepts: Callable[[Any, Node], bool]

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if self.accepts(value, found.root):
            yield found


@dataclass
class View(Pattern):
    """A part of ``whole``. Strides are compared, so any chain of reshaping and indexing will do."""

    whole: Pattern

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if not nodes.is_float(value):
            return
        part, passed = unwrap(value, found.root, may_round=False)
        node = part
        while (source := nodes.viewed(node)) and not (
            effects.has_effect(node) or _cuts_gradient(node, source)
        ):
            passed.append(node)
            node = source
            if nodes.is_float(node) and self._selects(nodes.value(part), nodes.value(node)):
                yield from self.whole.match(node, found.passing(passed))

    def _selects(self, part: torch.Tensor, whole: torch.Tensor, /) -> bool:
        raise NotImplementedError


@dataclass
class End(View):
    """The first or the last entries of ``whole`` along a dimension, counted from the right."""

    dim: int
    last: bool

    def _selects(self, part: torch.Tensor, whole: torch.Tensor) -> bool:
        if not -self.dim <= part.dim() == whole.dim() or part.dtype != whole.dtype:
            return False
        sizes, others = list(whole.shape), whole.shape[self.dim] - part.shape[self.dim]
        sizes[self.dim] = part.shape[self.dim]
        start = whole.storage_offset() + (others * whole.stride(self.dim) if self.last else 0)
        in_place = nodes.equal([*part.shape, part.storage_offset()], [*sizes, start])
        return in_place and nodes.static_size(others) > 0 and _steps_alike(part, whole.stride())


@dataclass
class Lane(View):
    """``whole[..., parity::2]``, followed by ``trailing`` dimensions of size 1. With ``halves``, it is
    the first or the second half of each row.
    """

    parity: int
    trailing: int = 0
    halves: bool = False

    def _selects(self, lane: torch.Tensor, whole: torch.Tensor) -> bool:
        if lane.dim() != whole.dim() + self.trailing or lane.dtype != whole.dtype or not whole.dim():
            return False
        *rows, width = whole.shape
        *row_strides, step = whole.stride()
        sizes = list(lane.shape)
        sizes[len(rows)] *= 2
        apart, start = (1, width // 2 * self.parity) if self.halves else (2, self.parity)
        return (
            nodes.equal(sizes, [*rows, width, *[1] * self.trailing])
            and nodes.equal([lane.storage_offset()], [whole.storage_offset() + start * step])
            and _steps_alike(lane, [*row_strides, apart * step])
        )


def _steps_alike(view: torch.Tensor, strides: Sequence[Any]) -> bool:
    dims = zip(view.shape, view.stride(), strides, strict=False)
    return all(nodes.equal([size], [1]) or nodes.equal([own], [wanted]) for size, own, wanted in dims)


@dataclass
class MergedPairs(Pattern):
    """``pairs[..., D / 2, 2]`` reshaped to ``[..., D]``."""

    pairs: Pattern

    def match(self, value: Any, found: Match) -> Iterator[Match]:
        if not nodes.is_float(value):
            return
        node, passed = unwrap(value, found.root, may_round=True)
        if nodes.name_of(node) in ("reshape", "reshape_as", "flatten") and effects.same_segment(
            node, found.root
        ):
            source = node.all_input_nodes[0]
            before, after = nodes.value(source).shape, nodes.value(node).shape
            if nodes.equal([*before[:-2], *before[-1:]], [*after[:-1], 2]):
                yield from self.pairs.match(source, found.passing([*passed, node]))
