"""What the passes share while they rewrite one graph."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from qinductor import _torch
from qinductor.hardware import Target
from qinductor.layouts import Layout
from qinductor.ops import recipe as recipes
from qinductor.ops.registry import Selector
from qinductor.options import Options
from qinductor.reporting import Kernel, Layer


@dataclass(frozen=True)
class Weight:
    """A graph input that a layer multiplies by."""

    name: str
    placeholder: Node
    order: tuple[int, ...]  # as in `QuantizedWeight`
    bank: bool = False


@dataclass(frozen=True)
class GraphVariants:
    """The two variants beside the dense one, and fake tensors like their last inputs."""

    sparse: GraphModule | None  # None if no kernel takes any of the calls
    selection: Tensor
    reusing: GraphModule
    outputs: list[Tensor]
    sizes: list[int]  # the positions of the inputs that the shapes of the outputs depend on


@dataclass
class Context:
    options: Options
    call: _torch.CompiledCall
    selector: Selector | None = None  # None if no registered op may run
    scheduled: bool = False  # whether the call is in a step of a spike schedule
    values: dict[Node, Any] = field(default_factory=dict)  # of the inputs in this call, while the passes run
    # Each layer, with the site of the op that runs it if it is quantized.
    layers: list[tuple[Layer, int | None]] = field(default_factory=list)
    fusions: Counter[str] = field(default_factory=Counter)
    kernels: dict[int, Kernel] = field(default_factory=dict)  # the registered ops that won, by site
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The new graph inputs, in their order, that stand for each stack of quantized weights.
    parts: dict[tuple[tuple[Weight, ...], Layout], dict[str, Node]] = field(default_factory=dict)
    was_quantized: bool = False  # whether the model has quantizing code of its own, or calls a public op
    has_stored_banks: bool = False
    ends_in_break: bool = False
    has_self_attention: bool = False
    variants: GraphVariants | None = None  # with these, the graph itself is the dense variant
    exemptions: dict[str, str] = field(default_factory=dict)  # why a layer stays in float, by its name
    planned: dict[str, str] = field(default_factory=dict)  # the scheme that the plan gives a layer
    heeded: set[str] = field(default_factory=set)  # the options that had a say in how some layer or call runs
    exact_attention: list[str] = field(default_factory=list)  # why calls of attention were not taken
    explained: set[str] = field(default_factory=set)  # the idle options that a warning has accounted for
    sites: Iterator[int] = field(default_factory=itertools.count)

    @property
    def is_whole_call(self) -> bool:
        """Whether the graph is all of what ``torch.compile`` was given."""
        return not (self.call.after_graph_break or self.ends_in_break)

    def has_kernels(self, target: Target) -> bool:
        """Whether fused ops may run as kernels. On a CPU that takes Triton's interpreter."""
        return target.is_gpu or _torch.setting("cpu_backend", self.options.inductor) == "triton"

    def why_float(self, layer: str, *sizes: int, conv: bool = False) -> str | None:
        """Why a layer of this name, with these fans in and out, is not to be quantized."""
        return self.exemptions.get(layer) or self.options.why_float(
            layer, *sizes, conv=conv, planned=layer in self.planned
        )

    def matches(self) -> Counter[str]:
        """The layers, fusions and notes so far, for the log."""
        layers = (f"{x.scheme or 'float'} {x.kind}" for x, _ in self.layers)
        return Counter([*layers, *self.notes]) + self.fusions

    def count_fusion(self, recipe: recipes.Recipe, name: str) -> None:
        """The labels of the recipe's primitives, if it has any, stand for the ``{}`` in ``name``."""
        if labels := recipes.labels(recipe):
            self.fusions[name.format("+".join(labels))] += 1
