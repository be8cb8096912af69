"""Primitives: the pieces of math that make up the prologues and epilogues of the fused ops.

A primitive takes and returns float32, unrounded. Unless it says otherwise, its first argument has the shape
of its result, and the others broadcast to it over the leading dimensions. Only ``unpack`` takes its operands
as they are stored. Each has a device function of the same name in ``templates/device``, in ``cuda/sm90`` or
in both. ``concat``, ``join``, ``as_row``, ``gather`` and ``keep`` only say where values lie, and need none;
``glu`` uses that of its activation.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor.ops.packing import Packing


@dataclass(frozen=True)
class Primitive:
    definition: Callable[..., Tensor]
    label: str  # its word in the name of a fusion; empty if it is not worth one
    whole_row: bool = False  # whether each output depends on all of its row
    by_head: bool = False  # whether it changes some heads of a row, which only the CUDA GEMM can
    is_activation: bool = False  # if so, its definition is its first pattern too. It must map 0 to 0

    @property
    def name(self) -> str:
        return self.definition.__name__

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The names of the tensor arguments."""
        parameters = inspect.signature(self.definition).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)

    @cached_property
    def constants(self) -> tuple[str, ...]:
        """The names of the numbers that are compiled into a kernel."""
        parameters = inspect.signature(self.definition).parameters.values()
        return tuple(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

    def __call__(self, *args: Any, **constants: Any) -> Tensor:
        return self.definition(*args, **constants)


PRIMS: dict[str, Primitive] = {}
GLU_STEP, LOW_RANK_STEP = 128, 32
MANTISSAS = {torch.bfloat16: 7, torch.float16: 10, torch.float32: 23}


def primitive(label: str, **traits: bool) -> Callable[[Callable[..., Tensor]], Primitive]:
    def register(definition: Callable[..., Tensor]) -> Primitive:
        return PRIMS.setdefault(definition.__name__, Primitive(definition, label, **traits))

    return register


@primitive("norm", whole_row=True)
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *, eps: float) -> Tensor:
    y = rms_norm(x - x.mean(-1, keepdim=True), weight, eps=eps)
    return y if bias is None else y + bias


@primitive("norm", whole_row=True)
def rms_norm(x: Tensor, weight: Tensor | None, *, eps: float) -> Tensor:
    y = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    return y if weight is None else y * weight


@primitive("group_norm")
def group_norm(x: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    """What is left of the norm once ``group_statistics`` has measured the image."""
    return x * factor + shift


@primitive("modulate")
def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * (1 + scale) + shift


@primitive("gelu", is_activation=True)
def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


@primitive("gelu", is_activation=True)
def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


@primitive("gelu")
def gelu_tanh_precise(x: Tensor) -> Tensor:
    """For results that are compared bit by bit: on NVIDIA cards ``gelu_tanh`` is good to 11 bits only."""
    return gelu_tanh(x)


@primitive("silu", is_activation=True)
def silu(x: Tensor) -> Tensor:
    return F.silu(x)


@primitive("mul")
def multiply(x: Tensor, factor: Tensor) -> Tensor:
    return x * factor


@primitive("")
def masked(x: Tensor, live: Tensor) -> Tensor:
    """Unlike a product, this makes zero of a NaN."""
    return x.where(live != 0, 0.0)


@primitive("gate")
def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return x * torch.sigmoid(gate)


@primitive("")
def times(x: Tensor, *, factor: float) -> Tensor:
    return x * factor


@primitive("")
def rounded(x: Tensor, *, mantissa: int) -> Tensor:
    """The one primitive that rounds: to the float type with that many bits of mantissa."""
    dtype = next(dtype for dtype, bits in MANTISSAS.items() if bits == mantissa)
    # Inductor drops a cast that is undone at once, but not around an operation on the bits.
    return x if dtype == torch.float32 else (x.to(dtype).view(torch.int16) | 0).view(dtype).float()


@primitive("residual")
def add(x: Tensor, residual: Tensor) -> Tensor:
    return x + residual


@primitive("lora")
def adapt(x: Tensor, term: Tensor) -> Tensor:
    """Add the product of a layer's adapters to its output."""
    return x + term


@primitive("gate+residual")
def gate_residual(x: Tensor, gate: Tensor, residual: Tensor) -> Tensor:
    return residual + gate * x


@primitive("rope")
def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turn each pair of neighbouring columns. The tables hold a value for every column."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return x * cos + _interleave(-odd, even) * sin


@primitive("rope")
def rope_matrix(x: Tensor, on_even: Tensor, on_odd: Tensor) -> Tensor:
    """Multiply each pair of neighbouring columns by a 2 × 2 matrix, whose columns the tables hold."""
    even, odd = x[..., 0::2], x[..., 1::2]
    return on_even * _interleave(even, even) + on_odd * _interleave(odd, odd)


@primitive("rope", whole_row=True)
def rope_halves(x: Tensor, cos: Tensor, sin: Tensor, *, head: int, half: int) -> Tensor:
    """In each ``head`` of a row, turn the first ``half`` columns with the next ``half``.

    A head is a power of two, up to 256. For any further columns in it, the tables hold 1 and 0.
    """
    first, second, rest = x.unflatten(-1, (-1, head)).split([half, half, head - 2 * half], -1)
    return x * cos + torch.cat([-second, first, rest], dim=-1).flatten(-2) * sin


@primitive("norm", by_head=True)
def head_norm(x: Tensor, weight: Tensor, *, eps: float, start: int, stop: int) -> Tensor:
    """``rms_norm`` on each head between two columns. A head is as wide as ``weight``."""
    return _on_heads(partial(rms_norm, eps=eps), x, start, stop, weight)


@primitive("rope", by_head=True)
def head_rope(x: Tensor, cos: Tensor, sin: Tensor, *, start: int, stop: int) -> Tensor:
    return _on_heads(rope, x, start, stop, cos, sin)


@primitive("rope", by_head=True)
def head_rope_matrix(x: Tensor, on_even: Tensor, on_odd: Tensor, *, start: int, stop: int) -> Tensor:
    return _on_heads(rope_matrix, x, start, stop, on_even, on_odd)


@primitive("glu")
def glu(x: Tensor, *, activation: str, gate: int) -> Tensor:
    """The activation of one half of each row, number ``gate``, times the other half.

    It ends a GEMM's recipe, whose tiles it must fill: a half is a multiple of ``GLU_STEP`` wide.
    """
    halves = x.chunk(2, -1)
    return PRIMS[activation](halves[gate]) * halves[1 - gate]


@primitive("lora")
def low_rank(x: Tensor, down: Tensor, up: Tensor, *, rank: int, starts: tuple[int, ...]) -> Tensor:
    """Add ``down @ up.T``, for ``up[N, rank]``. The constants are multiples of ``LOW_RANK_STEP``.

    Layers that share a GEMM have their own ``down``, side by side. The next takes over at each of ``starts``.
    """
    bounds = [0, *(max(start, 0) for start in starts), None]
    factors = zip(down.split(rank, -1), pairwise(bounds), strict=True)
    return x + torch.cat([own @ up[start:stop].T for own, (start, stop) in factors], -1)


def _on_heads(change: Callable[..., Tensor], x: Tensor, start: int, stop: int, *shared: Tensor) -> Tensor:
    heads = x[..., start:stop].unflatten(-1, (-1, shared[0].shape[-1]))
    changed = change(heads, *(operand.unsqueeze(-2) for operand in shared))
    return torch.cat([x[..., :start], changed.flatten(-2), x[..., stop:]], dim=-1)


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    return torch.stack([even, odd], dim=-1).flatten(-2)


@primitive("")
def rotate(x: Tensor, *, group: int) -> Tensor:
    """Multiply each run of ``group`` columns by a Hadamard matrix: the regular one for a power of 4, and
    Sylvester's for any other power of two.

    The matrix is symmetric and its own inverse, so rotating both operands of ``x @ w.T`` keeps the product
    while it spreads outliers. The kernel multiplies in bfloat16, which errs by less than half an INT8 step.
    """
    if group == 1:
        return x
    index = torch.arange(group, device=x.device)
    matrix = torch.full((group, group), group**-0.5, dtype=x.dtype, device=x.device)
    # The sign turns at each base-4 digit where row and column add up to 3, or at each bit that both have.
    digit = 2 if group.bit_length() % 2 else 1
    pairs, ones = index[:, None] ^ index if digit == 2 else index[:, None] & index, 2**digit - 1
    for shift in range(0, group.bit_length() - 1, digit):
        matrix = torch.where((pairs >> shift) & ones == ones, -matrix, matrix)
    return (x.unflatten(-1, (x.shape[-1] // group, group)) @ matrix).flatten(-2)


@primitive("")
def rescale(x: Tensor, row_scale: Tensor | None, column_scale: Tensor | None, bias: Tensor | None) -> Tensor:
    """Turn a product of codes into a layer's output."""
    y = x if row_scale is None else x * row_scale
    y = y if column_scale is None else y * column_scale
    return y if bias is None else y + bias


@primitive("")
def saturate(x: Tensor, *, limit: float) -> Tensor:
    return x.clamp(-limit, limit)


@primitive("unpack")
def unpack(
    codes: Tensor, group_scales: Tensor | None, offsets: Tensor | None, table: Tensor | None, **packing: Any
) -> Tensor:
    """The values of packed rows. The constants are the fields of a ``Packing``, in their order."""
    return Packing(**packing).values(codes, group_scales, offsets, table)


@primitive("concat")
def concat(*parts: Tensor) -> Tensor:
    """Put parts side by side in each row."""
    return torch.cat(parts, dim=-1)


@primitive("")
def join(*parts: Tensor, dim: int) -> Tensor:
    """Put parts end to end along a leading dimension, counted from the right. The parts have one form."""
    return torch.cat(parts, dim=dim)


@primitive("")
def as_row(x: Tensor, *, shape: tuple[int, ...]) -> Tensor:
    """Broadcast an operand's last dimensions to ``shape``, and take them as one row."""
    return x.expand(*x.shape[: -len(shape)], *shape).flatten(-len(shape))


@primitive("")
def gather(table: Tensor, index: Tensor) -> Tensor:
    """The rows of one operand ``[..., R, N]`` that another ``[..., tokens, 1]`` numbers, from 0 to R - 1."""
    leading = torch.broadcast_shapes(table.shape[:-2], index.shape[:-2])
    return table.expand(*leading, -1, -1).gather(-2, index.long().expand(*leading, -1, table.shape[-1]))


@primitive("", whole_row=True)
def keep(x: Tensor) -> Tensor:
    """Mark a value that the fused op returns as well."""
    return x


NORMS = (layer_norm, rms_norm)
RESIDUALS = (gate_residual, add)
ROPES = (rope, rope_matrix, rope_halves)
