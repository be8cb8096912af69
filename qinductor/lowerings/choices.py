"""Carry what the lowerings chose back to the backend.

A cache hit runs no lowering. But Inductor keeps the counters that a compilation raised with its result, and
raises them again on a hit, so each choice travels as the name of a counter.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from typing import Any

from qinductor import _torch
from qinductor.ops import recipe as recipes

_PREFIX = "qinductor choice "


@dataclass(frozen=True)
class Choice:
    op: str
    shape: str
    kernel: str
    fallback: str | None = None  # why the usual kernels were declined, if that deserves a warning


def record(
    site: int, op: str, recipe: str, shape: Sequence[Any], kernel: str, fallback: str | None = None
) -> None:
    operands = range(recipes.count_operands(recipe))
    labels = "+".join(recipes.labels(recipes.decode(operands, recipe)))
    choice = Choice(f"{op}[{labels}]" if labels else op, " x ".join(map(str, shape)), kernel, fallback)
    _torch.inductor_counters()[_PREFIX + json.dumps([site, *astuple(choice)])] += 1


@contextmanager
def collect() -> Iterator[dict[int, Choice]]:
    """The choices made, or replayed, within the block, by site. They are filled in when it ends."""
    chosen: dict[int, Choice] = {}
    try:
        yield chosen
    finally:
        counters = _torch.inductor_counters()
        for name in [name for name in counters if name.startswith(_PREFIX)]:
            del counters[name]
            site, *fields = json.loads(name.removeprefix(_PREFIX))
            chosen[site] = Choice(*fields)
