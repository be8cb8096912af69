"""NVIDIA's versions of ``portable.py``."""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """As precise as Triton's, without its care for subnormal numbers, which takes half the instructions."""
    return tl.inline_asm_elementwise(
        "{ .reg .f32 e; ex2.approx.ftz.f32 e, $1; add.f32 e, e, 1.0; rcp.approx.ftz.f32 $0, e; }",
        "=f,f", [x * -1.4426950408889634], tl.float32, True, 1,
    )  # fmt: skip


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2**-11: far finer than the 8 bits that the result is rounded to."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def widen(codes: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Two of the four conversions are too slow to keep up with an H100's memory, and are done on bits."""
    if codes.dtype == tl.float8e4nv and tl.bfloat16 == DTYPE:
        # Put sign, exponent and mantissa in their places, and multiply by 2**120 for the other bias.
        wide = tl.inline_asm_elementwise(
            "{ .reg .b32 a, b, by, zero; mov.b32 by, 0x7B807B80; mov.b32 zero, 0x80008000;"
            " prmt.b32 a, $2, 0, 0x9180; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;"
            " prmt.b32 b, $2, 0, 0xB3A2; shl.b32 b, b, 4; and.b32 b, b, 0x87F087F0;"
            " fma.rn.bf16x2 $0, a, by, zero; fma.rn.bf16x2 $1, b, by, zero; }",
            "=r,=r,r", [codes.to(tl.int8, bitcast=True)], tl.bfloat16, True, 4,
        )  # fmt: skip
    elif codes.dtype == tl.int8 and tl.float16 == DTYPE:
        # With 0x64 above it, the byte `code + 128` is the float 1152 + code.
        wide = tl.inline_asm_elementwise(
            "{ .reg .b32 bytes, bias; xor.b32 bytes, $2, 0x80808080; mov.b32 bias, 0x64806480;"
            " prmt.b32 $0, bytes, 0x64646464, 0x4140; prmt.b32 $1, bytes, 0x64646464, 0x4342;"
            " sub.f16x2 $0, $0, bias; sub.f16x2 $1, $1, bias; }",
            "=r,=r,r", [codes], tl.float16, True, 4,
        )  # fmt: skip
    else:
        wide = codes.to(DTYPE)
    return wide


@triton.jit
def look_up(table: tl.tensor, indices: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each lane of a warp holds one entry, and hands it to the lanes that ask."""
    if SIZE <= 32:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        own = tl.inline_asm_elementwise(
            "ld.global.nc.f32 $0, [$1];", "=f,l", [table + lane % SIZE], tl.float32, True, 1
        )
        entries = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=f,f,r", [own, indices], tl.float32, True, 1
        )
    else:
        entries = tl.load(table + indices)
    return entries


@triton.jit
def untraced(x: tl.tensor) -> tl.tensor:
    """Triton traces an operand back to its loads, and gives each thread a deeper piece the narrower they are.

    After interleaved bytes the pieces are deeper than the sum, and Triton 3.6 computes a wrong product.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], tl.float32, False, 1)
