"""Functions that ``ptx.py`` replaces on NVIDIA cards."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Eight-bit codes as 16-bit floats, which hold every one of them exactly."""
    return codes.to(tl.float32).to(DTYPE)


@triton.jit
def look_up(table: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Entries of a small table of float32."""
    return tl.load(table + indices)


@triton.jit
def untraced(x: tl.tensor) -> tl.tensor:
    """The same float32 values, as the operand of a product that sums only 16 of them."""
    return x
