"""What the inputs of a model's layers are like in the user's own calls, for rounding with error feedback."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qinductor.modules.calls import Call, statistics_kept

# The moments of as many layers as fit in this are gathered in one pass over the calls.
_MOST_BYTES = 2 << 30


@dataclass
class Moments:
    """``X.T @ X``, over ``count`` rows."""

    sums: Tensor | None = None
    count: int = 0

    def add(self, layer: nn.Module, args: Any, kwargs: Any) -> None:
        x = (*args, *kwargs.values())[0]
        with torch.autocast(x.device.type, enabled=False):
            rows = x.reshape(-1, x.shape[-1]).float().nan_to_num(0, 0, 0)
            self.sums = rows.T @ rows if self.sums is None else self.sums.addmm_(rows.T, rows)
        self.count += len(rows)


def measured(
    model: nn.Module, calls: Sequence[Call], layers: Mapping[str, nn.Module], widths: Mapping[str, int]
) -> Iterator[tuple[str, Moments]]:
    """Each layer's moments, in order. A pass sees what the caller has made of the layers before."""
    waiting = [*layers]
    while waiting:
        batch, size = dict[str, Moments](), 0
        while waiting and (not batch or size + 4 * widths[waiting[0]] ** 2 <= _MOST_BYTES):
            size += 4 * widths[waiting[0]] ** 2
            batch[waiting.pop(0)] = Moments()
        with statistics_kept(model), ExitStack() as stack:
            for name, moments in batch.items():
                stack.enter_context(layers[name].register_forward_pre_hook(moments.add, with_kwargs=True))
            for call in calls:
                call()
        for name in [*batch]:
            yield name, batch.pop(name)
