"""Hopper's matrix instruction as a device function. PTX names every register, so C++ cannot write it."""

SUMS = {"float8_e4m3fn": "float", "int8": "int"}
_FORMS = {"float8_e4m3fn": ("f", "f32.e4m3.e4m3", ", 1, 1"), "int8": ("r", "s32.s8.s8", "")}


def wgmma(codes: str, columns: int, *, adds: bool = True, from_registers: bool = False) -> str:
    """``sums += x @ w.T`` for 64 rows and 32 bytes of depth. Unless it ``adds``, it is ``first_wgmma``."""
    (constraint, types, signs), count = _FORMS[codes], columns // 2
    sums = ", ".join(f'"{"+" if adds else "="}{constraint}"(sums[{i}])' for i in range(count))
    registers = [f"%{i}" for i in range(count + 5)]
    kind, x, operands = "unsigned long long", registers[count + 1], '"l"(x)'
    if from_registers:
        kind, x = "const unsigned*", f"{{{', '.join(registers[-4:])}}}"
        operands = ", ".join(f'"r"(x[{i}])' for i in range(4))
    name = "wgmma" if adds else "first_wgmma"
    return f"""
inline void {name}({SUMS[codes]} (&sums)[{count}], {kind} x, unsigned long long w) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k32.{types}"
               " {{{", ".join(registers[:count])}}}, {x}, %{count}, {int(adds)}{signs};"
               : {sums} : "l"(w), {operands});
}}"""
