"""Emit the codes of a convolution's input, as an image: ``[batch, *pixels, channels]``.

One sum takes in several pixels, so a sample has one scale. It is measured before any code is written.
"""

import operator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from qinductor.ops import prims
from qinductor.ops.codes import SMALLEST_SCALE, QuantSpec, largest_code
from qinductor.ops.group_norm import GROUP_STATISTICS
from qinductor.ops.recipe import Call, Recipe
from qinductor.ops.window import Window
from qinductor.passes.analysis import effects, matcher, nodes
from qinductor.passes.analysis.matcher import Constant, Default, Match, Op
from qinductor.passes.context import Context
from qinductor.passes.fusion.absorb import Absorption
from qinductor.passes.quantize import operands
from qinductor.passes.quantize.plans import Input

_GROUP_NORM = Op(
    "group_norm",
    input=matcher.Operand("x"),
    num_groups=Constant("groups"),
    weight=Default(None, matcher.Operand("weight")),
    bias=Default(None, matcher.Operand("bias")),
    eps=Default(1e-5, Constant("eps")),
)
# A pass that only measures need not hold whole rows.
_MEASURED_TOGETHER = 256


@dataclass(frozen=True)
class Origin:
    """A convolution's input: ``x``, then perhaps a group norm, then perhaps SiLU, then ``moves``."""

    x: Node
    window: Window
    absorption: Absorption
    norm: tuple[Any, ...] = ()  # the last arguments of `group_statistics`
    activated: bool = False
    # Calls that only repeat pixels. They cost less on codes, and leave the largest magnitude as it is.
    moves: tuple[Node, ...] = ()


def find_origin(x: Node, window: Window, at: Node) -> Origin:
    """Go back from a convolution's input over all that nothing else needs."""
    origin = _past_moves(Origin(x, window, Absorption(at)))
    for call, grown in origin.absorption.readings(origin.x, lambda prim: prim is prims.silu):
        origin = replace(origin, x=call.args[0], absorption=grown, activated=True)
        break
    for found in _GROUP_NORM.match(origin.x, Match(at)):
        grown = origin.absorption.taking([*found.computed, *found.passed])
        if all(map(grown.frees, found.computed)):
            norm = tuple(found.bound[name] for name in ("weight", "bias", "groups", "eps"))
            return replace(origin, x=found.bound["x"], absorption=grown, norm=norm)
    return origin


def _past_moves(origin: Origin) -> Origin:
    at, window = origin.absorption.at, origin.window
    node, passed = matcher.unwrap(origin.x, at, may_round=False)
    origin = replace(origin, x=node, absorption=origin.absorption.taking(passed))
    grown = origin.absorption.taking([node])
    if window.is_pointwise or not (grown.frees(node) and effects.same_segment(node, at)):
        return origin
    zeros = None if origin.moves else _added_zeros(node, len(window.taps))
    if zeros:
        before = tuple(map(operator.add, window.before, zeros[0]))
        after = tuple(map(operator.add, window.after, zeros[1]))
        origin = replace(origin, window=replace(window, before=before, after=after))
    elif _repeats_pixels(node, len(window.taps)):
        origin = replace(origin, moves=(node, *origin.moves))
    else:
        return origin
    return _past_moves(replace(origin, x=node.all_input_nodes[0], absorption=grown))


def _padding(node: Node, dims: int) -> tuple[list[int], str, Any] | None:
    """The counts at both ends of each dimension of pixels, the mode and the value."""
    found = nodes.name_of(node) == "pad" and nodes.arguments(
        node, "input", "pad", mode="constant", value=None
    )
    if not found or not node.args or not isinstance(found[1], list | tuple) or len(found[1]) > 2 * dims:
        return None
    counts = [*map(matcher.constant, found[1]), *[0] * (2 * dims - len(found[1]))]
    return (counts, found[2], found[3]) if all(n is not None and n >= 0 for n in counts) else None


def _added_zeros(node: Node, dims: int) -> tuple[list[int], list[int]] | None:
    match _padding(node, dims):
        case counts, "constant", None | 0:
            return counts[-2::-2], counts[::-2]
    return None


def _repeats_pixels(node: Node, dims: int) -> bool:
    if padding := _padding(node, dims):
        return padding[1] != "constant"
    mode = node.kwargs.get("mode", node.args[3] if len(node.args) > 3 else "nearest")
    nearest = (
        nodes.name_of(node) == "interpolate" and bool(node.args) and mode in ("nearest", "nearest-exact")
    )
    return nearest and not statically_known_true(
        nodes.value(node).numel() < nodes.value(node.args[0]).numel()
    )


def prepare_image(origin: Origin, how: Input, context: Context) -> operands.Operand:
    at = origin.absorption.at
    emit = partial(nodes.emit, at)
    recipe, peaks = _producer(origin)
    context.count_fusion(recipe, "{}+quantize")
    recipe = operands.rotated(recipe, how.rotation)
    if origin.window.is_pointwise:
        codes, scales = operands.quantize(
            at, recipe, how.dtype, QuantSpec.filling(how.dtype), next(context.sites)
        )
        return operands.Operand(codes, after=scales)

    limit = largest_code(how.dtype)
    if peaks and how.rotation == 1:
        scales = emit("clamp", emit("div", emit("abs", peaks), limit), min=SMALLEST_SCALE)
    else:
        spec = QuantSpec.filling(how.dtype, group=_MEASURED_TOGETHER)
        _, scales = operands.quantize(at, recipe, how.dtype, spec, next(context.sites))
    scale = emit("amax", scales, [*range(1, nodes.value(scales).dim())], keepdim=True)
    scaled = Call(prims.rescale, (recipe, emit("reciprocal", scale), None, None))
    codes = operands.map_rows(
        at, Call(prims.saturate, (scaled,), {"limit": limit}), how.dtype, next(context.sites)
    )
    for move in origin.moves:
        planes = emit("movedim", emit("view", codes, torch.uint8), -1, 1)
        moved = emit(move.target, planes, *move.args[1:], **move.kwargs)
        codes = emit("view", emit("movedim", moved, 1, -1), how.dtype)
    return operands.Operand(codes, after=scale)


def _producer(origin: Origin) -> tuple[Recipe, Node | None]:
    """The recipe for the image's values, and pixels that have its largest magnitude, if they are known."""
    emit = partial(nodes.emit, origin.absorption.at)
    image = as_image(origin.x, origin.absorption.at, len(origin.window.taps) + 2)
    recipe: Recipe = image
    if origin.window.is_pointwise and set(origin.window.stride) != {1}:
        met = (slice(None, None, stride) for stride in origin.window.stride)
        recipe = emit(operator.getitem, image, (slice(None), *met))
    peaks = None
    if origin.norm:
        statistics = emit(GROUP_STATISTICS, image, *origin.norm)
        factor, shift, peaks = (emit(operator.getitem, statistics, index) for index in range(3))
        recipe = Call(prims.group_norm, (recipe, factor, shift))
    if origin.activated:
        recipe, peaks = Call(prims.silu, (recipe,)), peaks and emit(torch.nn.functional.silu, peaks)
    return recipe, peaks


def as_image(x: Node, at: Node, rank: int) -> Node:
    """A view of a tensor that broadcasts to ``[batch, channels, *pixels]``, with its channels last."""
    return nodes.emit(at, "movedim", nodes.emit_with_rank(at, x, rank), 1, -1)
