"""The step that is under way, and the graphs that it chooses among."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.ops.key_blocks import Selection

USUAL_SHARE = 1 / 4


class Outputs(NamedTuple):
    """Those of a graph's attention, and what they are good for."""

    graphs: "Graphs"
    sizes: Sequence[int]
    tensors: Sequence[Tensor]  # none if they did not fit the budget


@dataclass
class Budget:
    """What the cache may hold. The card's size, unlike its free memory, is the same in every run."""

    gib: float | None  # None for the usual share of the card
    spent: int
    has_refused: bool = False

    def admits(self, tensors: Sequence[Tensor]) -> bool:
        device, size = tensors[0].device, sum(x.nbytes for x in tensors)
        usual = (
            torch.cuda.get_device_properties(device).total_memory * USUAL_SHARE
            if device.type == "cuda"
            else math.inf
        )
        fits = self.spent + size <= (usual if self.gib is None else self.gib * 2**30)
        self.spent += size * fits
        self.has_refused |= not fits
        return fits


@dataclass
class Step:
    """One call of the model. Blocks share graphs, so a layer is known by its graph's turn in that call."""

    selection: Selection | None  # None if attention is dense
    caches: bool
    reusable: dict[int, Outputs]
    for_next: dict[int, Outputs] | None  # None if the next step reuses nothing
    budget: Budget
    within: FrameType | None = None  # the call that it lasts for, if it may not be told of that call's end
    expected_turns: int = 0  # those of the call whose attention is reused
    turns: int = 0
    took_effect: bool = False


CURRENT: ContextVar[Step | None] = ContextVar("qinductor_step", default=None)


def current() -> Step | None:
    step = CURRENT.get()
    return step if step and (step.within is None or step.within in _torch.frames()) else None


@dataclass(eq=False)
class Graphs:
    """The compiled variants of one graph, called as that graph is."""

    dense: Callable[..., Any]
    sparse: Callable[..., Any] | None
    reusing: Callable[..., Any]
    outputs: int  # of attention
    sizes: Sequence[int]  # the positions of the inputs that their shapes depend on
    device: torch.device
    overwrites: bool  # whether a call overwrites the results of earlier ones, as CUDA graphs do

    def __call__(self, *inputs: Any) -> Any:
        step = current()
        if step is None:  # the user has turned Dynamo's guards off
            return self.dense(*inputs)[: -self.outputs]
        turn, sizes = step.turns, [inputs[at] for at in self.sizes]
        sparse = step.selection and self.sparse
        step.turns += 1
        step.took_effect |= step.caches or bool(sparse)

        earlier = step.reusable.pop(turn, None)
        if earlier and earlier.tensors and earlier.graphs is self and earlier.sizes == sizes:
            return self.reusing(*inputs, *earlier.tensors)
        results = sparse(*inputs, _on_device(step.selection, self.device)) if sparse else self.dense(*inputs)
        if step.for_next is not None:
            # The caller may write to its results, and Inductor returns equal values in one buffer.
            theirs = {_memory(x) for x in results[: -self.outputs] if type(x) is Tensor}
            kept = results[-self.outputs :] if step.budget.admits(results[-self.outputs :]) else ()
            tensors = [x.clone() if self.overwrites or _memory(x) in theirs else x for x in kept]
            step.for_next[turn] = Outputs(self, sizes, tensors)
        return results[: -self.outputs]


def _memory(x: Tensor) -> int:
    return x.untyped_storage().data_ptr() if x.layout == torch.strided else 0


@lru_cache(maxsize=32)
def _on_device(selection: Hashable, device: torch.device) -> Tensor:
    return torch.tensor(selection, dtype=torch.float32, device=device)
