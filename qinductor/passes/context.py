"""What the passes share while they rewrite one graph."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from qinductor import _torch
from qinductor.candidates import Referee
from qinductor.layouts import Layout
from qinductor.ops import recipe as recipes
from qinductor.options import Options
from qinductor.reporting import Kernel, Layer


@dataclass(frozen=True)
class Weight:
    """A graph input that a layer multiplies by."""

    name: str
    placeholder: Node
    order: tuple[int, ...]  # as in `QuantizedWeight`


@dataclass
class Context:
    options: Options
    call: _torch.CompiledCall
    referee: Referee | None = None  # None if no registered op may run
    # Each layer, with the site of the op that runs it if it is quantized.
    layers: list[tuple[Layer, int | None]] = field(default_factory=list)
    fusions: Counter[str] = field(default_factory=Counter)
    kernels: dict[int, Kernel] = field(default_factory=dict)  # the registered ops that won, by site
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The new graph inputs, in their order, that stand for each stack of quantized weights.
    parts: dict[tuple[tuple[Weight, ...], Layout], dict[str, Node]] = field(default_factory=dict)
    was_quantized: bool = False  # whether the model has quantizing code of its own, or calls a public op
    unasked_convolutions: int = 0  # those that stay in float because `conv` is off
    sites: Iterator[int] = field(default_factory=itertools.count)

    def count_fusion(self, recipe: recipes.Recipe, name: str) -> None:
        """The labels of the recipe's steps, if it has any, stand for the ``{}`` in ``name``."""
        if labels := recipes.labels(recipe):
            self.fusions[name.format("+".join(labels))] += 1
