"""Run a chosen kernel on noise, and compare it with its op's definition.

The definitions work in float32, and would need several times the kernel's memory. So they get a sample.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.lowerings.buffers import as_integers, view_in
from qinductor.ops import check, prims
from qinductor.ops import recipe as recipes

ROWS = 128
# It brings codes to about 1.
_SCALE = 2.0**-6

Values = Callable[[Any], Any]  # gives the tensor for an input, and None for None
Examples = Mapping[int, Callable[[Any], Tensor]]


@dataclass(frozen=True)
class Oracle:
    """``compare`` takes the inputs and the output, and returns samples of the results and of right ones."""

    compare: Callable[[Values, Tensor], tuple[Sequence[Tensor], Sequence[Tensor]]]
    scales: Sequence[Any] = ()  # the inputs that are positive factors
    decibels: int = 25  # one wrong row of a sample leaves 21


@dataclass(frozen=True)
class Sample:
    """The last places along one dimension of a result, counted from the right. Ragged tiles end there."""

    dim: int
    count: int = ROWS

    @classmethod
    def of_rows(cls, result: Tensor) -> "Sample":
        return cls(max(range(-result.dim(), -1), key=result.size, default=-2))

    def __call__(self, x: Any) -> Any:
        """Of a result, or of an operand that is broadcast to it."""
        if x is None or x.dim() < -self.dim:
            return x
        count = min(self.count, x.shape[self.dim])
        return x.narrow(self.dim, -count, count)

    def of_call(self, operands: Sequence[Any], recipe: str) -> tuple[list[Any], str]:
        """The operands and the recipe that give the sample of these ones' result."""
        return recipes.encode(self._of_recipe(recipes.decode(operands, recipe)))

    def _of_recipe(self, recipe: recipes.Recipe) -> recipes.Recipe:
        if not isinstance(recipe, recipes.Call):
            return self(recipe) if isinstance(recipe, Tensor) else recipe
        if recipe.prim in (prims.join, prims.gather, prims.as_row):
            return self(recipes.evaluate(recipe))
        args = [*map(self._of_recipe, recipe.args)]
        if recipe.prim is prims.low_rank:
            args[2] = recipe.args[2]  # it has a row for each column
        return recipes.Call(recipe.prim, tuple(args), recipe.constants)


def fault(choice: Any, inputs: Sequence[Any], layout: Any, examples: Examples, oracle: Oracle) -> str | None:
    """What is wrong with one of Inductor's choices, if anything."""
    generator = torch.Generator(layout.device).manual_seed(0)
    scales = {x.get_name() for x in oracle.scales if x is not None}
    buffers = {x.get_name(): _noise(x, generator, x.get_name() in scales) for x in choice.input_nodes}
    buffers |= {inputs[at].get_name(): make(inputs[at]) for at, make in examples.items()}
    out = _torch.example_tensor(as_integers(layout)).view(layout.dtype)
    choice.benchmark(*buffers.values(), out=out)
    results = oracle.compare(lambda x: None if x is None else view_in(buffers[x.get_name()], x), out)
    return check.fault(*results, oracle.decibels)


def _noise(node: Any, generator: torch.Generator, is_scale: bool) -> Tensor:
    like = _torch.example_tensor(node)
    memory = like.new_empty(0).set_(like.untyped_storage())
    filled = check.noise(memory, generator, _SCALE if is_scale else None)
    return filled.as_strided(like.shape, like.stride(), like.storage_offset())
