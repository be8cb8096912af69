"""A graph fetches each quantized part just before it reads it, and lets go of it just after.

So a copy is pinned only for a moment, and a weight without a copy is quantized inside the call, into memory
that the next layer reuses.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from qinductor import _torch
from qinductor.weights import store
from qinductor.weights.packs import Parts

# Where a part belongs: the number of its group, that of its pack in the group, and its name.
Place = tuple[int, int, str]
# A graph with no more groups than this keeps them pinned to its end, which is quicker.
_PINNED_GROUPS = 2


@torch.library.custom_op("qinductor::fetch", mutates_args=())
def _fetch(ticket: Tensor, index: int, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A part of a quantized weight. The ``ticket`` is an input of the graph, and leads to its weights."""
    return part(ticket, index).clone()


_fetch.register_fake(
    lambda ticket, index, shape, dtype, device: ticket.new_empty(shape, dtype=dtype, device=device)
)
FETCH = torch.ops.qinductor.fetch.default


def part(ticket: Any, index: int) -> Tensor:
    """``fetch``, for a caller that neither writes to the result nor reuses its memory."""
    return ticket.fetcher.part(index)


def new_ticket(device: torch.device) -> Tensor:
    with _torch.real_tensors(), torch.inference_mode(False):
        return torch.empty(1, dtype=torch.uint8, device=device)


def fetch_parts(gm: GraphModule, first: int, parts: Sequence[Tensor]) -> None:
    """Replace the inputs from ``first`` on, which are like these parts, by one ticket."""
    graph = gm.graph
    inputs = graph.find_nodes(op="placeholder")[first : first + len(parts)]
    ticket, *others = inputs
    readers = [sorted(node.users) for node in inputs]
    for index, (node, like, users) in enumerate(zip(inputs, parts, readers, strict=True)):
        if users:
            with graph.inserting_before(users[0]):
                fetched = graph.call_function(
                    FETCH, (ticket, index, list(like.shape), like.dtype, like.device)
                )
            for user in users:
                user.replace_input_with(node, fetched)
    for node in others:
        graph.erase_node(node)
    ticket.meta.pop("example_value")
    gm.recompile()


class Fetcher:
    """The parts for one call."""

    def __init__(self, groups: Sequence[store.Group], places: Sequence[Place], inputs: Sequence[Any]) -> None:
        self._groups, self._places, self._inputs = groups, places, inputs
        self._copies: dict[int, tuple[list[Parts], object] | None] = {}  # by group
        self._passing: dict[tuple[int, int], dict[str, Tensor]] = {}  # what has yet to be fetched

    def part(self, index: int) -> Tensor:
        group, pack, name = self._places[index]
        if self._passing and (rest := self._passing.get((group, pack))):
            return rest.pop(name)
        pins_all = len(self._groups) <= _PINNED_GROUPS
        if group not in self._copies:
            if not pins_all:
                self._copies.clear()
            self._copies[group] = store.copies(self._groups[group], self._inputs, yields=True)
        if (copies := self._copies[group]) is None:
            rest = self._passing[group, pack] = self._groups[group].packs[pack].quantized(self._inputs)
            return rest.pop(name)
        part: Any = copies[0][pack][name]
        if not pins_all:  # the graph keeps the group pinned for as long as it keeps one of its parts
            part = part.detach()
            part.pin = copies[1]
        return part
