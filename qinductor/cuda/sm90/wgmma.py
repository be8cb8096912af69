"""Hopper's matrix instruction as a device function. PTX names every register, so C++ cannot write it."""

SUMS = {"float8_e4m3fn": "float", "int8": "int"}
_FORMS = {
    "float8_e4m3fn": "k32.f32.e4m3.e4m3",
    "int8": "k32.s32.s8.s8",
    "bfloat16": "k16.f32.bf16.bf16",
    "float16": "k16.f32.f16.f16",
}


def wgmma(element: str, columns: int, *, adds: bool = True, from_registers: bool = False) -> str:
    """``sums += x @ w.T`` for 64 rows and 32 bytes of depth. Unless it ``adds``, it is ``first_wgmma``.

    With a 16-bit ``x`` from registers it is ``x @ w``, as the weights of a softmax meet their values.
    """
    total, count = SUMS.get(element, "float"), columns // 2
    constraint, flags = ("f", ", 1, 1") if total == "float" else ("r", "")
    if element not in SUMS:
        flags += ", 1" if from_registers else ", 0, 0"
    sums = ", ".join(f'"{"+" if adds else "="}{constraint}"(sums[{i}])' for i in range(count))
    registers = [f"%{i}" for i in range(count + 5)]
    kind, x, operands = "unsigned long long", registers[count + 1], '"l"(x)'
    if from_registers:
        kind, x = "const unsigned*", f"{{{', '.join(registers[-4:])}}}"
        operands = ", ".join(f'"r"(x[{i}])' for i in range(4))
    name = "wgmma" if adds else "first_wgmma"
    return f"""
inline void {name}({total} (&sums)[{count}], {kind} x, unsigned long long w) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}{_FORMS[element]}"
               " {{{", ".join(registers[:count])}}}, {x}, %{count}, {int(adds)}{flags};"
               : {sums} : "l"(w), {operands});
}}"""
