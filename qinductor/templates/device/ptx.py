"""NVIDIA's twins of ``portable.py``."""

import triton
import triton.language as tl


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2**-11: far finer than the 8 bits that the result is rounded to."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
