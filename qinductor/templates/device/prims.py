"""The device functions of ``ops/prims.py``. A norm takes whole rows, and every other primitive one tile.

A norm's weight and bias follow it as ``multiply`` and ``add``.
Primitives that the CUDA GEMM has too spell out each ``fma`` as it does, so that no compiler has a choice.
"""

import triton
import triton.language as tl

from qinductor.templates.device.portable import sigmoid, tanh, untraced


@triton.jit
def row_mean(row: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    total = row[0]
    for i in tl.static_range(1, len(row)):
        total += row[i]
    return tl.sum(total, 1, keep_dims=True) * (1.0 / WIDTH)


@triton.jit
def rms_norm(x: tl.tuple, WIDTH: tl.constexpr, eps: tl.constexpr) -> tl.tuple:
    factor = tl.rsqrt(row_mean([tile * tile for tile in x], WIDTH) + eps)
    return [tile * factor for tile in x]


@triton.jit
def layer_norm(x: tl.tuple, WIDTH: tl.constexpr, eps: tl.constexpr) -> tl.tuple:
    BLOCK: tl.constexpr = x[0].shape[1]
    mean = row_mean(x, WIDTH)
    centred = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        part = x[i] - mean
        if (i + 1) * BLOCK > WIDTH:
            part = tl.where(tl.arange(0, BLOCK)[None, :] < WIDTH - i * BLOCK, part, 0.0)
        centred = centred + (part,)
    return rms_norm(centred, WIDTH, eps)


@triton.jit
def group_norm(x: tl.tensor, factor: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return x * factor + shift


@triton.jit
def modulate(x: tl.tensor, scale: tl.tensor, shift: tl.tensor) -> tl.tensor:
    return x * (1 + scale) + shift


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return tl.fma(half, tl.erf(x * 0.7071067811865476), half)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    half = 0.5 * x
    return tl.fma(half, tanh(x * tl.fma(0.035677408136300125 * x, x, 0.7978845608028654)), half)


@triton.jit
def gelu_tanh_precise(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def multiply(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return x * factor


@triton.jit
def masked(x: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.where(live != 0, x, 0.0)


@triton.jit
def sigmoid_gate(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    return x * sigmoid(gate)


@triton.jit
def times(x: tl.tensor, factor: tl.constexpr) -> tl.tensor:
    return x * factor


@triton.jit
def rounded(x: tl.tensor, mantissa: tl.constexpr) -> tl.tensor:
    if mantissa == 7:
        x = x.to(tl.bfloat16).to(tl.float32)
    if mantissa == 10:
        x = x.to(tl.float16).to(tl.float32)
    return x


@triton.jit
def add(x: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return x + residual


@triton.jit
def adapt(x: tl.tensor, term: tl.tensor) -> tl.tensor:
    return x + term


@triton.jit
def low_rank(x: tl.tensor, down: tl.tensor, up: tl.tensor, own: tl.tensor, rank: tl.constexpr) -> tl.tensor:
    """One layer's term, in its ``own`` columns. The factors are the addresses of their rows."""
    terms = tl.arange(0, 32)
    for k in tl.static_range(0, rank, 32):
        x = tl.dot(tl.load(down + k + terms[None, :]), tl.load(up + k + terms[:, None], own, 0.0), x)
    return x


@triton.jit
def gate_residual(x: tl.tensor, gate: tl.tensor, residual: tl.tensor) -> tl.tensor:
    return tl.fma(gate, x, residual)


@triton.jit
def split_pairs(x: tl.tensor) -> tl.tuple:
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    even, odd = split_pairs(x)
    return x * cos + tl.interleave(-odd, even) * sin


@triton.jit
def rope_matrix(x: tl.tensor, on_even: tl.tensor, on_odd: tl.tensor) -> tl.tensor:
    even, odd = split_pairs(x)
    return on_even * tl.interleave(even, even) + on_odd * tl.interleave(odd, odd)


@triton.jit
def rope_halves(
    x: tl.tuple, cos: tl.tuple, sin: tl.tuple, WIDTH: tl.constexpr, head: tl.constexpr, half: tl.constexpr
) -> tl.tuple:
    """A tile holds whole heads. A thread holds a run of columns, which moves with one shuffle a value."""
    ROWS: tl.constexpr = x[0].shape[0]
    BLOCK: tl.constexpr = x[0].shape[1]
    RUN: tl.constexpr = min(half & -half, 8)
    is_first = tl.arange(0, BLOCK)[None, :] % head < half
    y = ()  # type: tl.tuple
    for i in tl.static_range(len(x)):
        if 2 * half == head:
            swapped = tl.flip(tl.reshape(x[i], (ROWS * BLOCK // head, 2, half)), 1)
        else:
            runs = tl.reshape(x[i], (ROWS * BLOCK // head, head // RUN, RUN))
            own = tl.arange(0, head // RUN)[None, :, None]
            partners = tl.where(own < 2 * half // RUN, (own + half // RUN) % (2 * half // RUN), own)
            swapped = tl.gather(runs, tl.broadcast_to(partners, runs.shape), 1)
        swapped = tl.reshape(swapped, (ROWS, BLOCK))
        y = y + (x[i] * cos[i] + tl.where(is_first, -swapped, swapped) * sin[i],)
    return y


@triton.jit
def swap_pairs(x: tl.tensor, FIRST: tl.constexpr, SECOND: tl.constexpr) -> tl.tensor:
    """Take each 16 columns as ``FIRST`` × ``SECOND`` pairs, and transpose those."""
    pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 16, FIRST, SECOND, 2))
    return tl.reshape(tl.permute(pairs, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def hadamard(order: tl.tensor, SQUARES: tl.constexpr, SIZE: tl.constexpr, REGULAR: tl.constexpr) -> tl.tensor:
    """Copies of the 16 × 16 matrix that has Hadamard matrices of ``SIZE`` on its diagonal, with its rows and
    columns in some ``order``.

    Sylvester's are not normalised, since bfloat16 cannot hold the square root of 2.
    """
    rows, columns = order[:, None], order[None, :]
    differences = rows ^ columns
    if REGULAR:
        negative = ((differences & 3) == 3) ^ ((differences >> 2) == 3)
    else:  # bit n of this number is the parity of n
        negative = (tl.full((16, 16), 0x6996, tl.int32) >> (rows & columns & (SIZE - 1))) & 1 == 1
    NORM: tl.constexpr = SIZE**-0.5 if REGULAR else 1.0
    matrix = tl.where(differences < SIZE, tl.where(negative, -NORM, NORM), 0.0)
    return tl.broadcast_to(matrix.to(tl.bfloat16)[None, :, :], (SQUARES, 16, 16))


@triton.jit
def rotate(x: tl.tensor, group: tl.constexpr) -> tl.tensor:
    return rotate_floats(untraced(x), group)


@triton.jit
def rotate_floats(x: tl.tensor, group: tl.constexpr) -> tl.tensor:
    """Seen as a 16 × 16 square ``S``, a run of 256 columns is rotated by ``H @ S @ H``.

    A tile must be at least 256 wide, so that no square holds two rows: a NaN would spread between them.
    Unless ``x`` is ``untraced``, which doubles the shared memory, it must come of loads of 16 bits or more.
    """
    SQUARES: tl.constexpr = x.shape[0] * x.shape[1] // 256
    REGULAR: tl.constexpr = group % 3 == 1  # a power of 4
    # A thread loads neighbouring columns. In this order they reach the matrix instruction, and come back from
    # it, by one shuffle and not through shared memory.
    plain = tl.arange(0, 16)
    swapped = plain % 2 + plain // 8 * 2 + plain // 2 % 4 * 4
    squares = tl.reshape(swap_pairs(x.to(tl.bfloat16), 4, 2), (SQUARES, 16, 16))
    # A product's transpose is laid out in registers as the next product's right operand.
    squares = tl.dot(hadamard(swapped, SQUARES, min(group, 16), REGULAR), tl.trans(squares, 0, 2, 1))
    squares = tl.trans(squares.to(tl.bfloat16), 0, 2, 1)
    squares = tl.dot(hadamard(plain, SQUARES, max(group // 16, 1), REGULAR), squares)
    if not REGULAR:
        squares *= group**-0.5
    return swap_pairs(tl.reshape(squares, x.shape), 2, 4)


@triton.jit
def rescale(x: tl.tensor, row_scale: tl.tensor, column_scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """A product that adds zero cannot be contracted with a later sum."""
    if row_scale is not None:
        x = tl.fma(x, row_scale, 0.0) if column_scale is None else x * row_scale
    if column_scale is not None:
        x = tl.fma(x, column_scale, 0.0 if bias is None else bias)
    elif bias is not None:
        x += bias
    return x


@triton.jit
def saturate(x: tl.tensor, limit: tl.constexpr) -> tl.tensor:
    return tl.clamp(x, -limit, limit)
