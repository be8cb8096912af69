"""Call a rewritten graph with the arguments of the original one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from qinductor.weights import store, watch


@dataclass(frozen=True)
class Inputs:
    """The rewritten graph takes the ``kept`` arguments, then the parts of each pack."""

    kept: tuple[int, ...]
    packs: tuple[store.Pack, ...]
    # Quantized weights whose memory the graph reads in float as well, such as a tied embedding.
    also_read: tuple[int, ...]

    def adapt(self, compiled: Callable[..., Any], *, strict: bool) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            inputs = [args[position] for position in self.kept]
            for pack in self.packs:
                inputs += store.parts(pack, args, strict=strict)
            result = compiled(*inputs)
            for position in self.also_read:
                watch.forgive(args[position])
            return result

        return call
