"""Call a rewritten graph with the arguments of the original one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qinductor import _torch
from qinductor.weights import fetching, store
from qinductor.weights.packs import Pack


@dataclass(frozen=True)
class Inputs:
    """The rewritten graph takes the ``kept`` arguments, then the parts of each pack."""

    kept: tuple[int, ...]
    packs: tuple[Pack, ...]
    # DTensors, of which the graph takes the local shard.
    sharded: frozenset[int] = frozenset()

    def local(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self.sharded:
            return args
        return [_torch.local_shard(arg) if at in self.sharded else arg for at, arg in enumerate(args)]

    def adapt(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """For a graph whose parts are inputs. They keep their addresses, and so their memory."""
        groups = [*store.in_groups(self.packs, yields=False)]

        def call(*given: Any) -> Any:
            args = self.local(given)
            inputs = [args[position] for position in self.kept]
            for group in groups:
                inputs += _lasting_parts(group, args)
            return compiled(*inputs)

        return call

    def adapt_fetching(self, compiled: Callable[..., Any], ticket: Tensor) -> Callable[..., Any]:
        """For a graph that takes a ticket, and fetches its parts."""
        groups = [*store.in_groups(self.packs, yields=True)]
        places = [
            (number, at, name)
            for number, group in enumerate(groups)
            for at, pack in enumerate(group.packs)
            for name in pack.layout.part_types(*pack.shape)
        ]

        def call(*given: Any) -> Any:
            args = self.local(given)
            own: Any = ticket.detach()
            own.fetcher = fetching.Fetcher(groups, places, args)
            try:
                return compiled(*[args[position] for position in self.kept], own)
            finally:
                del own.fetcher  # a traceback may keep the ticket

        return call


def _lasting_parts(group: store.Group, args: Sequence[Any]) -> list[Tensor]:
    try:
        found = store.copies(group, args, yields=False)
    except torch.OutOfMemoryError as error:
        name = group.packs[0].sources[0].name
        raise torch.OutOfMemoryError(
            f"qinductor: out of memory on {group.device} while quantizing {name!r}. "
            "CUDA graphs need the quantized copies to stay beside the float weights. Compile without that "
            "`mode`, and the copies take only the memory that is free; or use `qinductor.quantize_`, which "
            "frees the float weights. The model is unchanged, and `torch.compiler.reset()` frees the copies."
        ) from error
    return [part for parts in (found[0] if found else ()) for part in parts.values()]
