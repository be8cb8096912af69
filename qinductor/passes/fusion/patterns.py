"""The patterns of each primitive: the ways in which models write it."""

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from qinductor.ops import prims
from qinductor.ops.prims import Primitive
from qinductor.ops.recipe import Call
from qinductor.passes.analysis import nodes
from qinductor.passes.analysis.matcher import (
    Constant,
    Default,
    Either,
    Lane,
    Match,
    MergedPairs,
    Op,
    Operand,
    Pattern,
    Test,
    unwrap,
)

_PATTERNS: list[tuple[Primitive, Any]] = [
    (prim, prim(Operand("x"))) for prim in prims.PRIMS.values() if prim.is_activation
]


def pattern(becomes: Primitive) -> Callable[[Callable[..., Pattern]], None]:
    """Register a pattern. Its parameters are those of the primitive; an operand it lacks is left out."""

    def register(build: Callable[..., Pattern]) -> None:
        names = inspect.signature(build).parameters
        captures = [Constant(name) if name in becomes.constants else Operand(name) for name in names]
        _PATTERNS.append((becomes, build(*captures)))

    return register


ONE_DIM = Test(lambda shape, root: isinstance(shape, list | tuple) and len(shape) == 1)
LAST_DIM = Test(lambda dim, root: nodes.is_last_dim(dim, nodes.value(root).dim()))
NEW_LAST_DIM = Test(lambda dim, root: nodes.is_last_dim(dim, nodes.value(root).dim() + 1))


@pattern(becomes=prims.layer_norm)
def _layer_norm(x: Pattern, weight: Pattern, bias: Pattern, eps: Pattern) -> Pattern:
    optional = {"weight": Default(None, weight), "bias": Default(None, bias), "eps": Default(1e-5, eps)}
    return Op("layer_norm", None, input=x, normalized_shape=ONE_DIM, **optional)


@pattern(becomes=prims.rms_norm)
def _rms_norm(x: Pattern, weight: Pattern, eps: Pattern) -> Pattern:
    return Op(
        "rms_norm", input=x, normalized_shape=ONE_DIM, weight=Default(None, weight), eps=Default(None, eps)
    )


def _over_root_mean_square(x: Pattern, eps: Pattern) -> Pattern:
    square = Either(Op("pow", input=x, exponent=2), Op("square", input=x), Op("mul", input=x, other=x))
    return x * Op("rsqrt", input=Op("mean", input=square, dim=LAST_DIM, keepdim=True) + eps)


@pattern(becomes=prims.rms_norm)
def _rms_norm_by_hand(x: Pattern, weight: Pattern, eps: Pattern) -> Pattern:
    return _over_root_mean_square(x, eps) * weight


@pattern(becomes=prims.rms_norm)
def _rms_norm_by_hand_without_weight(x: Pattern, eps: Pattern) -> Pattern:
    return _over_root_mean_square(x, eps)


@pattern(becomes=prims.modulate)
def _modulate(x: Pattern, scale: Pattern, shift: Pattern) -> Pattern:
    return x * (1 + scale) + shift


@pattern(becomes=prims.gelu_tanh)
def _gelu_tanh_by_hand(x: Pattern) -> Pattern:
    cubic = x + Op("pow", input=x, exponent=3) * 0.044715
    return x * 0.5 * (1 + Op("tanh", input=cubic * math.sqrt(2 / math.pi)))


@pattern(becomes=prims.silu)
def _silu_by_hand(x: Pattern) -> Pattern:
    return x * Op("sigmoid", input=x)


def _reads_memory(node: Node) -> bool:
    """A gate that had to be computed first, as in ``x * sigmoid(1.702 * x)``, would cost a pass as well."""
    return not nodes.is_pointwise(unwrap(node.all_input_nodes[0], node, may_round=True)[0])


@pattern(becomes=prims.sigmoid_gate)
def _sigmoid_gate(x: Pattern, gate: Pattern) -> Pattern:
    return x * Op("sigmoid", _reads_memory, input=gate)


@pattern(becomes=prims.gate_residual)
def _gate_residual(x: Pattern, gate: Pattern, residual: Pattern) -> Pattern:
    return residual + gate * x


@pattern(becomes=prims.rope)
def _rope(x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
    even, odd = Lane(x, 0), Lane(x, 1)
    return x * cos + MergedPairs(Op("stack", tensors=[-odd, even], dim=NEW_LAST_DIM)) * sin


@pattern(becomes=prims.rope_halves)
def _rope_halves(x: Pattern, cos: Pattern, sin: Pattern) -> Pattern:
    first, second = Lane(x, 0, halves=True), Lane(x, 1, halves=True)
    return x * cos + Op("cat", tensors=[-second, first], dim=LAST_DIM) * sin


@pattern(becomes=prims.rope_matrix)
def _rope_matrix(x: Pattern, on_even: Pattern, on_odd: Pattern) -> Pattern:
    even, odd = Lane(x, 0, trailing=1), Lane(x, 1, trailing=1)
    return MergedPairs(on_even * even + on_odd * odd)


@pattern(becomes=prims.adapt)
def _adapt(x: Pattern, term: Pattern) -> Pattern:
    return Op("add", lambda node: "adds_adapters" in node.meta, input=x, other=term)


# These two fit the last line of most other primitives, so they are tried last.


@pattern(becomes=prims.multiply)
def _multiply(x: Pattern, factor: Pattern) -> Pattern:
    return x * factor


@pattern(becomes=prims.add)
def _add(x: Pattern, residual: Pattern) -> Pattern:
    return x + residual


@dataclass(frozen=True)
class Pairs:
    """An operand that the graph holds as ``[..., D / 2, 2]`` and that its primitive takes as ``[..., D]``."""

    node: Node


def as_node(operand: Any, at: Node) -> Any:
    return nodes.emit(at, "flatten", operand.node, -2) if isinstance(operand, Pairs) else operand


def recognise(node: Node, wanted: Callable[[Primitive], bool]) -> Iterator[tuple[Call, Match]]:
    """Each reading of a node as one of the wanted primitives, with graph nodes for operands."""
    for prim, form in _PATTERNS:
        if wanted(prim):
            for found in form.match(node, Match(node)):
                if call := _as_call(prim, found):
                    yield call, found


def _as_call(prim: Primitive, found: Match) -> Call | None:
    x, *others = [found.bound.get(name) for name in prim.operands]
    result = nodes.value(found.root)
    if not result.dim() or not nodes.equal(nodes.value(x).shape, result.shape):
        return None
    width = result.shape[-1]
    row = [width // 2, 2] if prim is prims.rope_matrix else [width]
    for other in (nodes.value(node) for node in others if node is not None):
        if other.device != result.device or not nodes.equal(other.shape[-len(row) :], row):
            return None
    if prim is prims.rope_matrix:
        others = [Pairs(node) for node in others]  # type: ignore[arg-type]
    if prim is prims.rope_halves:
        head = nodes.static_size(width)
        return Call(prim, (x, *others), {"head": head, "half": head // 2}) if head > 0 else None
    constants = {name: found.bound[name] for name in prim.constants}
    if "eps" in constants and constants["eps"] is None:
        constants["eps"] = _default_epsilon(found.computed[0])
    return Call(prim, (x, *others), constants)


def _default_epsilon(norm: Node) -> float:
    """What ``rms_norm`` uses for ``eps=None``: that of the type it computes in."""
    return torch.finfo(torch.promote_types(nodes.value(norm).dtype, torch.float32)).eps
