"""Call a rewritten graph with the arguments of the original one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from qinductor import _torch
from qinductor.weights import store


@dataclass(frozen=True)
class Inputs:
    """The rewritten graph takes the ``kept`` arguments, then the parts of each pack."""

    kept: tuple[int, ...]
    packs: tuple[store.Pack, ...]
    # DTensors, of which the graph takes the local shard.
    sharded: frozenset[int] = frozenset()

    def local(self, args: Sequence[Any]) -> Sequence[Any]:
        if not self.sharded:
            return args
        return [_torch.local_shard(arg) if at in self.sharded else arg for at, arg in enumerate(args)]

    def adapt(self, compiled: Callable[..., Any], *, strict: bool) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            args = self.local(given)
            inputs = [args[position] for position in self.kept]
            for pack in self.packs:
                inputs += store.parts(pack, args, strict=strict)
            return compiled(*inputs)

        return call
