"""Recipes: nested primitives over a fused op's operands.

In a graph a recipe is a string beside the list of operands, such as
``modulate(layer_norm(t0, None, None, eps=1e-06), t1, t2)``. Decoded, it is a tree of ``Call`` whose leaves
are whatever stands for an operand at that stage: graph nodes, tensors or Inductor's buffers.
"""

import ast
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

from torch import Tensor

from qinductor.ops import prims
from qinductor.ops.prims import Primitive

Recipe: TypeAlias = Any  # a Call, an operand, or None for an operand that is left out


@dataclass(frozen=True, eq=False)
class Call:
    prim: Primitive
    args: tuple[Recipe, ...]
    constants: Mapping[str, Any] = field(default_factory=dict)


def encode(recipe: Recipe) -> tuple[list[Any], str]:
    """The operands, in the order they are met, and the recipe's text."""
    operands: list[Any] = []

    def text(part: Recipe) -> str:
        if isinstance(part, Call):
            constants = [f"{name}={value}" for name, value in part.constants.items()]
            return f"{part.prim.name}({', '.join([*map(text, part.args), *constants])})"
        if part is None:
            return "None"
        operands.append(part)
        return f"t{len(operands) - 1}"

    return operands, text(recipe)


def decode(operands: Sequence[Any], text: str) -> Recipe:
    return map_operands(_parse(text), operands.__getitem__)


def count_operands(text: str) -> int:
    return len(encode(_parse(text))[0])


def prims_in(text: str) -> set[Primitive]:
    return {call.prim for call in calls(_parse(text))}


@cache
def _parse(text: str) -> Recipe:
    def build(node: ast.expr) -> Recipe:
        match node:
            case ast.Call(ast.Name(name), args, keywords):
                constants = {str(keyword.arg): _constant(keyword.value) for keyword in keywords}
                return Call(prims.PRIMS[name], tuple(map(build, args)), constants)
            case ast.Name(name):
                return int(name.removeprefix("t"))
            case ast.Constant(None):
                return None
        raise ValueError(f"not a recipe: {text}")

    return build(ast.parse(text, mode="eval").body)


def _constant(node: ast.expr) -> Any:
    """A word has no quotes, since Inductor puts a recipe between its own."""
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def map_operands(recipe: Recipe, function: Callable[[Any], Any]) -> Recipe:
    if isinstance(recipe, Call):
        return Call(recipe.prim, tuple(map_operands(arg, function) for arg in recipe.args), recipe.constants)
    return None if recipe is None else function(recipe)


def bypassing(recipe: Recipe, skipped: Container[Primitive]) -> Recipe:
    """A recipe with its first argument in the place of each call of some primitives."""
    if not isinstance(recipe, Call):
        return recipe
    args = tuple(bypassing(arg, skipped) for arg in recipe.args)
    return args[0] if recipe.prim in skipped else Call(recipe.prim, args, recipe.constants)


def calls(recipe: Recipe) -> Iterator[Call]:
    """The primitives of a recipe in the order they run."""
    if isinstance(recipe, Call):
        for arg in recipe.args:
            yield from calls(arg)
        yield recipe


def is_call(recipe: Recipe, *wanted: Primitive) -> bool:
    return isinstance(recipe, Call) and recipe.prim in wanted


def has(recipe: Recipe, wanted: Container[Primitive]) -> bool:
    return any(call.prim in wanted for call in calls(recipe))


def labels(recipe: Recipe) -> list[str]:
    return list(dict.fromkeys(call.prim.label for call in calls(recipe) if call.prim.label))


def rescale_operands(recipe: Call) -> tuple[Any, ...]:
    """The row scale, column scale and bias of a GEMM's recipe."""
    return next(calls(recipe)).args[1:]


def without_scales(recipe: Call, bias: Any = None) -> Recipe:
    """What is left of a GEMM's recipe for a product that is scaled already, and lacks only ``bias``."""
    first, *others = recipe.args
    if recipe.prim is prims.rescale:
        return first if bias is None else Call(prims.rescale, (first, None, None, bias))
    return Call(recipe.prim, (without_scales(first, bias), *others), recipe.constants)


def with_rounding(recipe: Call, dtype: Any) -> Call:
    """A GEMM's recipe whose later primitives, if it has any, get the layer's output rounded to ``dtype``."""
    if recipe.prim is prims.rescale:
        return recipe
    first, *others = recipe.args
    if first.prim is prims.rescale:
        first = Call(prims.rounded, (first,), {"mantissa": prims.MANTISSAS.get(dtype, 23)})
    else:
        first = with_rounding(first, dtype)
    return Call(recipe.prim, (first, *others), recipe.constants)


def evaluate(recipe: Recipe) -> Any:
    """The value of a recipe over tensors, in float32."""
    if isinstance(recipe, Call):
        args = recipe.args if recipe.prim is prims.unpack else map(evaluate, recipe.args)
        return recipe.prim(*args, **recipe.constants)
    return None if recipe is None else recipe.float()


def shape(recipe: Recipe, shape_of: Callable[[Any], Sequence[Any]] = Tensor.size) -> list[Any]:
    if not isinstance(recipe, Call):
        return list(shape_of(recipe))
    result = shape(recipe.args[0], shape_of)
    if recipe.prim in (prims.concat, prims.join):
        dim = int(recipe.constants.get("dim", -1))
        result[dim] = sum(shape(part, shape_of)[dim] for part in recipe.args)
    if recipe.prim is prims.as_row:
        merged = recipe.constants["shape"]
        result[-len(merged) :] = [math.prod(merged)]
    if recipe.prim is prims.gather:
        result[-2] = shape(recipe.args[1], shape_of)[-2]
    if recipe.prim is prims.unpack:
        result[-1] = recipe.constants["width"]
    return result
