"""A GEMM that hands attention its operands, with no pass in between.

Its columns are *sections* of equally many heads, such as q, k and v. Its rows may come in *streams*, each
with weights of its own, which lie end to end along the tokens.
"""

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qinductor.ops import attention, fused

HEAD = 128


class Result(NamedTuple):
    """What is made of a section."""

    section: int
    kind: str  # "floats", "sums" as of `pool`, and "codes" or "transposed" as of `quantize_blocks`
    factor: float = 1.0  # applied before quantizing

    @property
    def has_scales(self) -> bool:
        """In a second tensor."""
        return self.kind in ("codes", "transposed")

    def of(self, heads: Tensor) -> Sequence[Tensor]:
        if self.has_scales:
            recipe = f"times(t0, factor={self.factor})"
            return attention.quantize_blocks(
                [heads], recipe, torch.float8_e4m3fn, "keys" if self.kind == "codes" else "values", 0
            )
        if self.kind == "sums":
            return [attention.pool([heads], "t0", 0)]
        return [heads.clone(memory_format=torch.contiguous_format)]


class Plan(NamedTuple):
    heads: int  # in a section
    results: tuple[Result, ...]

    def text(self) -> str:
        return repr((self.heads, [*map(tuple, self.results)]))

    @classmethod
    def parse(cls, text: str) -> "Plan":
        heads, results = ast.literal_eval(text)
        return cls(heads, tuple(Result(*result) for result in results))

    @property
    def tensors(self) -> int:
        return sum(1 + result.has_scales for result in self.results)

    def apply(self, product: Tensor) -> list[Tensor]:
        sections = product.unflatten(-1, (-1, self.heads, HEAD)).permute(2, 0, 3, 1, 4)
        return [tensor for result in self.results for tensor in result.of(sections[result.section])]


def by_stream(xs: Sequence[Any], *shared_out: Sequence[Any]) -> Iterator[list[Any]]:
    """Each stream's ``x``, and its equal part of each of the lists."""
    for at, x in enumerate(xs):
        yield [x, *(own[at * len(own) // len(xs) :][: len(own) // len(xs)] for own in shared_out)]


def _fake(xs: list[Tensor], ws: list[Tensor], _: Any, recipe: str, dtype: Any, plan: str, sites: Any) -> Any:
    shape = [xs[0].shape[0], sum(x.shape[1] for x in xs), sum(w.shape[0] for w in ws) // len(xs)]
    return Plan.parse(plan).apply(xs[0].new_empty(shape, dtype=dtype))


@fused.define(_fake)
def scaled_mm_heads(
    xs: list[Tensor],
    ws: list[Tensor],
    operands: list[Tensor],
    recipe: str,
    dtype: torch.dtype,
    plan: str,
    sites: list[int],
) -> list[Tensor]:
    """``scaled_mm`` for each stream's codes ``[B, S, K]``, and then the results in the text of a ``Plan``.

    All streams run one recipe. ``ws`` has their stacks of weights in turn, and ``operands`` their operands.
    Each but the last fills whole blocks.
    """
    streams = by_stream(xs, ws, operands)
    products = [fused.scaled_mm(x, torch.cat(w), own, recipe, dtype, True, 0) for x, w, own in streams]
    return Plan.parse(plan).apply(torch.cat(products, 1))
