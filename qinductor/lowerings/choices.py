"""Carry what the lowerings chose back to the backend.

A cache hit runs no lowering. But Inductor keeps the counters that a compilation raised with its result, and
raises them again on a hit, so each choice travels as the name of a counter.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from qinductor import _torch
from qinductor.ops import recipe as recipes
from qinductor.reporting import Kernel

_PREFIX = "qinductor choice "


@dataclass
class Chosen:
    kernels: dict[int, Kernel] = field(default_factory=dict)  # by site
    fallbacks: list[str] = field(default_factory=list)  # why the usual kernels were declined, to warn of


def record(
    site: int,
    op: str,
    recipe: str,
    shape: Sequence[Any],
    choice: str,
    fallback: str | None = None,
    *,
    inlined: bool = False,
) -> None:
    labels = recipe and "+".join(
        recipes.labels(recipes.decode(range(recipes.count_operands(recipe)), recipe))
    )
    kernel = [f"{op}[{labels}]" if labels else op, " x ".join(map(str, shape)), choice, 0, inlined]
    _torch.inductor_counters()[_PREFIX + json.dumps([site, kernel, fallback])] += 1


def warn(message: str) -> None:
    _torch.inductor_counters()[_PREFIX + json.dumps([None, None, message])] += 1


@contextmanager
def collect() -> Iterator[Chosen]:
    """The choices made, or replayed, within the block. They are filled in when it ends."""
    chosen = Chosen()
    try:
        yield chosen
    finally:
        counters = _torch.inductor_counters()
        for name in [name for name in counters if name.startswith(_PREFIX)]:
            del counters[name]
            site, kernel, fallback = json.loads(name.removeprefix(_PREFIX))
            chosen.kernels |= {site: Kernel(*kernel)} if kernel else {}
            chosen.fallbacks += [fallback] if fallback else []
